"""Builds the emulator, and sets up the environment of a process that runs on it."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ORDERS = ("forward", "reverse")


def _library(name):
    """The path of one of the compiler's libraries, or its bare name if there is none."""
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def why_unavailable():
    """The reason that the emulator cannot run on this machine, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "the emulator switches stacks only on Linux, on x86-64 and aarch64"
    if not (shutil.which("g++") and shutil.which("make")):
        return "the emulator needs g++ and make"
    if not all(os.path.isabs(_library(name)) for name in ("libasan.so", "libubsan.so")):
        return "the emulator needs g++'s sanitizer libraries"
    return None


def build(target, *, sanitize):
    """Bring `target`, "_native.so" or "selftest", up to date and return its path."""
    import fcntl  # not on every platform that collects the tests

    out = Path("build", f"emulator-{sys.implementation.cache_tag}{'-asan' if sanitize else ''}")
    (ROOT / out).mkdir(parents=True, exist_ok=True)
    command = [
        *("make", "-s", "-k", f"-j{os.cpu_count()}", "-f", "tests/emulator/Makefile"),
        f"OUT={out}",
        f"PYTHON={sys.executable}",
        f"PYTHON_INCLUDE={sysconfig.get_path('include')}",
        f"SANITIZE={'1' if sanitize else ''}",
        str(out / target),
    ]
    env = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "MAKEFLAGS")}
    with open(ROOT / out / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulator's build failed:\n{result.stdout}{result.stderr}")
    return ROOT / out / target


def environment(order, *, sanitize):
    """The environment of a Python process that runs kernels in the given scheduling order."""
    env = dict(os.environ, GPUKNN_EMULATOR="1", GPUKNN_EMULATOR_ORDER=order)
    if sanitize:
        # AddressSanitizer looks for the C++ runtime at start-up, and Python does not link it.
        env["LD_PRELOAD"] = f"{_library('libasan.so')} {_library('libstdc++.so')}"
        # An abort lets faulthandler print the Python stack. Fibres cannot use ASan's fake stacks.
        env["ASAN_OPTIONS"] = (
            "detect_leaks=0:abort_on_error=1:detect_stack_use_after_return=0:"
            f"allocator_may_return_null=1:malloc_context_size=2:{env.get('ASAN_OPTIONS', '')}"
        )
        env["UBSAN_OPTIONS"] = "abort_on_error=1:print_stacktrace=1"
        # pytest's default capture would swallow the report of a process that aborts.
        env["PYTEST_ADDOPTS"] = f"--capture=sys {env.get('PYTEST_ADDOPTS', '')}"
    return env


if __name__ == "__main__":  # .ci/run builds ahead of the tests, before gpuknn can be imported.
    build("_native.so", sanitize=True)
