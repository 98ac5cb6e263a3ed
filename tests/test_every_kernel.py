"""The cases of ``python -m gpuknn --check``, which reach every kernel, and its report.

For ``make sanitize``, each array is its own allocation here, so that a tool knows where it ends.
"""

from unittest import mock

import pytest

from gpuknn import _check
from gpuknn._check.common import CASES, Case
from gpuknn._core.device.gpu import runtime
from tests.helpers.cards import CARDS


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    import cupy

    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        case.run()


@pytest.mark.gpu
def test_the_check_passes(capsys):
    assert _check.main() == 0, capsys.readouterr().out


def test_a_failure_is_shown_and_the_other_cases_still_run(capsys):
    def divide(rng, divisor):
        return 1 / divisor

    assert _check.run([Case(divide, (n,), {"lists": "tiles"}) for n in (1, 0, 2)]) == 1
    report = capsys.readouterr().out
    assert ": .F.\n" in report and "FAILED divide(0, lists=tiles)" in report
    assert "ZeroDivisionError" in report and "2 of 3 cases passed" in report


def test_with_no_gpu_the_check_says_why_and_does_not_pass(capsys):
    fail = mock.Mock(side_effect=RuntimeError("on fire"))
    with mock.patch.multiple(runtime, import_native=fail, open_runtime=fail):
        assert _check.main() == 2
    report = capsys.readouterr().out
    assert "unusable: on fire" in report and "Nothing was checked" in report


@pytest.mark.parametrize("name", ["sm_75", "sm_90"])
def test_only_hopper_runs_the_cases_for_a_second_loop(name):
    patches = {"current_card": lambda: CARDS[name], "run": list, "show_versions": print}
    with mock.patch.multiple(_check, **patches):
        chosen = _check.main()
    assert (chosen == CASES) == (name == "sm_90")
    assert {case.check for case in chosen} == {case.check for case in CASES}
