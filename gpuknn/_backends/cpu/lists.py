"""Searching the lists of an inverted-file index.

The queries of a block are grouped by list. A task decodes one list, a piece at a time, scores the
piece against the list's queries, and leaves each query's best rows in slots of their own. A score
and its row make one integer key, so a plain selection among keys is by (estimate, row).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..protocol import Backend, Codes, Metric, Quantiser, Subset
from .answers import as_subset
from .codewords import Codewords
from .distances import paired_distances
from .estimates import Estimates, GapEstimates, ProductEstimates, directions
from .parallel import Workers, balanced_slices, pair_work, pass_work, slices
from .points import project, residuals

# A block of queries decodes each list that it probes, so it is as large as this many keys allow.
_BLOCK_KEYS = 2**23

# A piece of a list, and a tile of its scores, stay in the cache.
_PIECE_VALUES = 2**17
_TILE_SCORES = 2**17

_RANKED_AT_ONCE = 2**12

_NO_KEY = np.iinfo(np.int64).max


class _Members(NamedTuple):
    """The rows of the probed lists that a search may return."""

    sizes: np.ndarray
    starts: np.ndarray
    positions: np.ndarray | None = None
    """Where those rows are stored, list after list. None stands for every position."""

    def piece(self, label: int, part: slice) -> slice | np.ndarray:
        """Return the positions of a range of one list's members."""
        piece = slice(self.starts[label] + part.start, self.starts[label] + part.stop)
        return piece if self.positions is None else self.positions[piece]


