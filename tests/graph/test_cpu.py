"""What is peculiar to the CPU's compiled graph loops: their guards, threads and range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.codes.types import Space
from gpuknn._engines.graph.ops import (
    Beam,
    Compression,
    descend,
    make_graph,
    unreachable,
)
from tests.helpers.graph_model import (
    Searcher,
    make_rows,
    prune_graph,
    ring,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.oracle import assert_same_bits, check_neighbors

backend = CpuBackend()


def plain_graph(X, edges, entries=(0,), metric="euclidean"):
    space = Space(Metric(metric), np.zeros(X.shape[1]), 1.0, None, 1)
    return make_graph(backend, X, edges, np.array(entries), Compression(None, space))


@pytest.mark.parametrize("bad", [-2, 30, 2**31 - 1, -(2**31)])
def test_row_out_of_range_is_refused(rng, bad):
    X, edges = make_rows(rng, 30, 4), ring(30, 3)
    with pytest.raises(IndexError):
        plain_graph(X, edges).search(X[:1], 1, strict_beam(5), np.array([bad], np.int32))
    edges[0, 1] = bad
    with pytest.raises(IndexError):
        plain_graph(X, edges).search(X[:1], 1, strict_beam(5))
    with pytest.raises(IndexError):
        prune_graph(backend, edges, 2)
    with pytest.raises((IndexError, ValueError)):  # NumPy is the first to meet it.
        descend(backend, X, Metric("euclidean"), edges)
    with pytest.raises(IndexError):
        unreachable(backend, edges, np.array([0]))


@pytest.mark.parametrize("bad", [-1, 30, 2**32 + 1])
def test_entry_out_of_range_is_refused(rng, bad):
    with pytest.raises(IndexError):
        plain_graph(make_rows(rng, 30, 4), ring(30), [bad])
    with pytest.raises(IndexError):
        unreachable(backend, ring(30), np.array([bad]))


def test_sizes_that_disagree_are_refused(rng):
    X, beam = make_rows(rng, 30, 4), strict_beam(30)
    graph = plain_graph(X, ring(30))
    with pytest.raises(ValueError, match="3 wide"):
        graph.search(X[:, 1:].copy(), 1, beam)
    with pytest.raises(ValueError, match="k=5"):
        graph.search(X, 5, Beam(9, 4))
    with pytest.raises(ValueError, match="k=30"):
        graph.search(X[:1], 30, beam, np.zeros(1, np.int32))
    with pytest.raises(IndexError):
        graph.search(X, 1, beam, np.zeros(29, np.int32))
    with pytest.raises(IndexError):
        plain_graph(X, ring(30)[:20]).search(X, 1, beam)
    with pytest.raises(ValueError, match="degree 3"):
        prune_graph(backend, ring(30, 2), 3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("dtype, power", [("f4", 100), ("f8", 900)])
def test_rows_of_wildly_different_sizes(rng, metric, dtype, power):
    """No one scale suits them all, and only the traversal's scores choose the candidates."""
    powers = np.resize([-power, 0, power], (159, 1))
    X, Q = np.split(np.ldexp(make_rows(rng, 159, 19, dtype=dtype), powers), [150])
    answer = plain_graph(X, ring(150), metric=metric).search(Q, 5, strict_beam(150, 5))
    check_neighbors(answer, Q, X, 5, metric)


def test_cosine_in_a_narrow_cone(rng):
    X, Q = (A + 1e7 for A in rows_and_queries(rng, 100))
    assert Searcher(backend, rng, X, None, "cosine").recall(Q, 5, strict_beam(100, 5)) == 1


def test_read_only_arrays(rng):
    X, edges = make_rows(rng, 30, 4, dtype="float64"), ring(30, 2)
    X.flags.writeable = edges.flags.writeable = False
    check_neighbors(plain_graph(X, edges).search(X, 3, strict_beam(30)), X, X, 3)


def test_threads_change_nothing(rng, monkeypatch):
    monkeypatch.setattr(parallel, "_WORK_TO_WAKE_A_THREAD", 1)
    X, Q = rows_and_queries(rng, 7000, n_queries=2000)
    results = []
    for threaded in CpuBackend(1), CpuBackend(3):
        neighbors = descend(threaded, X, Metric("euclidean"), ring(len(X), 12))
        edges = prune_graph(threaded, neighbors, 8)
        searcher = Searcher(threaded, rng, X, edges=edges, entries=[0])
        results.append((edges, searcher.search(Q, 5, strict_beam(40))))
    (edges, answer), (other_edges, other_answer) = results
    assert_array_equal(edges, other_edges)
    assert_same_bits(answer, other_answer)
