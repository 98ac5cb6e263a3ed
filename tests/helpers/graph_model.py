"""Hand-made graphs, and plain references for what a backend must do with them."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csgraph, csr_matrix
from scipy.spatial.distance import cdist

from gpuknn._core.base.types import Metric
from gpuknn._engines.codes import ProductCodec
from gpuknn._engines.codes.types import Quantiser, Space
from gpuknn._engines.exact.ops import knn, prepare_index
from gpuknn._engines.graph.ops import (
    CODED_LENGTH,
    Beam,
    Compression,
    add_reverse_edges,
    direct_edges,
    make_graph,
)
from tests.helpers.list_model import features, points, power_of_two
from tests.helpers.oracle import METRICS, assert_same_bits, distance_dtype

KINDS = [None, "fp16", "int8", "pq"]
ALGOS = ["single_cta", "multi_cta"]

every_kind = pytest.mark.parametrize("kind", KINDS)
every_algo = pytest.mark.parametrize("algo", ALGOS)
every_metric = pytest.mark.parametrize("metric", METRICS)


def each_with_each_kind(values):
    """Every value with every kind. One kind in turn is cheap enough to mark as small."""
    return [
        pytest.param(value, kind, marks=[pytest.mark.small] if (i - j) % len(KINDS) == 0 else [])
        for (i, value), (j, kind) in itertools.product(enumerate(values), enumerate(KINDS))
    ]


def reverse_edges(adjacency):
    """Every row's reverse edges, in the order of `add_reverse_edges`."""
    arrivals = [[] for _ in adjacency]
    for a, targets in enumerate(adjacency):
        for place, b in enumerate(targets):
            arrivals[b].append((place, (0x9E3779B1 * a + 0x85EBCA77 * b) % 2**32 >> 22, a))
    return [[a for *_, a in sorted(edges)] for edges in arrivals]


def kept_edges(adjacency, degree, first=0):
    """Every row's edges with the fewest detours. The rows before ``first`` keep none."""
    lists, kept = np.zeros((len(adjacency), len(adjacency)), bool), [[] for _ in range(first)]
    for row, targets in enumerate(adjacency):
        lists[row, targets] = True
    for targets in adjacency[first:]:
        detours = np.triu(lists[np.ix_(targets, targets)], 1).sum(axis=0)
        kept.append(targets[np.argsort(detours, kind="stable")[:degree]].tolist())
    return kept


