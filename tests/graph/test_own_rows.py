"""A graph's own rows as its queries: each search starts at its row, and follows few others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn._engines.graph import own_rows
from gpuknn.neighbors import _cagra, _index
from tests.helpers.graph_model import distance_table, make_rows, random_edges, strict_beam
from tests.helpers.ops import download, upload

pytestmark = pytest.mark.usefixtures("calibrates_briefly")


def plain_walk(scores, edges, start, size, n_followed):
    beam, followed = [start], set()
    while open_rows := [
        r for r in beam[: n_followed if len(beam) == size else size] if r not in followed
    ]:
        followed.add(open_rows[0])
        beam = sorted({*beam, *edges[open_rows[0]].tolist()}, key=scores.__getitem__)[:size]
    return beam


def walk(searcher, starts, k, size, n_followed):
    backend, beam = (
        searcher.backend,
        strict_beam(size, search_width=1)._replace(n_followed=n_followed),
    )
    queries, starts = upload(backend, searcher.X[starts]), upload(backend, starts.astype(np.int32))
    return download(backend, searcher.graph.search(queries, k, beam, starts=starts))[1]


@pytest.mark.small
@pytest.mark.parametrize(
    "degree, size, n_followed", [(3, 9, 2), (40, 12, 1), (8, 40, 5), (5, 6, 6)]
)
def test_a_walk_takes_the_plain_course(build, rng, degree, size, n_followed):
    X, edges, starts = make_rows(rng, 300, 9), random_edges(rng, 300, degree), np.arange(5, 300, 50)
    found = walk(build(X, edges=edges, entries=[7]), starts, size, size, n_followed)
    pairs = zip(distance_table(X[starts], X, "euclidean"), starts, strict=True)
    assert_array_equal(found, [plain_walk(s, edges, row, size, n_followed) for s, row in pairs])


@pytest.mark.small
@pytest.mark.parametrize("kind", ["fp16", "int8", "pq"])
def test_any_copy_is_walked(build, rng, kind):
    X, starts = make_rows(rng, 200, 8), np.arange(0, 200, 40)
    searcher = build(X, kind)
    assert_array_equal(walk(searcher, starts, 4, 30, 3), searcher.exact(X[starts])[1][:, :4])


@pytest.fixture
def walks(monkeypatch):
    """Whether each pass over the rows started at them. Passes take several batches."""
    monkeypatch.setattr(own_rows, "SAMPLE_SIZE", 250)
    monkeypatch.setattr(_index, "max_index_queries", lambda *_: 700)
    used = []

    def noted(*arguments):
        search = own_rows.own_rows_search(*arguments)
        used.append(search is not None)
        return search

    monkeypatch.setattr(_cagra, "own_rows_search", noted)
    return used


@pytest.mark.parametrize("metric, copies", [("euclidean", 1), ("cosine", 4), ("inner_product", 1)])
def test_the_target_is_met(device, rng, walks, metric, copies):
    X = rng.normal(size=(2000 // copies, 12)).astype(np.float32).repeat(copies, axis=0)
    degrees = {"graph_degree": 16, "intermediate_graph_degree": 32}
    index = gpuknn.CAGRAIndex(10, metric=metric, random_state=0, **degrees).fit(X)
    last = gpuknn.NearestNeighbors(10, metric=metric).fit(X).kneighbors()[0][:, -1:]
    for target in 0.8, 0.95, 0.999:
        distances, indices = index.kneighbors(target_recall=target)
        assert np.mean(distances <= last + 1e-6) >= min(target, 0.995)
        assert (indices != np.arange(len(X))[:, None]).all()
    assert walks[0] and not walks[2]  # No sample so small could vouch for the last.


def test_fit_transform_walks_too_unless_the_effort_is_given(device, rng, walks):
    X = rng.normal(size=(2000, 6)).astype(np.float32)
    index = gpuknn.CAGRAIndex(graph_degree=16, intermediate_graph_degree=32, random_state=0)
    graph = index.fit_transform(X)
    distances, indices = index.kneighbors()
    assert_array_equal(graph.indices.reshape(-1, 6), np.c_[np.arange(len(X)), indices])
    assert_array_equal(graph.data.reshape(-1, 6), np.c_[np.zeros(len(X)), distances])
    assert_allclose(distances, np.linalg.norm(X[indices] - X[:, None], axis=2), rtol=1e-5)
    index.set_params(itopk_size=20).kneighbors()
    assert walks == [True, True]
