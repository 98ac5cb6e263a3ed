"""Run a script or a module with gpuknn's classes and functions in the place of scikit-learn's."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from ._patch import patch_sklearn


def main() -> int:
    """Act on the command line. What follows the script or the module is left for that."""
    parser = argparse.ArgumentParser(
        prog="python -m gpuknn",
        usage="%(prog)s [-v] (script.py | -m module) [ARGS ...]\n       %(prog)s --check",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="print where each call ran, and why if not on a GPU",
    )
    parser.add_argument(
        "--check", action="store_true", help="test every kernel on this machine's GPU, and report"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    command = [*(options.module or []), *options.script]
    if options.check:
        if command:
            parser.error("--check takes no script or module")
        from . import _check

        return _check.main()
    if not command:
        parser.error("give a script, or -m and a module")
    if not options.module and not os.path.exists(command[0]):
        parser.error(f"cannot open {command[0]!r}: there is no such file")

    patch_sklearn(verbose=options.verbose)
    sys.argv[:] = command
    if options.module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            current, sys.path[0] = sys.path[0], os.path.dirname(os.path.realpath(command[0]))
            if current == os.path.dirname(os.path.dirname(__file__)):  # Workers must find a clone.
                sys.path.append(current)
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
