"""Calls of the operations that plan their launches, on shapes that are drawn at random.

Each workload yields a description after every call. Sizes are as often at the ends of their range,
or next to a power of two, as anywhere else, since plans change there.
"""

import bisect
from unittest import mock

import numpy as np

from gpuknn._core.base.elements import KEPT
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import override
from gpuknn._engines import codes, distances, exact, graph, groups, ivf, kmeans
from gpuknn._engines.codes.types import Codes
from gpuknn._engines.exact.gpu import radius
from gpuknn._engines.graph.ops import MAX_DEGREE
from gpuknn._engines.index import Margin

_MAX_VALUES = 1 << 33
_MAX_QUERIES = 20_000
_PLAIN = Metric("euclidean")


def size(rng, low, high):
    """From ``low`` to ``high``."""
    value = low * (high / low) ** rng.random()
    edge = 2 ** round(np.log2(value)) + rng.choice([-1, 0, 1])
    return int(np.clip(rng.choice([low, high, edge, edge, value, value]), low, high))


def _matrices(backend, rng, metrics, max_rows=10**8):
    """Return rows, a maker of queries for them, and a metric."""
    metric = Metric(rng.choice(metrics))
    dtype = np.dtype(
        "u1" if metric.takes_bits else rng.choice(["f4", "f4", "f8", "f2", "u1", "i1"])
    )
    width = size(rng, 1, 8192)
    rows = backend.empty((size(rng, 2, min(max_rows, _MAX_VALUES // width)), width), dtype)
    kind = dtype if metric.takes_bits else KEPT[dtype].real
    return rows, lambda count: backend.empty((count, width), kind), metric


def _form(*arrays):
    return [(array.shape, array.dtype.name) for array in arrays]


def exact_search(backend, rng):
    metrics = ["euclidean", "euclidean", "cosine", "inner_product", "manhattan", "bitwise_hamming"]
    rows, new_queries, metric = _matrices(backend, rng, metrics)
    forced = {"operand": rng.choice([None, "int8", "float16"])}
    forced["search"] = rng.choice([None, None, "screen"])
    with override(**forced):
        index = exact.prepare_index(backend, rows, metric)
        for _ in range(4):
            # Many queries of many rows would only repeat one batch's launches.
            queries = new_queries(size(rng, 1, min(_MAX_QUERIES, 10**10 // len(rows))))
            k = size(rng, 1, min(len(rows), 50_000))
            exact.knn(backend, index, queries, k, "exact")
            exact.ops.rows_within(backend, index, queries, 1.0)
            yield _form(rows, queries), metric, k, forced


def sorted_runs(backend, rng):
    """What a radius search does with its counts, which a dry run leaves at zero."""
    call, real = radius.Call(backend.runtime), np.dtype(rng.choice(["f4", "f8"]))
    counts, native = np.array([1, size(rng, 1, 10**6)]), call.native
    radius._sort(call, native.Runs._zeros(count=2), counts, real, False, native.Answers._zeros())
    yield real, counts


def labelled_search(backend, rng):
    metrics = ["euclidean", "cosine", "manhattan", "bitwise_hamming"]
    rows, new_queries, metric = _matrices(backend, rng, metrics, max_rows=10**6)
    n_groups = size(rng, 1, min(len(rows), 10_000))
    starts = np.linspace(0, len(rows), n_groups + 1).astype(np.int64)
    members = groups.Members(np.zeros(len(rows), np.int32), starts)
    grouped = groups.ops.group_rows(backend, rows, metric, members)
    queries, k = new_queries(size(rng, 1, 5000)), size(rng, 1, min(len(rows), 20_000))
    groups.ops.knn_in_groups(backend, grouped, queries, np.zeros(len(queries), int), k, None)
    yield _form(rows, queries), metric, n_groups, k


def distance_matrix(backend, rng):
    metrics = ["euclidean", "cosine", "manhattan", "braycurtis", "bitwise_jaccard"]
    rows, new_queries, metric = _matrices(backend, rng, metrics, max_rows=10**6)
    queries = new_queries(size(rng, 1, min(_MAX_QUERIES, 10**9 // len(rows))))
    rows = rows if rows.itemsize <= 2 else backend.empty(rows.shape, queries.dtype)
    precision = rng.choice(["exact", "3xtf32", "tf32"])
    distances.pairwise(backend, queries, rows, metric, precision)
    yield _form(rows, queries), metric, precision


def k_means(backend, rng):
    rows, new_centres, metric = _matrices(backend, rng, ["euclidean", "cosine"], max_rows=10**7)
    width, forced = rows.shape[1], {"nearest": rng.choice([None, None, "tensor", "direct"])}
    forced["prunes"] = rng.choice([None, True, "zones"])
    forced["operand"] = rng.choice([None, "int8"])
    count = size(rng, 1, min(len(rows), 10**5, 10**10 // len(rows), 10**6 // width))
    centres = new_centres(count)
    with override(**forced, seeding="rounds"):
        kmeans.nearest_centres(backend, rows, centres, metric, "exact")
        partition = kmeans.make_partition(backend, rows, None, metric, "exact")
        seeding = partition.seeding(0)
        seeding.choose_each(np.zeros((1, size(rng, 1, 100))))
        seeding.rounds(count).draw(np.zeros(size(rng, 2, 2000)), size(rng, 1, 20_000))
        # Drawing zones is slow work for the host, and any order launches the same kernels.
        with mock.patch.object(kmeans.gpu.zones, "zone_order", lambda *_: np.arange(count)):
            partition.place(np.zeros(centres.shape, centres.dtype))
            for _ in range(3):
                partition.step()
        partition.inertia()
        batch = rows[: size(rng, 1, 10_000)]
        means = backend.empty(centres.shape, np.float64)
        kmeans.ops.average_batches(backend, batch, len(batch), means, np.ones(count), metric)
    yield _form(rows, centres), metric, forced


def _space(width, parts=1, is_mixed=False):
    signs = np.ones((codes.ROUNDS, -(-width // codes.GROUP) * codes.GROUP), np.int8)
    return codes.Space(_PLAIN, np.zeros(width), 1.0, None, parts, signs if is_mixed else None)


def _quantiser(rng, kind, width, n_lists, parts, bits):
    space = _space(width, parts if kind == "product" else 1, is_mixed=kind == "scalar")
    codec = codes.ScalarCodec(size(rng, 1, 8)) if kind == "scalar" else None
    if kind == "product":
        codec = codes.ProductCodec(np.zeros((parts, 2**bits, space.part_width), np.float16))
    return codes.Quantiser(space, np.zeros((n_lists, space.columns), np.float32), 1.0, codec)


def inverted_file(backend, rng):
    rows, new_queries, _ = _matrices(backend, rng, ["euclidean"], max_rows=10**7)
    (n_rows, width), kind = rows.shape, rng.choice(["flat", "product", "product", "scalar"])
    n_lists, parts = size(rng, 1, min(n_rows, 20_000)), -(-width // size(rng, 1, 64))
    quantiser = _quantiser(rng, kind, width, n_lists, parts, bits=rng.randint(4, 8))
    coder = codes.make_coder(backend, quantiser)
    some = coder.encode(rows[:1000])
    encoded = Codes(*(backend.empty((n_rows, *part.shape[1:]), part.dtype) for part in some))
    sizes = np.full((1, n_lists), n_rows // n_lists)
    with mock.patch.object(backend.runtime, "download", return_value=sizes):
        lists = ivf.ops.arrange_lists(backend, coder, [encoded], rows)
    for _ in range(4):
        queries, n_probes = new_queries(size(rng, 1, _MAX_QUERIES)), size(rng, 1, n_lists)
        queries = queries[: max(1, 10**9 // (n_probes * (n_rows // n_lists + width)))]
        n_candidates = size(rng, 1, min(int(sizes.sum()), 20_000))
        k, forced = size(rng, 1, n_candidates), rng.choice([None, "tables", "tiles"])
        with override(lists=forced):
            lists.search(queries, k, n_probes, n_candidates)
            lists.attempt(queries, k, n_probes, n_candidates, Margin(0.1, n_lists, n_probes))
        shape = kind, parts, quantiser.bits, n_lists, n_probes, k, n_candidates, forced
        yield _form(rows, queries), shape


def graph_building(backend, rng):
    rows, _, metric = _matrices(backend, rng, ["euclidean"], max_rows=10**5)
    longer = size(rng, 1, MAX_DEGREE)
    neighbors, degree = backend.empty((len(rows), longer), np.int32), size(rng, 1, longer)
    graph.descend(backend, rows, metric, neighbors)
    edges = graph.ops.direct_edges(backend, neighbors, degree)
    graph.ops.add_reverse_edges(backend, edges)
    graph.ops.extend_graph(backend, rows, metric, edges[:-1], backend.empty((1, longer), np.int64))
    yield _form(rows, neighbors, edges)


def graph_search(backend, rng):
    """Beside the drawn beam, it takes the widest that the planner allows."""
    rows, new_queries, metric = _matrices(backend, rng, ["euclidean"] * 5 + ["bitwise_hamming"])
    rows, width = backend.empty((10**5, rows.shape[1]), rows.dtype), rows.shape[1]
    kind = None if metric.takes_bits else rng.choice([None, "int8", "fp16", "pq"])
    compression = graph.Compression(kind, _space(width)._replace(metric=metric))
    if kind == "pq":
        quantiser = _quantiser(rng, "product", width, 16, -(-width // size(rng, 1, 4)), bits=8)
        compression = graph.Compression(kind, quantiser.space, quantiser=quantiser)
    edges = backend.empty((len(rows), size(rng, 1, MAX_DEGREE)), np.int32)
    index = graph.make_graph(backend, rows, edges, np.arange(size(rng, 1, 4000)), compression)
    queries = new_queries(size(rng, 1, _MAX_QUERIES))
    algo, has_margin = rng.choice(["auto", "single_cta", "multi_cta"]), rng.random() < 0.5
    search_width = rng.choice([None, size(rng, 1, 64)])

    def is_refused(itopk_size):
        beam = graph.Beam(itopk_size, itopk_size, search_width, algo, falls_back=False)
        try:
            if has_margin:
                index.attempt(queries, 1, beam, Margin(0.1, 2 * itopk_size, itopk_size))
            else:
                index.search(queries, 1, beam)
        except RuntimeError as error:
            assert "cannot find" in str(error)
            return True
        return False

    is_refused(size(rng, 1, 1000))
    widest = bisect.bisect(range(1, 1 << 14), False, key=is_refused)
    yield _form(rows, queries, edges), metric, kind, algo, search_width, has_margin, widest


WORKLOADS = [
    exact_search,
    sorted_runs,
    labelled_search,
    distance_matrix,
    k_means,
    inverted_file,
    graph_building,
    graph_search,
]
