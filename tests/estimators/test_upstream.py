"""scikit-learn's own tests pass on gpuknn. `-rP` shows the counts."""

import pytest
import sklearn

from gpuknn._core.device.select import select_backend
from tests.estimators.upstream_suite import judge

KNOWN_SELECTIONS = {"1.6.0": 744, "1.9.1": 1209}
MIN_SELECTION = 700


@pytest.mark.long
def test_every_selected_test_passes():
    verdict = judge()
    print(verdict)
    assert verdict.failures == {}
    assert len(verdict.selected) >= KNOWN_SELECTIONS.get(sklearn.__version__, MIN_SELECTION)
    # Delegating everything would pass too.
    backend = select_backend("auto").name.partition(":")[0]
    assert verdict.reached[backend] > len(verdict.selected) / 2
    assert all(counts[backend] for counts in verdict.shares.values())
