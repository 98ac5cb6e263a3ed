"""``python -m gpuknn --check``: runs every kernel on this machine's GPU, against the CPU.

The cases are also tests/test_every_kernel.py, which the sanitizers run.
"""

from __future__ import annotations

import itertools
import time
import traceback
from collections.abc import Sequence

from .._show_versions import show_versions
from ..planning import current_card
from . import arrays, density, distances, exact, graphs, kmeans, lists  # noqa: F401 (their cases)
from .common import CASES, Case

_MAX_SHOWN = 3
"""After an illegal access every later call fails too, so only the first failures say much."""


def main() -> int:
    """Print a report. Return 0 if all is well, 1 if a case fails, and 2 with no usable GPU."""
    show_versions()
    try:
        card = current_card()
    except RuntimeError:
        print("\nNothing was checked, since no GPU can be used.")
        return 2
    # On other cards, the portable loop is the usual one.
    return run([case for case in CASES if card.wgmma or "tile_loop" not in case.forced])


def run(cases: Sequence[Case]) -> int:
    """Report on each subject as it goes, so that a crash or a hang shows where it was."""
    failures, start = [], time.perf_counter()
    print()
    for subject, group in itertools.groupby(cases, lambda case: case.subject):
        print(f"{subject:>13}: ", end="", flush=True)
        for case in group:
            try:
                case.run()
            except Exception:
                failures.append((case.name, traceback.format_exc()))
                print("F", end="", flush=True)
            else:
                print(".", end="", flush=True)
        print()
    for number, (name, trace) in enumerate(failures):
        print(f"\nFAILED {name}\n{trace}" if number < _MAX_SHOWN else f"FAILED {name}")
    seconds = time.perf_counter() - start
    print(f"\n{len(cases) - len(failures)} of {len(cases)} cases passed, in {seconds:.1f} s.")
    return 1 if failures else 0