class CpuLists:
    """See `Lists`. Each list's rows are in ascending order."""

    def __init__(
        self,
        backend: Backend,
        quantiser: Quantiser,
        codewords: Codewords | None,
        codes: Codes,
        vectors: np.ndarray | None,
        n_threads: int | None,
    ) -> None:
        self._backend, self._quantiser, self._n_threads = backend, quantiser, n_threads
        self._codewords, self._vectors, self._metric = codewords, vectors, quantiser.space.metric
        self.sizes = np.bincount(codes.labels, minlength=len(quantiser.centres))
        self._starts = np.cumsum(self.sizes) - self.sizes
        labels = codes.labels.astype(np.min_scalar_type(len(self.sizes)))  # sorts by radix
        self._rows = np.argsort(labels, kind="stable").astype(np.uint32)
        self._codes, self._norms = backend.take(codes.codes, self._rows), codes.norms[self._rows]

        self._by_product = self._metric.name == "inner_product"
        nearness = self._metric if self._by_product else Metric("sqeuclidean")
        self._centres = backend.prepare(quantiser.centres, nearness)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self._codes.nbytes + self._norms.nbytes

    def order(self) -> np.ndarray:
        return self._rows.astype(np.int64)

    def codes(self) -> Codes:
        return self.encoded()

    def encoded(self, rows: np.ndarray | None = None) -> Codes:
        positions = np.empty(len(self._rows), np.intp)
        positions[self._rows] = np.arange(len(positions))
        if rows is not None:
            positions = positions[rows]
        labels = np.arange(len(self.sizes), dtype=np.int32).repeat(self.sizes)
        return Codes(labels[positions], self._codes[positions], self._norms[positions])

    @np.errstate(all="ignore")
    def search(
        self,
        queries: np.ndarray,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        allowed: Subset | None = None,
        fewest_allowed: int = 0,
        spare_bytes: int = 0,
    ) -> tuple[np.ndarray, np.ndarray]:
        if k > (n_allowed := len(self._rows) if allowed is None else allowed.count):
            raise ValueError(f"Cannot find k={k} rows among {n_allowed}.")
        n_probes = min(n_probes, len(self.sizes))
        distances = np.empty((len(queries), k), queries.dtype)
        indices = np.empty((len(queries), k), np.int64)
        most_keys = np.sort(np.minimum(self.sizes, n_candidates or k))[-n_probes:].sum()
        # A query's point and its probes take memory too.
        per_query = int(most_keys) + self._quantiser.space.columns + 4 * n_probes
        for block in balanced_slices(len(queries), max(1, _BLOCK_KEYS // per_query)):
            ids = np.arange(block.start, block.stop)
            points, probes = self._probe(queries[block], n_probes)
            members = self._members(probes, allowed)
            # With every allowed row in hand, more probes would change nothing.
            full = members.sizes[probes].sum(axis=1) >= max(k, min(fewest_allowed, n_allowed))
            if (served := ids[full]).size:
                distances[served], indices[served] = self._search_probed(
                    queries[served], points[full], probes[full], members, k, n_candidates
                )
            if (short := ids[~full]).size:
                distances[short], indices[short] = self.search(
                    queries[short], k, 2 * n_probes, n_candidates, allowed, fewest_allowed
                )
        return distances, indices

    def _probe(self, queries: np.ndarray, n_probes: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries as points, and each one's lists, nearest first."""
        points = self._backend.project(self._quantiser.space, queries)  # This checks the values.
        if self._by_product:
            points = directions(self._quantiser, queries)
        return points, self._backend.knn(self._centres, points, n_probes, "exact")[1]

    def _members(self, probes: np.ndarray, allowed: Subset | None) -> _Members:
        """Look up the rows of the probed lists only, so that one query stays quick."""
        if allowed is None:
            return _Members(self.sizes, self._starts)
        mask, sizes, positions = as_subset(allowed).mask, np.zeros_like(self.sizes), []
        for label in np.unique(probes):
            start = self._starts[label]
            places = np.flatnonzero(mask.take(self._rows[start : start + self.sizes[label]]))
            sizes[label] = len(places)
            positions.append(start + places)
        return _Members(sizes, np.cumsum(sizes) - sizes, np.concatenate(positions))

    def _search_probed(
        self,
        queries: np.ndarray,
        points: np.ndarray,
        probes: np.ndarray,
        members: _Members,
        k: int,
        n_candidates: int | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        estimates: Estimates
        if self._by_product:
            estimates = ProductEstimates(self._quantiser, queries, points)
        else:
            estimates = GapEstimates(self._quantiser, queries, points, probes[:, 0])
        workers = Workers(self._n_threads)
        keys = self._scan(estimates, probes, members, n_candidates or k, workers)
        scores, rows = _split_keys(keys)
        if n_candidates is None:
            distances = estimates.distances(scores).astype(queries.dtype)
        else:
            distances = self._measure(queries, rows, keys != _NO_KEY, workers)
        order = np.lexsort((rows, distances))[:, :k]
        return np.take_along_axis(distances, order, axis=1), np.take_along_axis(rows, order, axis=1)

    def _scan(
        self,
        estimates: Estimates,
        probes: np.ndarray,
        members: _Members,
        n_kept: int,
        workers: Workers,
    ) -> np.ndarray:
        """Return each query's ``n_kept`` smallest keys, with `_NO_KEY` for any that it lacks."""
        sizes = members.sizes[probes]
        counts = np.minimum(sizes, n_kept)
        ends = np.cumsum(counts, axis=1)
        keys = np.full((len(probes), ends[:, -1].max()), _NO_KEY)
        slots = ends - counts + keys.shape[1] * np.arange(len(keys))[:, None]

        def scan_list(pairs: np.ndarray) -> None:
            best = self._scan_list(
                estimates, pairs // probes.shape[1], probes.take(pairs[0]), members, n_kept
            )
            keys.put(slots.take(pairs)[:, None] + np.arange(best.shape[1]), best)

        pairs = np.argsort(probes, axis=None)
        labels, firsts = np.unique(probes.take(pairs), return_index=True)
        columns = self._quantiser.space.columns
        work = pass_work(int(members.sizes[labels].sum()), columns)
        work += 4 * int(sizes.sum()) * pair_work(columns, self._metric)
        workers.map(scan_list, np.split(pairs, firsts[1:]), work, uses_blas=True)
        return _smallest(keys, n_kept)

    def _scan_list(
        self, estimates: Estimates, ids: np.ndarray, label: int, members: _Members, n_kept: int
    ) -> np.ndarray:
        """Return the ``n_kept`` smallest keys in one list, or all, for each of these queries."""
        best = np.empty((len(ids), 0), np.int64)
        step = max(1, _PIECE_VALUES // self._quantiser.space.columns)
        for part in balanced_slices(members.sizes[label], step):
            piece = members.piece(label, part)
            decoded, rows, norms = self._decode(piece, label), self._rows[piece], self._norms[piece]
            merged = []
            for tile in slices(len(ids), max(1, _TILE_SCORES // len(rows))):
                scores = estimates.score(ids[tile], label, decoded, norms)
                merged.append(_smallest(np.hstack([best[tile], _join_keys(scores, rows)]), n_kept))
            best = np.vstack(merged)
        return best

    def _decode(self, piece: slice | np.ndarray, label: int) -> np.ndarray:
        """Return the float64 residuals of the rows at these positions."""
        if self._codewords is not None:
            return self._codewords.decode(self._codes[piece])
        assert self._vectors is not None
        points = project(self._quantiser.space, self._vectors.take(self._rows[piece], axis=0))
        return residuals(self._quantiser, points, label).astype(np.float64)

    def _measure(
        self, queries: np.ndarray, rows: np.ndarray, found: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return the true distances to the ``rows`` that were ``found``, and infinity elsewhere."""
        vectors, distances = self._vectors, np.full(rows.shape, np.inf, queries.dtype)
        assert vectors is not None

        def measure(tile: slice) -> None:
            pairs = found[tile].nonzero()
            distances[tile][pairs] = paired_distances(
                queries[tile], vectors, pairs[0], rows[tile][pairs], self._metric
            )

        tiles = slices(len(rows), max(1, _RANKED_AT_ONCE // rows.shape[1]))
        workers.map(measure, tiles, 2 * pass_work(rows.size, queries.shape[1]))
        return distances


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """Return the ``count`` smallest keys of each line, in no order. This shuffles ``keys``."""
    if count >= keys.shape[1]:
        return keys
    keys.partition(count - 1, axis=1)
    return keys[:, :count].copy()


def _join_keys(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort as (score, row) does."""
    keys = _flip_negatives((scores + 0).view(np.int32)).astype(np.int64)  # -0 + 0 is 0.
    keys <<= 32
    keys |= rows.astype(np.int64)
    return keys


def _split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _flip_negatives((keys >> 32).astype(np.int32)).view(np.float32), keys & 0xFFFFFFFF


def _flip_negatives(bits: np.ndarray) -> np.ndarray:
    """Turn the bits of float32 values into integers in the same order, or back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
