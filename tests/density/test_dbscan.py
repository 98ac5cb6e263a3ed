"""DBSCAN's labels and core rows are scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import cluster
from sklearn.metrics import pairwise_distances

import gpuknn
from gpuknn import DBSCAN
from tests.density.shapes import SHAPES, blobs, clumps
from tests.helpers.routes import EMULATED

N = 300 if EMULATED else 3000


def check(X, share, sample_weight=None, **params):
    """``eps`` is just above so large a share of the distances."""
    distances = gpuknn.pairwise_distances(
        X.astype(float), metric=params.get("metric", "euclidean"), device="cpu"
    )
    params["eps"] = np.quantile(distances, share, method="lower") * (1 + 1e-9) + 1e-12
    ours = DBSCAN(**params).fit(X, sample_weight=sample_weight)
    theirs = cluster.DBSCAN(**params | {"metric": "precomputed"})
    theirs.fit(distances, sample_weight=sample_weight)
    assert_array_equal(ours.core_sample_indices_, theirs.core_sample_indices_, strict=True)
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert_array_equal(ours.components_, X[theirs.core_sample_indices_], strict=True)
    return ours


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(on_gpu, rng, shape, width):
    X = shape(rng, N, width).astype("f4")
    for share in 8 / N, 0.15:
        assert check(X, share).device_ != "cpu"


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("min_samples", [1, 2, 16, 17, 40, N + 1])
def test_min_samples(on_gpu, rng, width, min_samples):
    check(blobs(rng, N, width), min(0.5, (min_samples + 3) / N), min_samples=min_samples)


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("low, high", [(1, 4), (0, 0.5), (-1, 2)])
def test_weights(on_gpu, rng, width, low, high):
    weights = rng.uniform(low, high, N) * (rng.random(N) < (1 if low > 0 else 0.9))
    model = check(blobs(rng, N, width), 30 / N, weights, min_samples=6)
    assert 0 < len(model.components_) < N


@pytest.mark.small
@pytest.mark.parametrize("metric", ["cosine", "manhattan", "chebyshev", "haversine"])
def test_metrics(on_gpu, rng, metric):
    X = clumps(rng, N, 2 if metric == "haversine" else 5)
    assert check(X, 30 / N, metric=metric).labels_.max() > 0


@pytest.mark.small
def test_a_border_row_goes_to_the_first_cluster(device):
    X = np.array([[2.0], [3], [0], [-1], [1], [3.5], [3.7], [-1.5], [-1.7], [9]])
    model = DBSCAN(1, min_samples=4).fit(np.vstack([X, [[2.5], [-0.5]]]))
    assert model.labels_.tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 1, -1, 0, 1]


@pytest.mark.small
def test_float32_rows_are_measured_in_float64(gpu_device):
    X = (np.arange(60) / 10).astype("f4")[:, None]
    expected = cluster.DBSCAN(0.1, min_samples=2, algorithm="kd_tree").fit_predict(X)
    assert_array_equal(DBSCAN(0.1, min_samples=2).fit_predict(X), expected)
    assert expected.max() > 3


@pytest.mark.small
def test_all_the_pairs_need_not_fit(gpu_device, rng):
    n = 530 if EMULATED else 20_000
    X, weights = rng.random((n, 6), "f4"), np.where(np.arange(n) % 2, -1.0, 1.1)
    with gpuknn.config_context(memory_limit=2000 * n):
        assert not DBSCAN(9).fit_predict(X).any()
        assert not DBSCAN(9).fit_predict(X, sample_weight=weights).any()
        with pytest.raises(MemoryError, match="DBSCAN would take"):
            DBSCAN(9).fit(X.repeat(10, 0))


@pytest.mark.small
def test_bad_input_changes_nothing(device, rng):
    model = DBSCAN().fit(X := rng.random((20, 2)))
    X[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 7 of X"):
        model.fit(X[:9])
    with pytest.raises(ValueError, match=r"sample_weight.shape"):
        model.fit(X[:5], sample_weight=[1, 2])
    with pytest.raises(ValueError, match="'eps' parameter of DBSCAN"):
        model.set_params(eps=0).fit(X[:5])
    assert len(model.labels_) == 20


def test_what_has_no_kernel_goes_to_scikit_learn(rng):
    X = blobs(rng, 100, 3)
    expected = cluster.DBSCAN(1).fit_predict(X)
    for rows, metric in (sparse.csr_array(X), "l2"), (pairwise_distances(X), "precomputed"):
        model = DBSCAN(1, metric=metric).fit(rows)
        assert_array_equal(model.labels_, expected)
        assert model.device_ == "cpu"
        with pytest.raises(RuntimeError, match="no GPU kernel"):
            model.set_params(device="cuda").fit(rows)


@pytest.mark.small
def test_the_power_is_checked_as_in_scikit_learn(device):
    X, model = [[0.0], [1.0]], gpuknn.DBSCAN(metric="minkowski", p=0.5, algorithm="kd_tree")
    with pytest.raises(ValueError, match="does not support 0 < p < 1"):
        model.fit(X)
    with pytest.warns(SyntaxWarning, match="Parameter p is found in metric_params"):
        model.set_params(metric_params={"p": 1}).fit(X)
