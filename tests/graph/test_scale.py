"""Graphs too large to build at once, or whose vectors stay on the host."""

import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn import CAGRAIndex
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Card, Overrides
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.sampling import RowSampler
from gpuknn._engines.graph import build, max_beam_width, ops
from gpuknn._engines.graph.parts import overlapping_parts
from gpuknn._engines.graph.plan import BeamSearch, GraphShape, plan_beam_search
from gpuknn._engines.index import Margin
from tests.helpers.approximate import check_answer, dataset, degrees, make, recall
from tests.helpers.changing import Model, force_route
from tests.helpers.graph_model import (
    check_edges,
    make_bits,
    make_compression,
    pruned,
    ring,
    strict_beam,
)
from tests.helpers.memory import MIB, limited, peak_memory
from tests.helpers.oracle import assert_same_bits

small = pytest.mark.small
EUCLIDEAN = Metric("euclidean")


@pytest.fixture
def parts(monkeypatch):
    """The parts that builds have been cut into."""
    seen = []

    def recorded(*arguments):
        for part in overlapping_parts(*arguments):
            seen.append(part)
            yield part

    monkeypatch.setattr(build, "overlapping_parts", recorded)
    return seen


def thin(**params):
    """Its pruning takes far more memory than its edges do."""
    usual = {"graph_degree": 8, "intermediate_graph_degree": 64, "itopk_size": 24}
    return make("CAGRAIndex", **usual | params)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "bitwise_hamming"])
def test_a_build_in_parts_is_nearly_as_good(device, parts, rng, metric):
    X, Q = dataset(rng, 2800, 8, 200)
    if metric == "bitwise_hamming":
        X, Q = np.split(make_bits(rng, 3000, 16), [2800])
    whole = thin(metric=metric).fit(X)
    assert not parts
    with limited(), peak_or_nothing(device) as peak:
        index = thin(metric=metric).fit(X)
    assert len(parts) > 3 and peak[0] <= MIB
    check_edges(index.graph_, index.entry_points_)
    exact = gpuknn.NearestNeighbors(10, metric=metric).fit(X).kneighbors(Q)[0][:, -1:]
    ours, theirs = ((each.kneighbors(Q)[0] <= exact).mean() for each in (index, whole))
    assert ours >= max(theirs - 0.02, 0.75)


def peak_or_nothing(device):
    return nullcontext([0]) if device == "cpu" else peak_memory()


@pytest.mark.parametrize("rows", ["spread", "copies", "mostly copies", "outliers"])
def test_every_row_belongs_to_one_part_that_fits(device, rng, rows):
    X, _ = dataset(rng, 3000, 8)
    X[: {"copies": 3000, "mostly copies": 2500}.get(rows, 0)] = X[0]
    X[:3] *= np.float32(1e30 if rows == "outliers" else 1)
    backend, state = select_backend(device), np.random.RandomState(0)
    with backend.scope(None):
        arguments = EUCLIDEAN, 500, 40, RowSampler(len(X), state), state
        found = list(overlapping_parts(backend, backend.asarray(X, X.dtype), *arguments))
    for members, n_own in found:
        assert n_own > 0 and 40 <= len(np.unique(members)) == len(members) <= 500
    own = np.concatenate([members[:n_own] for members, n_own in found])
    assert_array_equal(np.sort(own), np.arange(len(X)))
    assert rows != "spread" or 1.7 < sum(len(part.members) for part in found) / len(X) < 2.1


def test_a_bad_value_stops_a_build_in_parts(device, rng):
    X, index = dataset(rng, 2800, 8)[0], thin()
    X[-1, -1] = np.nan
    with limited(), pytest.raises(ValueError, match="NaN"):
        index.fit(X)
    assert not hasattr(index, "n_samples_fit_")


@small
def test_rows_that_do_not_fit_on_the_gpu_stay_on_the_host(gpu_device, parts, rng):
    X, Q = dataset(rng, 1100, 128, 10, dtype="float64")
    with limited(), peak_memory() as peak:
        index = make("CAGRAIndex", itopk_size=64, **degrees(6)).fit(X)
        result = index.kneighbors(Q)
    assert index.store_vectors_ == "host" and parts and peak[0] <= MIB < X.nbytes
    check_answer(result, Q, X, 10)


@small
@pytest.mark.parametrize(
    "width, degree, remedy",
    [
        (8, 256, "graph_degree=32 and intermediate_graph_degree=64"),
        (512, 8, "compression='pq'"),
    ],
)
def test_a_graph_that_cannot_fit_says_what_would(gpu_device, rng, width, degree, remedy):
    X, index = rng.random((3000, width), np.float32), make("CAGRAIndex", **degrees(degree))
    needs = rf"CAGRAIndex needs .* At most [\d,]+ such rows would fit, or all with {remedy}\."
    with limited(), peak_memory() as peak, pytest.raises(MemoryError, match=needs):
        index.fit(X)
    assert peak[0] == 0 and not hasattr(index, "n_samples_fit_")


