"""Each estimator is an instance of the class that it replaces, and still does the work itself."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, manifold, neighbors
from sklearn.datasets import make_classification

import gpuknn

THEIRS = [
    getattr(package, name)
    for package in (cluster, neighbors)
    for name in gpuknn.__all__
    if inspect.isclass(getattr(package, name, None))
]
X, Y = make_classification(150, 5, weights=[0.8], flip_y=0.1, random_state=0)


@pytest.mark.parametrize("theirs", THEIRS, ids=lambda kind: kind.__name__)
def test_it_is_an_instance_that_inherits_no_algorithm(theirs):
    ours = getattr(gpuknn, theirs.__name__)
    assert isinstance(ours(), theirs)
    for name in dir(ours):
        if not name.startswith("_"):
            owner = next(base for base in ours.__mro__ if name in vars(base))
            assert not owner.__module__.startswith(("sklearn.cluster", "sklearn.neighbors")), name


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "sampler, kind, k",
    [
        ("NeighbourhoodCleaningRule", "NearestNeighbors", 4),
        ("CondensedNearestNeighbour", "KNeighborsClassifier", 1),
        ("OneSidedSelection", "KNeighborsClassifier", 1),
    ],
)
def test_imbalanced_learn_keeps_the_same_rows(device, sampler, kind, k):
    make = getattr(pytest.importorskip("imblearn.under_sampling"), sampler)
    seed = {"random_state": 0} if "random_state" in make().get_params() else {}
    ours, theirs = (
        make(n_neighbors=getattr(package, kind)(n_neighbors=k), **seed).fit_resample(X, Y)[0]
        for package in (gpuknn, neighbors)
    )
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: neighbors.NearestNeighbors().fit(model).kneighbors(X[:9])[0],
        lambda model: neighbors.KNeighborsRegressor().fit(model, Y).predict(X),
        lambda model: neighbors.kneighbors_graph(model, 3, mode="distance").toarray(),
        lambda model: neighbors.radius_neighbors_graph(model, 1.0).toarray(),
        lambda model: manifold.locally_linear_embedding(model, n_neighbors=9, n_components=2)[1],
    ],
)
def test_scikit_learn_takes_a_fitted_estimator_for_its_rows(device, use):
    ours, theirs = (use(package.NearestNeighbors().fit(X)) for package in (gpuknn, neighbors))
    assert_allclose(ours, theirs, atol=1e-7)


def test_an_unfitted_estimator_has_no_rows_to_take():
    with pytest.raises(ValueError, match="no fitted rows"):
        gpuknn.NearestNeighbors().fit(gpuknn.NearestNeighbors())
    with pytest.raises(AttributeError, match="not fitted"):
        neighbors.NearestNeighbors().fit(gpuknn.NearestNeighbors())
    assert np.array_equal(gpuknn.NearestNeighbors().fit(X).add(X).remove(range(150))._fit_X, X)
