"""Runs Python with device="cuda" on the emulator. From the repository's root:

python -m tests.emulator [--no-asan] [--reverse] script.py [arguments]
python -m tests.emulator [--no-asan] [--reverse] -m pytest [arguments]
"""

import os
import runpy
import sys
from contextlib import nullcontext

from .toolchain import ROOT, build, environment, why_unavailable


def run(arguments):
    """Run a script or module as Python would, inside `emulated_gpu`."""
    from . import emulated_gpu

    # The tests' fixtures choose the emulator themselves, and leave out tests that need a real GPU.
    with nullcontext() if arguments[:2] == ["-m", "pytest"] else emulated_gpu():
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
            runpy.run_path(sys.argv[0], run_name="__main__")


def main(arguments):
    """Build, then start Python again: the sanitizer has to be loaded before anything else."""
    options = set()
    while arguments and arguments[0] in ("--no-asan", "--reverse"):
        options.add(arguments.pop(0))
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "-m"):
        sys.exit(__doc__)
    if reason := why_unavailable():
        sys.exit(reason)
    sanitize = "--no-asan" not in options
    build("_native.so", sanitize=sanitize)
    env = environment("reverse" if "--reverse" in options else "forward", sanitize=sanitize)
    start = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
        "from tests.emulator.__main__ import run; run(sys.argv[1:])"
    )
    os.execve(sys.executable, [sys.executable, "-c", start, *arguments], env)


if __name__ == "__main__":
    main(sys.argv[1:])
