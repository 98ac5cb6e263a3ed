"""A few calls that between them reach every kernel, for ``make sanitize``.

Each array is its own allocation here, so that the sanitizer knows where it ends.
"""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn import planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.filters.ops import make_subset
from gpuknn._engines.graph import own_rows
from gpuknn._engines.graph.ops import Beam, descend
from gpuknn._engines.index.margins import Margin
from tests.helpers.approximate import dataset, degrees, recall
from tests.helpers.prepared import check_replays

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def unpooled():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        yield


@pytest.fixture(params=[None, "mma"])
def tensor_cores(request):
    with planning.override(search="screen", nearest="tensor", tile_loop=request.param):
        yield


def on_both(compute):
    results = []
    for device in ("cuda", "cpu"):
        with gpuknn.config_context(device=device):
            results.append(compute())
    return results


def check_neighbors(X, Q, k, metric="euclidean"):
    ours, theirs = on_both(lambda: gpuknn.NearestNeighbors(k, metric=metric).fit(X).kneighbors(Q))
    assert_allclose(ours[0], theirs[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "width, n_queries, dtype, metric",
    [(20, 3, "f8", "inner_product"), (128, 130, "f4", "euclidean"), (301, 130, "f4", "cosine")],
)
def test_screened_search(tensor_cores, rng, width, n_queries, dtype, metric):
    rows = rng.normal(size=(1100 + n_queries, width)).astype(dtype)
    check_neighbors(rows[:1100], rows[1100:], 5, metric)


@pytest.mark.parametrize(
    "width, dtype, metric",
    [
        (70, "f2", "euclidean"),
        (144, "u1", "cosine"),
        (1040, "i1", "euclidean"),
        (35, "i1", "inner_product"),
        (96, "u1", "bitwise_hamming"),
        (13, "u1", "bitwise_jaccard"),
    ],
)
def test_integer_screens(tensor_cores, rng, width, dtype, metric):
    X, Q = np.split((rng.random((730, width)) * 127).astype(dtype), [600])
    with planning.override(operand="int8"):
        check_neighbors(X, Q, 5, metric)
        for each in gpuknn.pairwise_distances, gpuknn.pairwise_distances_argmin_min:
            ours, theirs = on_both(lambda each=each: each(Q, X, metric=metric))
            assert_allclose(ours, theirs, rtol=1e-5)


def test_bytes_for_many_queries(tensor_cores, rng):
    check_neighbors(*np.split(rng.integers(0, 256, (1400, 16), np.uint8), [300]), 2)


def test_regions(tensor_cores, rng):
    rows = (rng.normal(size=(8470, 8)) + 1e4 * (np.arange(8470) % 2)[:, None]).astype("f4")
    check_neighbors(rows[:8400], rows[8400:], 3)


def test_tree_and_direct_search(rng):
    X = rng.normal(size=(2100, 3)).astype("f4")
    check_neighbors(X, X[:9], 40)
    check_neighbors(X, X[:2], 1500, "chebyshev")
    check_neighbors(X[:70].astype("f8"), None, 2)


@pytest.mark.parametrize("precision, tolerance", [("exact", 1e-5), ("tf32", 0.3)])
@pytest.mark.parametrize("n_rows", [261, 1300])  # short tiles, and long ones
def test_products_and_repairs(tensor_cores, rng, precision, tolerance, n_rows):
    X = rng.normal(size=(n_rows, 50)).astype("f4")
    X[:40] = X[0] + 0.2 * X[:40]
    ours, theirs = on_both(lambda: gpuknn.pairwise_distances(X, precision=precision))
    assert_allclose(ours, theirs, rtol=tolerance)


@pytest.mark.parametrize("metric", ["manhattan", "braycurtis", "jensenshannon", "correlation"])
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_direct_matrices(rng, metric, dtype):
    cupy = pytest.importorskip("cupy")
    X = rng.random((132, 37)).astype(dtype)
    ours = gpuknn.pairwise_distances(cupy.asarray(X)[:65, 1:], X[:, 1:], metric).get()
    theirs = gpuknn.pairwise_distances(X[:65, 1:], X[:, 1:], metric, device="cpu")
    assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def check_kmeans(X, n_clusters):
    weights = np.arange(len(X)) % 3
    model = gpuknn.KMeans(n_clusters, max_iter=2, random_state=0)
    ours, theirs = on_both(lambda: model.fit(X, sample_weight=weights).labels_)
    assert_array_equal(ours, theirs)


def test_wide_close_calls(tensor_cores, rng):
    X = rng.normal(size=(150, 260)).astype("f4")
    with planning.override(nearest="tensor"):
        labels = gpuknn.pairwise_distances_argmin(X, np.vstack([X + 0.5, X + 0.5]), device="cuda")
    assert_array_equal(labels, np.arange(150))


def test_kmeans_on_tensor_cores(tensor_cores, rng):
    X = rng.normal(size=(700, 70))
    check_kmeans(X, 4)
    ours, theirs = on_both(lambda: gpuknn.pairwise_distances_argmin(X, np.vstack([X, X[:99]])))
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype, metric", [("f4", "cosine"), ("f8", "euclidean"), ("f2", "cosine")])
def test_kmeans_in_rounds_with_bounds_and_in_batches(tensor_cores, rng, dtype, metric):
    X = (rng.normal(size=(701, 3)) @ rng.normal(size=(3, 21))).astype(dtype)
    with planning.override(seeding="rounds", prunes=True):
        model = gpuknn.KMeans(70, max_iter=4, metric=metric, random_state=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))
    model = gpuknn.MiniBatchKMeans(5, batch_size=99, max_iter=1, metric=metric, random_state=0)
    with planning.override(nearest=None):
        assert_allclose(*on_both(lambda: model.fit(X).partial_fit(X).inertia_), rtol=1e-3)