@pytest.mark.parametrize("compression, metric", [("int8", "cosine"), ("pq", "euclidean")])
@small
def test_vectors_on_the_host_give_the_same_answers(device, rng, tmp_path, compression, metric):
    X, Q = dataset(rng, 300, 12, 10)
    params = {"itopk_size": 24, "compression": compression, "metric": metric} | degrees(8)
    expected = make("CAGRAIndex", **params).fit(X).kneighbors(Q)
    index = make("CAGRAIndex", store_vectors="host", **params).fit(X)
    X[...] = 0
    index.save(tmp_path / "index")
    for twin in (index, gpuknn.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        assert_same_bits(twin.kneighbors(Q), expected)
        assert twin.store_vectors_ == "host" and type(twin._fitted.vectors) is np.ndarray


@small
def test_vectors_on_the_host_take_updates_and_filters(device, rng, monkeypatch):
    X, Q = dataset(rng, 400, 8, 10)
    model = Model(make("CAGRAIndex", store_vectors="host", itopk_size=32, **degrees(8)), X[:300])
    for change in (
        lambda: model.add(X[300:305]),  # to the tail
        lambda: model.add(X[305:]),  # into the graph
        lambda: model.remove(np.arange(0, 400, 2)),  # which builds it anew
    ):
        change().check(Q)
        assert model.index.store_vectors_ == "host"
        assert type(model.index._fitted.vectors) is np.ndarray
    for exact in (False, True):
        force_route(monkeypatch, exact=exact)
        model.check(Q, mask=np.arange(400) % 3 > 0)


@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_a_source_is_read_once_and_reaches_its_target(device, parts, rng):
    X, Q = dataset(rng, 2800, 8, 300)
    reads = []

    class Source:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, rows):
            reads.append(rows.stop - rows.start)
            return X[rows]

    with limited():
        index = thin(store_vectors="host", itopk_size="auto").fit(Source())
    assert parts and sum(reads) <= len(X) + 1
    assert recall(index.kneighbors(Q)[1], Q, X) >= 0.94


@pytest.mark.parametrize("name", ["format-1/cagra.pickle", "format-2/cagra-pq.pickle"])
def test_a_pickle_from_before_store_vectors_has_its_default(tmp_path, name):
    index = pickle.loads((Path(__file__).parents[1] / "fixtures" / name).read_bytes())
    index.save(tmp_path / "index")
    for twin in (index, gpuknn.load(tmp_path / "index")):
        assert twin.get_params()["store_vectors"] == twin.store_vectors_ == "device"


def test_the_host_needs_a_copy_to_traverse(device, rng):
    X = rng.integers(256, size=(50, 8), dtype=np.uint8)
    with pytest.raises(ValueError, match=r"store_vectors='host' .* compression=None"):
        CAGRAIndex(store_vectors="host", compression=None).fit(X)
    assert CAGRAIndex(store_vectors="host", itopk_size=8).fit(X).store_vectors_ == "device"


def test_calibration_of_any_graph_has_a_beam_that_fits_the_smallest_card():
    shape = GraphShape(32, 8192, 768, False, 768, 768, 768)
    margin = Margin(0.1, max_beam_width((10**9, 32), 10, 10), 40)
    search, card = (
        BeamSearch(shape, 2000, ops.Beam(10, 10), 4, margin),
        Card("", (7, 5), 40, 65536, False),
    )
    assert plan_beam_search(search, card, Overrides(), 400 << 20) is not None


@pytest.mark.gpu
def test_offsets_past_32_bits(rng, request):
    """The rows form separate rings of 128, so the last can be checked alone."""
    cupy = pytest.importorskip("cupy")
    backend, n, size, degree = select_backend("cuda"), 2**26 + 2**20, 128, 64
    first, last = n - size, rng.normal(size=(size, 128)).astype(np.float16)
    release = cupy.get_default_memory_pool().free_all_blocks  # Other processes share the card.
    request.addfinalizer(release)
    release()
    with backend.scope(None):
        if backend.free_bytes() < 60 << 30:
            pytest.skip("needs 60 GiB of GPU memory")
        starts = cupy.arange(0, n, size, dtype=np.int32)[:, None, None]
        neighbors = (starts + cupy.asarray(ring(size, degree), np.int32)).reshape(n, degree)
        edges = ops.direct_edges(backend, neighbors, degree)
        del neighbors
        release()
        ops.add_reverse_edges(backend, edges)
        expected = pruned(ring(size, degree), degree)
        assert_array_equal(edges[first:].get() - first, expected)
        assert_array_equal(ops.unreachable(backend, edges, np.array([first])), np.arange(first))

        vectors = cupy.zeros((n, 128), np.float16)
        vectors[first:] = cupy.asarray(last)
        edges = ops.descend(backend, vectors, EUCLIDEAN, edges)
        expected = ops.descend(select_backend("cpu"), last, EUCLIDEAN, expected)
        assert (edges[first:].get() - first == expected).mean() > 0.95  # Ties go by the numbers.

        members = np.arange(first, n)
        ops.splice(backend, edges, members, backend.asarray(ring(size, degree), np.int32), 0)
        assert_array_equal(backend.take(edges, members).get() - first, ring(size, degree))
        queries = backend.asarray(last, np.float32)
        for kind in (None, "int8", "pq"):
            compression = make_compression(rng, last.astype(np.float32), kind, "euclidean")
            graph = ops.make_graph(backend, vectors, edges, members[:1], compression)
            distances, indices = graph.search(queries, 1, strict_beam(size, 4))
            assert_array_equal(indices.get()[:, 0], members)
            assert not distances.any()
            del graph
