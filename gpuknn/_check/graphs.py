"""Graph indexes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.testing import assert_, assert_array_equal

from .._core.base.types import Metric
from .._core.device.select import select_backend
from .._engines.filters import make_subset
from .._engines.graph import Beam, descend
from .._engines.index import Margin
from ..neighbors import CAGRAIndex, NearestNeighbors
from .approximate import check_index, check_replays
from .common import Rng, cases, dataset, degrees, on_both, on_gpu


def _graph(degree: int = 9, **parameters: Any) -> Any:
    return CAGRAIndex(random_state=0, **degrees(degree), **parameters)


@cases(
    ("int8", "single_cta", "f4"),
    ("fp16", "multi_cta", "f4"),
    ("pq", "auto", "f4"),
    (None, "auto", "f4"),
    (None, "auto", "f8"),
)
def graph_search(rng: Rng, compression: str | None, algo: str, dtype: str) -> None:
    X, Q = dataset(rng, 201, 21, 3, dtype=dtype)
    index = _graph(itopk_size=60, compression=compression, search_algo=algo)
    check_index(index, X, Q, built_on="cpu" if compression == "pq" else "cuda")


@cases((128, "u1"), (21, "i1"), (40, "f2"))
def graph_of_narrow_rows(rng: Rng, width: int, dtype: str) -> None:
    rows = (rng.random((440, width)) * 127).astype(dtype)
    check_index(_graph(itopk_size=200), rows[:200], rows[300:303])


@cases()
def graph_of_bits(rng: Rng) -> None:
    rows = np.packbits(rng.random((203, 100)) < 0.5, axis=1)
    check_index(_graph(itopk_size=200), rows[:200], rows[200:], "bitwise_hamming")


@cases(("f4",), ("f8",))
def graph_descent_and_repair(rng: Rng, dtype: str) -> None:
    """Copies leave rows that no edge leads to."""
    X = np.repeat(dataset(rng, 40, 5, dtype=dtype)[0], [100] + [1] * 39, axis=0)
    index = _graph(3, itopk_size=len(X), search_algo="single_cta")
    check_index(index, X, X[-3:])

    def descended() -> np.ndarray:
        backend = select_backend("auto")
        rows, edges = backend.asarray(X, X.dtype), backend.asarray(index.graph_, np.int32)
        return backend.to_numpy(descend(backend, rows, Metric("euclidean"), edges))

    assert_array_equal(*on_both(descended))


@cases(("f4",), ("f8",))
def graph_insertion(rng: Rng, dtype: str) -> None:
    X, Q = dataset(rng, 700, 21, 3, dtype=dtype)
    index = _graph(itopk_size=100).fit(X[:550]).add(X[550:])
    assert_((index.graph_ >= 0).all(), "a row has no edges")
    exact = NearestNeighbors(device="cpu").fit(X)
    assert_array_equal(index.kneighbors(Q)[1], exact.kneighbors(Q)[1])


@cases(("single_cta",), ("multi_cta",))
def traversal_within_a_margin(rng: Rng, algo: Any) -> None:
    """The copies have the graph built in layers."""
    X, Q = dataset(rng, 100, 21, 3)
    backend, graph = _graph(itopk_size=9).fit(X.repeat(4, axis=0))._fitted.placed(None)
    allowed = np.arange(400) % 2 > 0
    for subset in None, make_subset(backend, allowed):
        beam, margin = Beam(5, 5, algo=algo), Margin(3.0, 120, 20, counts=True)
        found = graph.attempt(backend.asarray(Q, Q.dtype), 5, beam, margin, None, subset)
        assert_(found.efforts.min() > 5, "the margin did not widen a beam")
    assert_(allowed[backend.to_numpy(found.indices)].all(), "a row is not allowed")


@cases(("int8",), ("pq",))
def traversal_from_the_rows(rng: Rng, compression: str) -> None:
    X, rows = dataset(rng, 200, 21)[0], np.arange(9)
    backend, graph = _graph(itopk_size=9, compression=compression).fit(X)._fitted.placed(None)
    beam, starts = Beam(40, 40, falls_back=False, n_followed=9), on_gpu(rows[:, None].astype("i4"))
    found = graph.search(on_gpu(X[rows]), 2, beam, starts=starts.reshape(-1))[1]
    exact = NearestNeighbors(2, device="cpu").fit(X).kneighbors(X[rows])[1]
    assert_array_equal(backend.to_numpy(found), exact)


@cases()
def filtered_traversal(rng: Rng) -> None:
    X, Q = dataset(rng, 300, 21, 3)
    backend, graph = _graph(itopk_size=60).fit(X)._fitted.placed(None)
    allowed = np.arange(len(X)) % 2 > 0
    exact = NearestNeighbors(device="cpu").fit(X).kneighbors(Q, filter=allowed)[1]
    for minimum in 5, 60:
        beam, queries = Beam(60, 20, min_allowed=minimum), backend.asarray(Q, Q.dtype)
        found = graph.search(queries, 5, beam, allowed=make_subset(backend, allowed))[1]
        assert_array_equal(backend.to_numpy(found), exact)


@cases(
    ("auto", "f4", "cosine"),
    ("auto", "f8", "euclidean"),
    ("persistent", "f4", "cosine"),
    ("persistent", "f8", "euclidean"),
)
def replayed_graph_search(rng: Rng, algo: str, dtype: str, metric: str) -> None:
    X, Q = dataset(rng, 201, 21, 6, dtype=dtype)
    index = _graph(itopk_size=20, search_algo=algo, metric=metric)
    check_replays(index.fit(X, ids=np.arange(201) * 3), np.split(Q, 3))