@pytest.mark.parametrize("dtype, width", [("f4", 90), ("f8", 21), ("f2", 140)])
def test_kmeans_in_zones(tensor_cores, rng, dtype, width):
    X = (rng.normal(size=(701, 3)) @ rng.normal(size=(3, width))).astype(dtype)
    with planning.override(prunes="zones"):
        model = gpuknn.KMeans(270, init=X[:270], max_iter=2, tol=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))


def test_kmeans_in_regions(tensor_cores, rng):
    X = (rng.normal(size=(900, 8)) + 3000 * rng.choice([-1, 1], (900, 1))).astype("f4")
    model = gpuknn.KMeans(200, init=X[:200], max_iter=2, tol=0).fit(X)
    assert_array_equal(model.labels_, model.predict(X))


def test_points_too_many_for_the_cache(rng):
    X = rng.standard_normal((62_000, 256), "f4")
    with planning.override(nearest="tensor"):
        assert_array_equal(*on_both(lambda: gpuknn.pairwise_distances_argmin(X, 3 * X[:5])))


@pytest.mark.parametrize("kernel", ["direct", "unfused"])
def test_kmeans_by_subtraction(rng, kernel):
    with planning.override(nearest=kernel):
        check_kmeans(rng.normal(size=(700, 3)).astype("f4"), 5)


