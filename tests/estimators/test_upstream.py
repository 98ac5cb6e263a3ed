"""scikit-learn's own tests pass on gpuknn. `-rP` shows the counts."""

import pytest
import sklearn

from gpuknn._core.device.select import select_backend
from tests.estimators.upstream_suite import ON_PURPOSE, judge

KNOWN_SELECTIONS = {"1.6.0": 1405, "1.9.1": 1425}
MIN_SELECTION = 700


@pytest.mark.long
def test_the_selected_tests_pass():
    verdict = judge()
    print(verdict)
    assert verdict.failures.keys() <= ON_PURPOSE
    assert len(verdict.selected) >= KNOWN_SELECTIONS.get(sklearn.__version__, MIN_SELECTION)
    # Delegating everything would pass too.
    backend = select_backend("auto").name.partition(":")[0]
    assert verdict.reached[backend] > len(verdict.selected) / 2
    for name, counts in verdict.shares.items():  # Some have no CPU backend.
        assert counts[backend] or (backend == "cpu" and counts["scikit-learn"]), name
