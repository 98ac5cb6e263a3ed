"""Searching the lists of an inverted-file index.

The queries of a block are grouped by list. A task decodes one list, a piece at a time, scores the
piece against the list's queries, and leaves each query's best rows in slots of their own. A score
and its row make one integer key, so a plain selection among keys is by (estimate, row).
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...._core.device.backend import Backend
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.parallel import Workers, balanced_slices, pair_work, pass_work, slices
from ...codes import Codes, Quantiser, ScalarCodec
from ...codes.cpu import CpuCoder, joined_codes, project, residuals
from ...distances.cpu import paired_distances
from ...filters import Subset
from ...filters.cpu import as_subset
from ...index import DECLINED, DOUBTFUL, SURE, Attempt, Margin
from .. import ops
from .estimates import Estimates, GapEstimates, ProductEstimates
from .probes import Prober, Probes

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

    _last_counted: tuple[weakref.ref[Subset], np.ndarray] | None = None
    """A subset, and its rows in each list. That of the live rows comes with every query."""

    def __init__(
        self,
        backend: Backend,
        quantiser: Quantiser,
        codes: Codes,
        vectors: np.ndarray | None,
        n_threads: int | None,
    ) -> None:
        self._backend, self._quantiser, self._n_threads = backend, quantiser, n_threads
        self._vectors, self._metric = vectors, quantiser.space.metric
        self.sizes = np.bincount(codes.labels, minlength=len(quantiser.centres))
        self._starts = np.cumsum(self.sizes) - self.sizes
        labels = codes.labels.astype(np.min_scalar_type(len(self.sizes)))  # sorts by radix
        self._rows = np.argsort(labels, kind="stable").astype(np.uint32)
        self._codes, self._norms = backend.take(codes.codes, self._rows), codes.norms[self._rows]
        codec = quantiser.codec
        self._factors = (
            codec.factors(codes.codes) if isinstance(codec, ScalarCodec) else np.empty(0)
        )

        lengths = np.bincount(codes.labels, np.sqrt(codes.norms), len(self.sizes))
        spreads = np.square(lengths / np.maximum(self.sizes, 1) / quantiser.gain)
        self._prober = Prober(backend, quantiser, self.sizes, spreads)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self._codes.nbytes + self._norms.nbytes + self._factors.nbytes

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
        min_allowed: int = 0,
        spare_bytes: int = 0,
    ) -> tuple[np.ndarray, np.ndarray]:
        n_allowed, n_probes = self._count_allowed(k, allowed), min(n_probes, len(self.sizes))
        distances = np.empty((len(queries), k), queries.dtype)
        indices = np.empty((len(queries), k), np.int64)
        for block in self._blocks(len(queries), n_probes, n_candidates or k):
            ids = np.arange(block.start, block.stop)
            probes = self._prober.nearest(queries[block], n_probes)
            members = self._members(probes.lists, allowed)
            # With every allowed row found, more probes would change nothing.
            full = probes.totals(members.sizes) >= max(k, min(min_allowed, n_allowed))
            if (served := ids[full]).size:
                distances[served], indices[served], _ = self._search_probed(
                    queries[served], probes.where(full), members, k, n_candidates
                )
            if (short := ids[~full]).size:
                distances[short], indices[short] = self.search(
                    queries[short], k, 2 * n_probes, n_candidates, allowed, min_allowed
                )
        return distances, indices

    @np.errstate(all="ignore")
    def attempt(
        self,
        queries: np.ndarray,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        margin: Margin,
        blur: float = 0.0,
        allowed: Subset | None = None,
        deviations: float = 0.0,
    ) -> Attempt:
        self._count_allowed(k, allowed)
        n_probes = min(n_probes, len(self.sizes))
        maximum, sizes = max(n_probes, margin.maximum), self._allowed_sizes(allowed)
        probes, efforts = self._prober.within(queries, n_probes, margin.share, sizes, maximum)
        distances = np.full((len(queries), k), np.inf, queries.dtype)
        indices = np.full((len(queries), k), -1, np.int64)
        verdicts, full = DECLINED * (efforts > maximum), probes.totals(sizes) >= k
        members = self._members(probes.lists, allowed)
        n_keys = probes.totals(np.minimum(sizes, n_candidates or k) + 4) * full
        blocks = np.where(full, (n_keys + probes.points.shape[1]).cumsum() // _BLOCK_KEYS, -1)
        for block in np.unique(blocks[full]):
            mine = blocks == block
            distances[mine], indices[mine], is_blurred = self._search_probed(
                queries[mine], probes.where(mine), members, k, n_candidates, blur, deviations
            )
            verdicts[mine] = DOUBTFUL * is_blurred
        if (short := ~full & (verdicts == SURE)).any():
            wider = self.attempt(
                queries[short], k, 2 * n_probes, n_candidates, margin, blur, allowed, deviations
            )
            for array, values in zip((distances, indices, verdicts, efforts), wider, strict=True):
                array[short] = values
        return Attempt(distances, indices, verdicts, efforts)

    @np.errstate(all="ignore")
    def reach(self, queries: np.ndarray, labels: np.ndarray, k: int, maximum: int) -> np.ndarray:
        """Return the least share at which `attempt` probes each of ``labels``, or declines."""
        return self._prober.reach(queries, labels, k, maximum)

    @np.errstate(all="ignore")
    def efforts(self, queries: np.ndarray, k: int, n_probes: int, margin: Margin) -> np.ndarray:
        """Return those of `attempt`, with no scan."""
        n_probes = min(n_probes, len(self.sizes))
        maximum = max(n_probes, margin.maximum)
        probes, efforts = self._prober.within(queries, n_probes, margin.share, self.sizes, maximum)
        is_short = (probes.totals(self.sizes) < min(k, len(self._rows))) & (efforts <= maximum)
        if is_short.any():
            efforts[is_short] = self.efforts(queries[is_short], k, 2 * n_probes, margin)
        return efforts

    def _count_allowed(self, k: int, allowed: Subset | None) -> int:
        if k > (n_allowed := len(self._rows) if allowed is None else allowed.count):
            raise ValueError(f"Cannot find k={k} rows among {n_allowed}.")
        return n_allowed

    def _blocks(self, n_queries: int, n_probes: int, n_kept: int) -> list[slice]:
        max_keys = np.sort(np.minimum(self.sizes, n_kept))[-n_probes:].sum()
        # A query's point and its probes take memory too.
        per_query = int(max_keys) + self._quantiser.space.columns + 4 * n_probes
        return list(balanced_slices(n_queries, max(1, _BLOCK_KEYS // per_query)))

    def _allowed_sizes(self, allowed: Subset | None) -> np.ndarray:
        if allowed is None:
            return self.sizes
        counted = self._last_counted
        if counted is None or counted[0]() is not allowed:
            positions = np.flatnonzero(as_subset(allowed).mask.take(self._rows))
            sizes = np.diff(positions.searchsorted(self._starts), append=len(positions))
            counted = self._last_counted = weakref.ref(allowed), sizes
        return counted[1]

    def _members(self, probed: np.ndarray, allowed: Subset | None) -> _Members:
        """Look up the rows of the probed lists only, so that one query stays quick."""
        if allowed is None:
            return _Members(self.sizes, self._starts)
        mask, sizes = as_subset(allowed).mask, np.zeros_like(self.sizes)
        positions = [np.empty(0, np.intp)]
        for label in np.unique(probed):
            start = self._starts[label]
            places = np.flatnonzero(mask.take(self._rows[start : start + self.sizes[label]]))
            sizes[label] = len(places)
            positions.append(start + places)
        return _Members(sizes, np.cumsum(sizes) - sizes, np.concatenate(positions))

    def _search_probed(
        self,
        queries: np.ndarray,
        probes: Probes,
        members: _Members,
        k: int,
        n_candidates: int | None,
        blur: float = 0.0,
        deviations: float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the answers, and which of them are doubtful."""
        estimates: Estimates
        if self._metric.name == "inner_product":
            estimates = ProductEstimates(self._quantiser, queries, probes.points)
        else:
            estimates = GapEstimates(self._quantiser, queries, probes.points, probes.nearest)
        workers, is_blurred = Workers(self._n_threads), np.zeros(len(queries), bool)
        keys = self._scan(estimates, probes, members, n_candidates or k, workers)
        scores, rows = _split_keys(keys)
        if n_candidates is None:
            distances = estimates.distances(scores).astype(queries.dtype)
        else:
            wanted, may_doubt = keys != _NO_KEY, blur > 0 and keys.shape[1] == n_candidates
            if deviations:
                gaps = self._gaps_to_kth(estimates, scores, rows * wanted, k, deviations)
                wanted &= scores <= np.where(gaps <= 1, scores, -np.inf).max(axis=1, keepdims=True)
                is_last = scores == scores.max(axis=1, keepdims=True)
                is_blurred = (is_last & (gaps < blur / deviations)).any(axis=1) & may_doubt
            distances = self._measure(queries, rows, wanted, workers)
            if may_doubt and not deviations:
                is_blurred = _are_blurred(estimates.distances(scores), distances, k, blur)
        first = np.arange(len(rows))[:, None], np.lexsort((rows, distances))[:, :k]
        return distances[first], rows[first], is_blurred

    def _gaps_to_kth(
        self, estimates: Estimates, scores: np.ndarray, rows: np.ndarray, k: int, deviations: float
    ) -> np.ndarray:
        """Return how far each is behind, in its error bounds. Missing candidates score NaN."""
        space, _, _, codec = self._quantiser
        assert isinstance(codec, ScalarCodec)
        kth = np.partition(scores, k - 1, axis=1)[:, k - 1 : k]
        errors = codec.error_bounds(
            space, self._factors[rows], estimates.reaches(scores), deviations
        )
        return np.where(scores <= kth, 0, (scores - kth) / (estimates.per_product * errors))

    def _scan(
        self,
        estimates: Estimates,
        probes: Probes,
        members: _Members,
        n_kept: int,
        workers: Workers,
    ) -> np.ndarray:
        """Return each query's ``n_kept`` smallest keys, with `_NO_KEY` for any that it lacks."""
        kept, owners = np.minimum(members.sizes, n_kept), probes.owners
        totals = probes.totals(kept)
        # Queries with about as many keys share a table, with a row each.
        grades, firsts, tables, size = np.frexp(totals)[1], np.empty_like(totals), [], 0
        for grade in np.unique(grades):
            ids = np.flatnonzero(grades == grade)
            width = int(totals[ids].max())
            firsts[ids] = size + width * np.arange(len(ids))
            tables.append((ids, slice(size, size := size + width * len(ids))))
        keys, counts = np.full(size, _NO_KEY), kept[probes.lists]
        slots = counts.cumsum() - counts + (firsts - totals.cumsum() + totals)[owners]

        def scan_list(pairs: np.ndarray) -> None:
            label = probes.lists[pairs[0]]
            best = self._scan_list(estimates, owners[pairs], label, members, n_kept)
            keys.put(slots[pairs][:, None] + np.arange(best.shape[1]), best)

        pairs = np.argsort(probes.lists)
        labels, starts = np.unique(probes.lists[pairs], return_index=True)
        columns = self._quantiser.space.columns
        work = pass_work(int(members.sizes[labels].sum()), columns)
        work += 4 * int(members.sizes[probes.lists].sum()) * pair_work(columns, self._metric)
        workers.map(scan_list, np.split(pairs, starts[1:]), work, uses_blas=True)
        smallest = np.full((len(totals), min(n_kept, totals.max())), _NO_KEY)
        for ids, table in tables:
            best = _smallest(keys[table].reshape(len(ids), -1), n_kept)
            smallest[ids, : best.shape[1]] = best
        return smallest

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
        space, _, _, codec = self._quantiser
        if codec is not None:
            return codec.decode(space, self._codes[piece])
        assert self._vectors is not None
        points = project(space, self._vectors.take(self._rows[piece], axis=0))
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