def check_index(index, X, Q, metric="euclidean", built_on="cuda"):
    """The index looks at everything, so it is exact, on either device."""
    expected = gpuknn.NearestNeighbors(5, metric=metric, device="cpu").fit(X).kneighbors(Q)[0]
    index.set_params(n_neighbors=5, metric=metric, random_state=0, device=built_on).fit(X)
    for device in ("cuda", "cpu"):
        opened = pickle.loads(pickle.dumps(index)).set_params(device=device)
        assert_allclose(opened.kneighbors(Q)[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "forced",
    [
        {"lists": "tables"},
        {"lists": "tiles", "keeps_sample": False},
        {"lists": "tiles", "keeps_sample": True},
        {"lists": "tiles", "tile_loop": "mma"},
    ],
    ids=["tables", "tiles", "kept", "mma"],
)
@pytest.mark.parametrize(
    "width, parts, bits, dtype, metric",
    [
        (40, 0, 0, "f4", "cosine"),
        (35, 18, 5, "f8", "inner_product"),
        (300, 75, 8, "f4", "euclidean"),
    ],
)
def test_lists(rng, forced, width, parts, bits, dtype, metric):
    X, Q = dataset(rng, 701, width, 3 if forced["lists"] == "tables" else 140, dtype=dtype)
    coded = gpuknn.IVFPQIndex(pq_dim=parts, pq_bits=bits, refine_ratio=30)
    index = (coded if bits else gpuknn.IVFFlatIndex()).set_params(n_lists=2, n_probes=2)
    # Training is slow under racecheck, and needs checking only once.
    built_on = "cuda" if forced["lists"] == "tables" and bits < 8 else "cpu"
    with planning.override(**forced):
        check_index(index, X, Q, metric, built_on)


@pytest.mark.parametrize(
    "forced, width, bits, n_queries",
    [
        ({"lists": "tables"}, 70, 3, 3),
        ({"lists": "tiles", "keeps_sample": False}, 70, 7, 140),
        ({"lists": "tiles", "keeps_sample": True}, 300, 2, 40),
        ({"lists": "tiles", "tile_loop": "mma"}, 130, 4, 140),
    ],
    ids=["tables", "tiles", "kept", "mma"],
)
def test_scalar_lists(rng, forced, width, bits, n_queries):
    X, Q = dataset(rng, 1501, width, n_queries)
    index = gpuknn.IVFRaBitQIndex(n_lists=2, n_probes=2, bits=bits, refine_ratio=30)
    with planning.override(**forced):
        check_index(index, X, Q, "euclidean", "cuda" if forced["lists"] == "tables" else "cpu")
        index = pickle.loads(pickle.dumps(index)).set_params(device="cuda")
        backend, lists = index._fitted.placed(index._backend_after_pickle)
        with backend.scope(None):
            queries = backend.asarray(Q, Q.dtype)
            found = lists.attempt(queries, 5, 1, 150, Margin(1.0, 2, 2), 0.4, None, 4.0)
            assert recall(backend.to_numpy(found.indices), Q, X) > 0.9


@pytest.mark.parametrize(
    "compression, algo, dtype",
    [
        ("int8", "single_cta", "f4"),
        ("fp16", "multi_cta", "f4"),
        ("pq", "auto", "f4"),
        (None, "auto", "f8"),
    ],
)
def test_graph_search(rng, compression, algo, dtype):
    X, Q = dataset(rng, 201, 21, 3, dtype=dtype)
    index = gpuknn.CAGRAIndex(
        itopk_size=60, compression=compression, search_algo=algo, **degrees(9)
    )
    check_index(index, X, Q, built_on="cpu" if compression == "pq" else "cuda")


@pytest.mark.parametrize("width, dtype", [(128, "u1"), (21, "i1"), (40, "f2")])
def test_indexes_of_narrow_rows(rng, width, dtype):
    X, Q = np.split((rng.random((440, width)) * 127).astype(dtype), [300])
    for lists in "tables", "tiles":
        with planning.override(lists=lists):
            check_index(gpuknn.IVFFlatIndex(n_lists=2, n_probes=2), X, Q, built_on="cpu")
    check_index(gpuknn.CAGRAIndex(itopk_size=200, **degrees(9)), X[:200], Q[:3])
    check_kmeans(X, 4)


def test_bits_in_a_graph_and_as_booleans(rng):
    cupy = pytest.importorskip("cupy")
    X, Q = np.split(rng.random((203, 100)) < 0.5, [200])
    index = gpuknn.CAGRAIndex(itopk_size=200, **degrees(9))
    check_index(index, np.packbits(X, axis=1), np.packbits(Q, axis=1), "bitwise_hamming")
    found = gpuknn.pairwise_distances(cupy.asarray(Q), cupy.asarray(X), "jaccard").get()
    assert_array_equal(found, gpuknn.pairwise_distances(Q, X, "jaccard", device="cpu"))


def test_graph_descent_and_repair(rng):
    """Copies leave rows that no edge leads to."""
    X = np.repeat(dataset(rng, 40, 5)[0], [100] + [1] * 39, axis=0)
    index = gpuknn.CAGRAIndex(itopk_size=len(X), search_algo="single_cta", **degrees(3))
    check_index(index, X, X[-3:])
    backend = select_backend("cuda")
    edges = index.graph_.astype(np.int32)
    on_gpu = map(pytest.importorskip("cupy").asarray, (X, edges))
    ours = descend(backend, next(on_gpu), Metric("euclidean"), next(on_gpu))
    assert_array_equal(ours.get(), descend(select_backend("cpu"), X, Metric("euclidean"), edges))


def test_graph_insertion(rng):
    X, Q = dataset(rng, 700, 21, 3)
    index = gpuknn.CAGRAIndex(itopk_size=100, random_state=0, device="cuda", **degrees(9))
    index.fit(X[:550]).add(X[550:])
    assert (index.graph_ >= 0).all()
    exact = gpuknn.NearestNeighbors(device="cpu").fit(X)
    assert_array_equal(index.kneighbors(Q)[1], exact.kneighbors(Q)[1])


@pytest.mark.parametrize("width, dtype, metric", [(3, "f4", "l2"), (40, "f8", "cosine")])
@pytest.mark.parametrize("search", [None, "screen"])
def test_radius_and_filter(rng, width, dtype, metric, search):
    X, Q = dataset(rng, 1500, width, 5, dtype=dtype)
    allowed = rng.random(len(X)) < 0.5

    def answers():
        model = gpuknn.NearestNeighbors(metric=metric).fit(X).add(X[:9] + 1).remove([3, 1501])
        near = model.kneighbors(Q, filter=np.append(allowed, [True] * 9))[1]
        radius = 1.001 * model.kneighbors(Q[:1], 1100)[0].max()
        found = (model.radius_neighbors(Q, radius, sort_results=sort)[0] for sort in (False, True))
        return near, model.kneighbors()[1][:9], *map(np.concatenate, found)

    with planning.override(search=search):
        for ours, theirs in zip(*on_both(answers), strict=True):
            assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    "forced",
    [
        {"lists": "tables"},
        {"lists": "tiles", "keeps_sample": True},
        {"lists": "tiles", "keeps_sample": False, "tile_loop": "mma"},
    ],
    ids=str,
)
def test_lists_grown_and_filtered(rng, forced):
    X, Q = dataset(rng, 900, 16, 5)
    params = {"n_lists": 4, "n_probes": 1, "pq_bits": 4, "pq_dim": 16, "store_vectors": None}
    index = gpuknn.IVFPQIndex(random_state=0, device="cuda", **params).fit(X[:700])
    allowed = np.arange(len(X)) % 3 > 0
    with planning.override(**forced):
        found = index.add(X[700:]).remove(np.arange(300)).kneighbors(Q, filter=allowed)[1]
    assert found.min() >= 300 and allowed[found].all()