def with_reverse_edges(targets, reverse):
    degree, half = len(targets), -(-len(targets) // 2)
    return list(dict.fromkeys(targets[:half] + reverse[: degree // 2] + targets[half:]))[:degree]


def pruned(neighbors, degree):
    kept = kept_edges(neighbors, degree)
    return np.array(list(map(with_reverse_edges, kept, reverse_edges(kept))), np.int32)


def prune_graph(backend, neighbors, degree):
    """The backend's own `pruned`."""
    edges = direct_edges(backend, neighbors, degree)
    add_reverse_edges(backend, edges)
    return edges


def extended(table, edges, neighbors):
    """The result of `extend_graph`."""
    n_old, degree = edges.shape
    kept, half = kept_edges([*edges, *neighbors], degree, n_old), -(-degree // 2)
    reverse, adjacency = reverse_edges(kept), []
    heads = [targets[:half] for targets in edges.tolist() + kept[n_old:]]
    for row, targets in enumerate(edges.tolist()):
        if reverse[row]:
            targets = sorted(targets + reverse[row][:degree], key=lambda a: (table[row, a], a))
            places = {a: heads[a].index(row) if row in heads[a] else half for a in targets}
            targets[half:] = sorted(targets[half:], key=places.get)
        adjacency.append(targets)
    adjacency += map(with_reverse_edges, kept[n_old:], reverse[n_old:])
    return np.array([targets[:degree] for targets in adjacency], np.int32)


def descent_candidates(neighbors):
    """The rows, ascending, that `descend` chooses each new list from."""
    adjacency = neighbors.tolist()
    for row, reverse in enumerate(reverse_edges([targets[:16] for targets in adjacency])):
        onward = [b for a in adjacency[row][:8] + reverse[:8] for b in adjacency[a][:16]]
        yield np.array(sorted({*adjacency[row], *reverse[:16], *onward} - {row}))


def beam_search(scores, edges, entry, itopk_size):
    """The rows in hand, best first, after a traversal that follows one row's edges at a time."""
    held, followed = [entry], set()
    while waiting := [row for row in held if row not in followed]:
        followed.add(waiting[0])
        seen = {*held, *edges[waiting[0]].tolist()}
        held = sorted(seen, key=lambda row: (scores[row], row))[:itopk_size]
    return held


def make_rows(rng, n, width, metric="euclidean", dtype="float32"):
    """Rows off the origin, near a space of few dimensions, in which a traversal finds its way."""
    X = rng.normal(size=(n, 5)) @ rng.normal(size=(5, width)) + rng.normal(size=width)
    X += 0.2 * rng.normal(size=X.shape)
    if metric in ("cosine", "inner_product"):
        X *= rng.uniform(0.5, 2, size=(n, 1))
    return X.astype(dtype)


def make_bits(rng, n, width):
    """Rows of so many bytes: the sides of some planes that such rows lie on."""
    X = make_rows(rng, n, 8 * width)
    return np.packbits(X - X.mean(axis=0) > 0, axis=1)


def rows_and_queries(rng, n=400, width=20, metric="euclidean", dtype="float32", n_queries=12):
    return np.split(make_rows(rng, n + n_queries, width, metric, dtype), [n])


def distance_table(Q, X, metric):
    """float64 values in the order of the distances. Under the euclidean metrics, squares."""
    if metric == "bitwise_hamming":
        Q, X = np.unpackbits(Q, axis=1), np.unpackbits(X, axis=1)
    Q, X = features(Q, metric), features(X, metric)
    if metric in ("cosine", "inner_product"):
        return (metric == "cosine") - Q @ X.T
    return cdist(Q, X, "sqeuclidean")


def nearest_edges(table, width):
    """The int32 k-NN graph of a square table."""
    table = np.where(np.eye(len(table), dtype=bool), np.inf, table)
    last = min(width, len(table) - 1)  # Sorting is far quicker with the others all alike.
    table[table > np.partition(table, last, axis=1)[:, last, None]] = np.inf
    return np.argsort(table, axis=1, kind="stable")[:, :width].astype(np.int32)


def random_edges(rng, n, width):
    return nearest_edges(rng.random((n, n)), width)


def ring(n, degree=1):
    """Edges to the next rows by number."""
    return ((np.arange(n)[:, None] + np.arange(1, degree + 1)) % n).astype(np.int32)


def connected_edges(X, degree, metric="euclidean"):
    """Edges to the next row by number, the previous, and then the nearest.

    From degree 2, every row can reach every other, even with one hidden. Edges by inner product
    would all lead to the few longest rows, so those by cosine stand in, if it tells rows apart.
    """
    metric = "cosine" if metric == "inner_product" and X.shape[1] > 1 else metric
    table, rows = distance_table(X, X, metric), np.arange(len(X))
    table[rows, rows - 1] = np.finfo(float).min
    table[rows - 1, rows] = -np.inf
    return nearest_edges(table, degree)


def make_compression(rng, X, kind, metric, rotate=False, parts=None):
    """Settings that suit the rows. Codewords are parts of the residuals themselves."""
    if metric == "cosine":  # Brings the squares into range.
        X = X.astype(np.float64)
        X = np.ldexp(X, -np.frexp(np.abs(X).max())[1])
    vectors, width = features(X, metric), X.shape[1]
    mean = (vectors / len(X)).sum(axis=0)
    scale = power_of_two(1 / (np.abs(vectors - mean).max() or 1))
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0].astype("f4") if rotate else None
    parts = (parts or -(-width // 2)) if kind == "pq" else 1
    space = Space(Metric(metric), mean, scale, rotation, parts)
    P = points(space, X)
    if kind is None:
        return Compression(None, space)
    if kind != "pq":
        return Compression(kind, space, 127 / (np.abs(P).max() or 1) if kind == "int8" else 64.0)

    centres = P[rng.permutation(len(X))[:7]].astype(np.float32)
    residuals = P - centres[cdist(P, centres).argmin(axis=1)]
    residuals *= CODED_LENGTH / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-30)
    words = rng.permutation(space.split(residuals).reshape(-1, space.part_width))
    codebook = np.resize(np.unique(words[:256], axis=0), (256, space.part_width))
    codec = ProductCodec(np.tile(codebook.astype(np.float16), (parts, 1, 1)))
    return Compression(kind, space, quantiser=Quantiser(space, centres, 1.0, codec))


def strict_beam(itopk_size, n_candidates=None, search_width=None, algo="single_cta"):
    """A traversal with no exact search to hide its faults."""
    return Beam(itopk_size, n_candidates or itopk_size, search_width, algo, falls_back=False)


class Searcher:
    """A hand-made graph in a backend, held to that backend's exact search."""

    def __init__(
        self,
        backend,
        rng,
        X,
        kind=None,
        metric="euclidean",
        degree=16,
        edges=None,
        entries=None,
        **coding,
    ):
        """By default, the graph is connected and has a few entries."""
        edges = connected_edges(X, degree, metric) if edges is None else edges
        entries = rng.permutation(len(X))[:9] if entries is None else entries
        compression = make_compression(rng, X, kind, metric, **coding)
        self.backend, self.X = backend, X
        vectors, self.edges = backend.asarray(X, X.dtype), backend.asarray(edges, np.int32)
        self.graph = make_graph(backend, vectors, self.edges, np.asarray(entries), compression)
        self._index = prepare_index(backend, vectors, compression.space.metric)

    def search(self, Q, k, beam, hidden=None):
        backend = self.backend
        if hidden is not None:
            hidden = backend.asarray(np.reshape(hidden, (-1, 1)), np.int32).reshape(-1)
        answer = self.graph.search(backend.asarray(Q, Q.dtype), k, beam, hidden)
        return tuple(map(backend.to_numpy, answer))

    def exact(self, Q, hidden=None):
        """Each query's answer with every row that is not hidden."""
        backend = self.backend
        answer = knn(backend, self._index, backend.asarray(Q, Q.dtype), len(self.X), "exact")
        distances, indices = map(backend.to_numpy, answer)
        keep = indices != np.reshape(-1 if hidden is None else hidden, (-1, 1))
        return distances[keep].reshape(len(Q), -1), indices[keep].reshape(len(Q), -1)

    def recall(self, Q, k, beam, hidden=None):
        """Search, assert that the answer is well formed, and return its recall. Ties count."""
        distances, indices = self.search(Q, k, beam, hidden)
        assert distances.shape == indices.shape == (len(Q), k)
        assert (distances.dtype, indices.dtype) == (distance_dtype(Q), np.int64)
        assert indices.min() >= 0 and indices.max() < len(self.X), "row number out of range"
        assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(), "row returned twice"
        assert (np.lexsort((indices, distances)) == np.arange(k)).all(), "not by (distance, row)"
        assert hidden is None or (hidden != indices.T).all(), "hidden row returned"

        ordered, rows = self.exact(Q, hidden)
        table = np.full((len(Q), len(self.X)), np.nan, ordered.dtype)
        np.put_along_axis(table, rows, ordered, axis=1)
        assert_array_equal(distances, np.take_along_axis(table, indices, axis=1))
        return np.mean(distances <= ordered[:, k - 1, None])

    def check_exact(self, Q, k, beam, hidden=None):
        distances, indices = self.exact(Q, hidden)
        assert_same_bits(self.search(Q, k, beam, hidden), (distances[:, :k], indices[:, :k]))


def check_edges(edges, entries):
    """Assert that each row has distinct other rows as its edges, and a path from an entry."""
    n, degree = edges.shape
    assert edges.min() >= 0 and edges.max() < n
    assert (edges != np.arange(n)[:, None]).all(), "edge to the row itself"
    assert (np.diff(np.sort(edges, axis=1), axis=1) > 0).all(), "repeated edge"
    assert (np.diff(entries) > 0).all(), "entries not distinct and ascending"
    matrix = csr_matrix((np.ones(edges.size), edges.ravel(), degree * np.arange(n + 1)), (n, n))
    assert np.isfinite(csgraph.dijkstra(matrix, indices=entries, min_only=True)).all(), "cut off"