def _are_blurred(estimates: np.ndarray, distances: np.ndarray, k: int, blur: float) -> np.ndarray:
    """See `Lists.attempt`. A query that lacks candidates has NaN among its estimates."""
    count = estimates.shape[1]
    ranked = np.arange(len(estimates))[:, None], estimates.argsort(axis=1, kind="stable")
    unit = np.abs(estimates[ranked][:, -1:]).clip(min=np.finfo(distances.dtype).tiny)
    estimates, true = estimates[ranked] / unit, distances[ranked] / unit
    some = np.arange(min(count, 32)) * count // min(count, 32)
    noise, spread = ((each - each[:, :1])[:, some].std(axis=1) for each in (true - estimates, true))
    reach = np.select([2**0.5 * noise > spread, 2 * noise > spread], [blur, blur / 4])
    return estimates[:, -1] - estimates[:, k - 1] < reach * noise


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """Return the ``count`` smallest keys of each row, in no order. This shuffles ``keys``."""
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


@ops.arrange_lists.on_cpu
def arrange_lists(
    backend: CpuBackend,
    coder: CpuCoder,
    batches: Iterable[Codes],
    vectors: np.ndarray | None,
    labels: np.ndarray | None = None,
) -> CpuLists:
    codes = joined_codes(list(batches))
    return CpuLists(backend, coder.quantiser, codes, vectors, backend.n_threads)
