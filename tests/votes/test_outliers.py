"""`LocalOutlierFactor`, beside scikit-learn's."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

import gpuknn
from gpuknn import LocalOutlierFactor
from gpuknn._core.device.gpu.backend import GpuBackend
from gpuknn.neighbors import _lof

small = pytest.mark.small


@pytest.fixture
def X(rng):
    return rng.standard_t(3, size=(270, 4))


def queries(X):
    """From the middle of the rows to far outside them."""
    return (np.diag(np.geomspace(0.1, 9, 9)) @ X[:9]).astype(X.dtype)


def check_against_scikit_learn(X, Q, **parameters):
    ours, theirs = (
        module.LocalOutlierFactor(novelty=True, **parameters).fit(X)
        for module in (gpuknn, neighbors)
    )
    close = {"rtol": 1e-5 if X.dtype == "f4" else 1e-10, "strict": True}
    assert_allclose(ours.negative_outlier_factor_, theirs.negative_outlier_factor_, **close)
    assert ours.offset_ == pytest.approx(theirs.offset_, rel=close["rtol"])
    assert_allclose(ours.score_samples(Q), theirs.score_samples(Q), **close)
    assert_allclose(ours.decision_function(Q), theirs.decision_function(Q), atol=1e-5, **close)
    for queries in Q, None:
        assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
    assert set(ours.predict(Q)) == {-1, 1}
    assert_array_equal(ours.set_params(novelty=False).fit_predict(X), theirs.predict())


@small
@pytest.mark.spread
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k, contamination", [(1, 0.1), (7, "auto"), (40, 0.3)])
@pytest.mark.parametrize("p", [1, 2])
def test_scores_and_labels(device, X, dtype, k, contamination, p):
    X = X.astype(dtype)
    check_against_scikit_learn(X[9:], queries(X), n_neighbors=k, contamination=contamination, p=p)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sparse_rows(X, dtype):
    X = scipy.sparse.csr_array(X.astype(dtype))
    check_against_scikit_learn(X[9:], queries(X), p=1)


@small
def test_a_graph_that_does_not_fit_is_scored_on_the_host(device, X, monkeypatch):
    monkeypatch.setattr(_lof, "fits", lambda backend, size: False)
    check_against_scikit_learn(X[9:], queries(X))


@small
def test_only_the_scores_leave_the_gpu(gpu_device, X, monkeypatch):
    sizes, to_numpy = [], GpuBackend.to_numpy

    def counted(backend, array, out=None):
        sizes.append(array.size)
        return to_numpy(backend, array, out)

    monkeypatch.setattr(GpuBackend, "to_numpy", counted)
    LocalOutlierFactor(novelty=True).fit(X).predict(X[:50])
    assert sizes == [len(X), 50]


@small
def test_copies(device):
    X = np.array([[0.0]] * 5 + [[1], [2]])
    with pytest.warns(UserWarning, match="Duplicate values"):
        scores = LocalOutlierFactor(3).fit(X).negative_outlier_factor_
    assert_allclose(scores[:6], [-1] * 5 + [-1e10])


def test_too_few_rows(device, X):
    with pytest.warns(UserWarning, match=r"n_neighbors \(20\) is greater than .* \(8\)") as caught:
        assert LocalOutlierFactor().fit(X[:8]).n_neighbors_ == 7
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="n_samples_fit = 1"):
        LocalOutlierFactor(1).fit(X[:1])


@pytest.mark.parametrize("novelty", [False, True])
def test_novelty_decides_the_methods(novelty):
    ours, theirs = (module.LocalOutlierFactor(novelty=novelty) for module in (gpuknn, neighbors))
    for name in "fit_predict", "predict", "decision_function", "score_samples":
        assert hasattr(ours, name) == hasattr(theirs, name)


@pytest.mark.parametrize(
    "name, value", [("contamination", 0.6), ("contamination", 0), ("metric", "inner_product")]
)
def test_bad_parameters(X, name, value):
    with pytest.raises(ValueError, match=name):
        LocalOutlierFactor(**{name: value}).fit(X)


@small
@pytest.mark.parametrize("fits", [True, False])
def test_float32_settles_near_ties_as_float64_does(device, rng, fits, monkeypatch):
    """On a decimal grid, rounding the rows leaves many distances a few bits apart."""
    monkeypatch.setattr(_lof, "fits", lambda backend, size: fits)
    X = rng.uniform(4, 6, (200, 4)).round(1).astype(np.float32)
    narrow, wide = (LocalOutlierFactor(novelty=True).fit(X[40:].astype(t)) for t in ("f4", "f8"))
    assert_allclose(narrow.negative_outlier_factor_, wide.negative_outlier_factor_, rtol=1e-6)
    assert_allclose(narrow.score_samples(X[:40]), wide.score_samples(X[:40]), rtol=1e-6)
