"""A plain reference for the search of a graph within a margin."""

import numpy as np

from gpuknn._engines.filters.ops import make_subset
from tests.helpers.graph_model import make_compression


def attempt(searcher, Q, k, beam, margin, hidden=None, mask=None):
    backend = searcher.backend
    allowed = None if mask is None else make_subset(backend, mask)
    if hidden is not None:
        hidden = backend.asarray(np.reshape(hidden, (-1, 1)), np.int32).reshape(-1)
    distances, indices, verdicts, efforts = searcher.graph.attempt(
        backend.asarray(Q, Q.dtype), k, beam, margin._replace(counts=True), hidden, allowed
    )
    return backend.to_numpy(distances), backend.to_numpy(indices), verdicts, efforts


def in_hand(scores, seen, k, minimum, share, allowed, unit=None):
    """The rows that `Graph.attempt` keeps of those that it has seen, best first."""
    seen = sorted(seen, key=lambda row: (scores[row], row))
    places = [place for place, row in enumerate(seen) if allowed[row]]
    if len(places) < k:
        return seen
    first, kth = scores[seen[places[min(max(k // 4, 2), k - 1)]]], scores[seen[places[k - 1]]]
    limit = (first + kth + share * (kth if unit is None else unit)) / 2
    return seen[: max(minimum, places[k - 1] + 1, (scores[seen] < limit).sum())]


def units_of(rng, X, Q, metric):
    """What each query's margin is a share of, under inner product."""
    space = make_compression(rng, X, None, metric).space
    units = np.linalg.norm(Q, axis=1) * space.steps(Q) / space.scale
    return units if metric == "inner_product" else [None] * len(Q)


def beam_search(scores, edges, entry, *rule):
    held, followed = [entry], set()
    while waiting := [row for row in held if row not in followed]:
        followed.add(waiting[0])
        held = in_hand(scores, {*held, *edges[waiting[0]].tolist()}, *rule)
    return held
