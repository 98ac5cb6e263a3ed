"""Runs the small tests on the real kernels with no GPU, and checks that the emulator finds bugs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.emulator.toolchain import ORDERS, ROOT, build, environment, why_unavailable

if reason := why_unavailable():
    pytest.skip(reason, allow_module_level=True)


@pytest.fixture(scope="module")
def run_case():
    program = build("selftest", sanitize=True)

    def run(case, order):
        options = "detect_leaks=0:detect_stack_use_after_return=0"
        env = dict(os.environ, GPUKNN_EMULATOR_ORDER=order, ASAN_OPTIONS=options)
        return subprocess.run([program, case], env=env, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("case", ["barrier", "collectives", "product", "rounding"])
def test_right_kernel_passes(run_case, case, order):
    result = run_case(case, order)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("case", "order"),
    [("no_barrier_before_next", "forward"), ("no_barrier_before_previous", "reverse")],
)
def test_missing_barrier_shows_in_one_order(run_case, case, order):
    assert "wrong answer" in run_case(case, order).stderr


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no_wait", "wrong answer"),
        ("divergent_shuffle", "but thread 16 waits at __syncthreads"),
        ("shuffle_from_exited_lane", "but thread 16 has exited"),
        ("divergent_barrier", "but thread 32 waits at __syncthreads"),
        ("past_global", "heap-buffer-overflow"),
        ("past_static_shared", "global-buffer-overflow"),
        ("past_dynamic_shared", "heap-buffer-overflow"),
        ("misaligned", "misaligned address"),
        ("early_without_wait", "did not wait"),
        ("too_many_threads", "invalid launch"),
        ("too_much_shared", "invalid launch"),
    ],
)
def test_wrong_kernel_is_caught(run_case, case, message, order):
    result = run_case(case, order)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.long
def test_small_tests_pass_on_the_emulator():
    """The orders share up to four of a test's cases. A test with one case runs in both."""
    build("_native.so", sanitize=True)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "small", "-p", "no:cacheprovider"]

    def run(order):
        env = environment(order, sanitize=True) | {
            "OMP_NUM_THREADS": "1",
            "GPUKNN_EMULATOR_SHARE": "1",
        }
        return subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1200
        )

    with ThreadPoolExecutor() as pool:
        for order, result in zip(ORDERS, pool.map(run, ORDERS), strict=True):
            if result.returncode:
                pytest.fail(f"in {order} order:\n{result.stdout}{result.stderr}", pytrace=False)
