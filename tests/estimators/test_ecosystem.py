"""The estimators work in scikit-learn's pipelines and searches, and in SMOTE."""

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, neighbors
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuknn
from gpuknn import (
    CAGRAIndex,
    IVFFlatIndex,
    IVFPQIndex,
    KMeans,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    MiniBatchKMeans,
    NearestNeighbors,
)
from tests.helpers.processes import in_new_process

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

K = 16
X, Y = make_blobs(120, 6, centers=3, cluster_std=2.0, center_box=(-4, 4), random_state=0)
PRECOMPUTED = {"metric": "precomputed"}

# The last step of each pipeline, and how its result is read.
CONSUMERS = {
    "TSNE": (
        TSNE(perplexity=4, max_iter=300, init="random", random_state=0, **PRECOMPUTED),
        lambda pipeline: pipeline.fit_transform(X),
    ),
    "Isomap": (
        Isomap(n_neighbors=K, eigen_solver="dense", **PRECOMPUTED),
        lambda pipeline: pipeline.fit(X[:100]).transform(X[100:]),
    ),
    "DBSCAN": (cluster.DBSCAN(3.5, **PRECOMPUTED), lambda pipeline: pipeline.fit_predict(X)),
    "SpectralClustering": (
        cluster.SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0),
        lambda pipeline: pipeline.fit_predict(X),
    ),
    "LocalOutlierFactor": (
        neighbors.LocalOutlierFactor(K, **PRECOMPUTED),
        lambda pipeline: pipeline.fit(X)[-1].negative_outlier_factor_,
    ),
    "scikit-learn's classifier": (
        neighbors.KNeighborsClassifier(K, weights="distance", **PRECOMPUTED),
        lambda pipeline: pipeline.fit(X[:100], Y[:100]).predict_proba(X[100:]),
    ),
    "gpuknn's classifier": (
        KNeighborsClassifier(K, weights="distance", device="cpu", **PRECOMPUTED),
        lambda pipeline: pipeline.fit(X[:100], Y[:100]).predict_proba(X[100:]),
    ),
}


def through(graph_maker, name):
    consumer, read = CONSUMERS[name]
    return read(make_pipeline(graph_maker, clone(consumer)))


@pytest.fixture(scope="module", params=CONSUMERS)
def reference(request):
    """A consumer's name, and its result after scikit-learn's own transformer."""
    return request.param, through(neighbors.KNeighborsTransformer(n_neighbors=K), request.param)


def test_exact_graph_gives_scikit_learns_results(device, reference):
    name, expected = reference
    assert_allclose(through(KNeighborsTransformer(n_neighbors=K), name), expected, atol=1e-9)


@pytest.mark.parametrize("kind", [IVFFlatIndex, IVFPQIndex, CAGRAIndex])
def test_approximate_graph_gives_nearly_the_same(device, reference, kind):
    name, expected = reference
    result = through(kind(K, target_recall=0.99, random_state=0), name)
    if name == "TSNE":
        assert trustworthiness(X, result) > trustworthiness(X, expected) - 0.02
    elif result.dtype.kind == "i":
        assert adjusted_rand_score(result, expected) > 0.9
    else:
        assert np.abs(result - expected).mean() < 0.1 * expected.std()


def test_transformer_refuses_inner_product():
    with pytest.raises(ValueError, match="does not take metric='inner_product'"):
        KNeighborsTransformer(metric="inner_product").fit(X)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_parallel_grid_search(device, backend):
    grid = {"n_neighbors": [1, 7], "weights": ["uniform", "distance"], "p": [1, 2]}
    expected = GridSearchCV(neighbors.KNeighborsClassifier(), grid, cv=3).fit(X, Y)
    with joblib.parallel_backend(backend):
        model = KNeighborsClassifier()
        search = GridSearchCV(model, grid, cv=3, n_jobs=2, error_score="raise").fit(X, Y)
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert search.best_estimator_.device_.startswith(device)


def test_pickles_open_in_a_process_with_no_gpu(device):
    chain = make_pipeline(KNeighborsTransformer(), KNeighborsRegressor(device="cpu", **PRECOMPUTED))
    models = [m.fit(X, Y) for m in (KNeighborsClassifier(), KNeighborsRegressor(), chain)]
    found = in_new_process("[m.predict(X) for m in models]", hides_gpu=True, models=models, X=X)
    for model, predicted in zip(models, found, strict=True):
        assert_allclose(predicted, model.predict(X))


@pytest.mark.filterwarnings("error")
def test_data_frames_pass_through_a_pipeline(device):
    frame = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(len(X)) + 7)
    pipeline = make_pipeline(StandardScaler(), KMeans(3, random_state=0), KNeighborsClassifier())
    pipeline.set_output(transform="pandas").fit(frame, pd.Series(Y).map("xyz".__getitem__))
    distances = pipeline[:-1].transform(frame)
    assert list(distances.columns) == ["kmeans0", "kmeans1", "kmeans2"]
    assert distances.index.equals(frame.index)
    assert_array_equal(pipeline[-1].feature_names_in_, distances.columns)
    assert set(pipeline.predict(frame)) == set("xyz")


@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
def test_sample_weight_is_routed_to_fit(device, rng, kind):
    weights, model = rng.random(len(X)), kind(3, random_state=0)
    expected = clone(model).fit(X, sample_weight=weights).cluster_centers_
    with sklearn.config_context(enable_metadata_routing=True):
        make_pipeline(model.set_fit_request(sample_weight=True)).fit(X, sample_weight=weights)
    assert_array_equal(model.cluster_centers_, expected)


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_sample_weight_is_routed_to_score(device, rng, name):
    params = {"sample_weight": rng.random(len(X))}
    with sklearn.config_context(enable_metadata_routing=True):
        models = (
            getattr(m, name)().set_score_request(sample_weight=True) for m in (gpuknn, neighbors)
        )
        ours, theirs = (cross_validate(m, X, Y, params=params)["test_score"] for m in models)
    assert_allclose(ours, theirs)


@pytest.mark.parametrize("search", [NearestNeighbors(6), IVFFlatIndex(6, n_probes=99)], ids=repr)
def test_smote(device, search):
    over_sampling = pytest.importorskip("imblearn.over_sampling")
    ours, theirs = (
        over_sampling.SMOTE(k_neighbors=k, random_state=0).fit_resample(X, Y == 0)
        for k in (search, 5)
    )
    assert_allclose(ours[0], theirs[0])
    assert_array_equal(ours[1], theirs[1])


@pytest.mark.parametrize("path", ["cluster", "metrics", "neighbors"])
def test_scikit_learns_paths_hold_the_same_names(path):
    package = getattr(gpuknn, path)
    at_home = {
        name
        for name in gpuknn.__all__
        if getattr(getattr(gpuknn, name), "__module__", "") == f"gpuknn.{path}"
    }
    assert set(package.__all__) == at_home
    assert all(getattr(package, name) is getattr(gpuknn, name) for name in at_home)
