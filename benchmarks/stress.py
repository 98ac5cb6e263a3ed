"""Puts the GPU backend under strain, and exits 1 if any case fails.

It needs a card of about 80 GB to itself.
"""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from functools import partial

import checks

PARTS = {
    "updates": "stress_updates",
    "threads": "stress_threads",
    "pressure": "stress_pressure",
    "cycles": "stress_cycles",
    "queries": "stress_sizes",
    "widths": "stress_sizes",
    "scaling": "stress_sizes",
}
"""The module of each part. Only the process that runs the cases takes the time to import them."""


def cases(parts: list[str], only: str) -> checks.Cases:
    import cupy

    import gpuknn
    import workloads as w

    gpuknn.set_config(device=w.DEVICE, progress=False)
    for part in parts:
        for name, check in getattr(importlib.import_module(PARTS[part]), part)():
            if re.search(only, name):
                yield f"{part} {name}", check
                cupy.cuda.runtime.deviceSynchronize()
        cupy.get_default_memory_pool().free_all_blocks()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--hang", type=float, default=30, help="the seconds that a case may take")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    parts = [*dict.fromkeys(options.parts or PARTS)]
    sys.exit(checks.run(partial(cases, parts, options.only), options.hang))


if __name__ == "__main__":
    main()
