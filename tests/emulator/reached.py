"""Runs ``python -m gpuknn --check``, and lists the kernels that it did not launch:

python -m tests.emulator --no-asan -m tests.emulator.reached
"""

import ctypes
import itertools
import re
import sys

from gpuknn._check import main
from gpuknn._core.device.gpu import runtime


def launch_counts():
    """Yield each kernel's name, with its template's arguments, and how often it was launched."""
    kernel = ctypes.CDLL(runtime.import_native().__file__).emulator_kernel
    kernel.restype, launches = ctypes.c_char_p, ctypes.c_int64()
    for number in itertools.count():
        if not (signature := kernel(ctypes.c_size_t(number), ctypes.byref(launches))):
            return
        name = signature.decode().partition("Kernel = ")[2][:-1]
        yield re.sub(r"(gpuknn|\{anonymous\}|<unnamed>)::", "", name), launches.value


if __name__ == "__main__":
    status, counts = main(), list(launch_counts())
    missed = sorted(name for name, launches in counts if not launches)
    print(*(f"not launched: {name}" for name in missed), sep="\n")
    print(f"{len(counts) - len(missed)} of {len(counts)} kernels were launched.")
    sys.exit(status or bool(missed))