@pytest.mark.parametrize("forced", ["tables", "tiles"])
def test_lists_within_a_margin(rng, forced):
    """Some queries are deferred, and some declined."""
    X, Q = dataset(rng, 900, 16, 12)
    index = gpuknn.IVFFlatIndex(n_lists=8, n_probes=1, random_state=0, device="cuda").fit(X)
    (backend, lists), allowed = index._fitted.placed(None), np.arange(len(X)) % 3 > 0
    queries, margin = backend.asarray(Q, Q.dtype), Margin(0.4, 5, 1, counts=True)
    with planning.override(lists=forced):
        found = lists.attempt(queries, 5, 1, 13, margin, 0.4, make_subset(backend, allowed))
    is_answered = found.efforts <= 5
    assert is_answered.any() and allowed[found.indices.get()[is_answered]].all()


@pytest.mark.parametrize("algo", ["single_cta", "multi_cta"])
def test_traversal_within_a_margin(rng, algo):
    """The copies have the graph built in layers."""
    X, Q = dataset(rng, 100, 21, 3)
    index = gpuknn.CAGRAIndex(itopk_size=9, device="cuda", **degrees(9)).fit(X.repeat(4, axis=0))
    (backend, graph), allowed = index._fitted.placed(None), np.arange(400) % 2 > 0
    for subset in None, make_subset(backend, allowed):
        beam, margin = Beam(5, 5, algo=algo), Margin(3.0, 120, 20, counts=True)
        found = graph.attempt(backend.asarray(Q, Q.dtype), 5, beam, margin, None, subset)
        assert found.efforts.min() > 5
    assert allowed[found.indices.get()].all()


@pytest.mark.parametrize("compression", ["int8", "pq"])
def test_traversal_from_the_rows_themselves(rng, compression, monkeypatch):
    monkeypatch.setattr(own_rows, "SAMPLE_SIZE", 50)
    X = dataset(rng, 400, 21, 3)[0]
    index = gpuknn.CAGRAIndex(compression=compression, target_recall=0.6, **degrees(9))
    ours = index.set_params(device="cuda").fit(X).kneighbors()[0]
    exact = gpuknn.NearestNeighbors(device="cpu").fit(X).kneighbors()[0]
    assert np.mean(ours <= exact[:, -1:] * 1.0001) >= 0.6


