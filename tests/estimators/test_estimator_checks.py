"""scikit-learn's estimator checks. Those of the indexes are in tests/estimators/test_indexes.py."""

import pytest
from sklearn import cluster, neighbors
from sklearn.utils import estimator_checks, get_tags

import gpuknn
from gpuknn import (
    KMeans,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    MiniBatchKMeans,
    NearestNeighbors,
)

ESTIMATORS = [
    KMeans(2, max_iter=5, n_init=2),
    MiniBatchKMeans(2, max_iter=5, n_init=2, batch_size=10),
    NearestNeighbors(),
    KNeighborsClassifier(),
    KNeighborsRegressor(),
    KNeighborsTransformer(),
    gpuknn.RadiusNeighborsClassifier(),
    gpuknn.RadiusNeighborsRegressor(),
    gpuknn.RadiusNeighborsTransformer(),
    gpuknn.LocalOutlierFactor(),
    gpuknn.DBSCAN(),
    gpuknn.HDBSCAN(),
]
VARIANTS = [
    KNeighborsClassifier(metric="precomputed"),
    KNeighborsRegressor(weights="distance"),
    gpuknn.LocalOutlierFactor(novelty=True),
]

# scikit-learn declares the same for its own classes.
_DRAWS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "a weighted row is not drawn as its copies"
    for kind in ("dense", "sparse")
}
EXPECTED_FAILURES = {KMeans: _DRAWS, MiniBatchKMeans: _DRAWS}


@pytest.fixture
def preferred_device(device):
    """As `device`, but under ``"auto"``, since ``"cuda"`` refuses the checks' sparse input."""
    with gpuknn.config_context(device="auto" if device == "cuda" else device):
        yield


@estimator_checks.parametrize_with_checks(
    ESTIMATORS + VARIANTS,
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES.get(type(estimator), {}),
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.EfficiencyWarning")
def test_scikit_learn_checks(preferred_device, estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
def test_column_names_are_checked(preferred_device, estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
def test_no_tag_switches_a_check_off(estimator):
    def checks_of(model):
        pairs = estimator_checks.estimator_checks_generator(model)
        return {getattr(check, "func", check).__name__ for _, check in pairs}

    package = cluster if hasattr(cluster, type(estimator).__name__) else neighbors
    theirs = getattr(package, type(estimator).__name__)()
    assert checks_of(estimator) >= checks_of(theirs)
    for name in ("target_tags", "classifier_tags", "regressor_tags", "non_deterministic"):
        assert getattr(get_tags(estimator), name) == getattr(get_tags(theirs), name)