@pytest.mark.parametrize("algo", ["auto", "persistent"])
@pytest.mark.parametrize("dtype, metric", [("f4", "cosine"), ("f8", "euclidean")])
def test_replayed_graph_search(rng, algo, dtype, metric):
    X, Q = dataset(rng, 201, 21, 6, dtype=dtype)
    index = gpuknn.CAGRAIndex(itopk_size=20, search_algo=algo, metric=metric, **degrees(9))
    check_replays(index.fit(X, ids=np.arange(201) * 3), np.split(Q, 3))


def test_replayed_scan_by_tiles(rng):
    X, Q = dataset(rng, 300, 16, 2)
    with planning.override(lists="tiles"):
        check_replays(gpuknn.IVFFlatIndex(n_lists=2, n_probes=2).fit(X), np.split(Q, 2))


def test_filtered_traversal(rng):
    X, Q = dataset(rng, 300, 21, 3)
    backend, allowed = select_backend("cuda"), np.arange(len(X)) % 2 > 0
    index = gpuknn.CAGRAIndex(itopk_size=60, device="cuda", **degrees(9)).fit(X)
    exact = gpuknn.NearestNeighbors(device="cpu").fit(X).kneighbors(Q, filter=allowed)[1]
    _, graph = index._fitted.placed(None)
    for minimum in 5, 60:
        beam, queries = Beam(60, 20, min_allowed=minimum), backend.asarray(Q, Q.dtype)
        found = graph.search(queries, 5, beam, allowed=make_subset(backend, allowed))[1]
        assert_array_equal(found.get(), exact)


@pytest.mark.parametrize("weights", ["distance", lambda distances: distances + 1])
def test_predictions(rng, weights):
    cupy = pytest.importorskip("cupy")
    X, Q = dataset(rng, 200, 5, 9)
    y = rng.integers(0, 6, (len(X), 2))

    def predictions():
        classifier = gpuknn.KNeighborsClassifier(40, weights=weights).fit(X, cupy.asarray(y))
        regressor = gpuknn.KNeighborsRegressor(40, weights=weights).fit(X, y)
        return classifier.predict(Q), *classifier.predict_proba(Q), regressor.predict(Q)

    for ours, theirs in zip(*on_both(predictions), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
def test_outliers_and_votes_within_a_radius(rng):
    X, Q, y = rng.normal(size=(200, 5)), 2 * rng.normal(size=(9, 5)), rng.integers(0, 6, 200)

    def predictions():
        detector = gpuknn.LocalOutlierFactor(novelty=True).fit(X)
        voter = gpuknn.RadiusNeighborsClassifier(2.0, weights="distance", outlier_label=1).fit(X, y)
        means = gpuknn.RadiusNeighborsRegressor(2.0).fit(X, y).predict(Q)
        scores = detector.negative_outlier_factor_, detector.score_samples(Q)
        return *scores, voter.predict(Q), voter.predict_proba(Q), means

    for ours, theirs in zip(*on_both(predictions), strict=True):
        assert_allclose(ours, theirs)


def test_streamed_rows(rng):
    X, Q = dataset(rng, 3000, 30, 5)
    with gpuknn.config_context(memory_limit=1 << 20):
        check_neighbors(X, Q, 5)
        ours, theirs = on_both(lambda: gpuknn.KMeans(3, max_iter=2, random_state=0).fit(X))
    assert_allclose(ours.inertia_, theirs.inertia_, rtol=1e-4)


@pytest.mark.parametrize("dtype, metric", [("f4", "euclidean"), ("f8", "cosine")])
def test_ids_labels_and_exclusions(tensor_cores, rng, dtype, metric):
    """Of the labels, two are screened, one is measured whole, and one has too few rows."""
    X, Q = (rows.astype(dtype) for rows in dataset(rng, 1300, 20, 140))
    ids, labels = rng.permutation(1300) * 3, np.repeat(range(4), [1000, 200, 98, 2])

    def answers():
        model = gpuknn.NearestNeighbors(metric=metric).fit(X, ids=ids, labels=labels)
        model.add(Q[:9], ids=ids[:9], labels=labels[:9])
        wanted = {"labels": np.arange(140) % 5, "exclude": model.kneighbors(Q, 40)[1]}
        return model.kneighbors(Q, include=ids[5:], **wanted)

    for ours, theirs in zip(*on_both(answers), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)
