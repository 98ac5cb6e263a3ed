"""`Graph` on the GPU."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...._core.base.elements import REAL_OF_SIZE
from ...._core.base.progress import track_rows
from ...._core.base.types import Array, Found, Metric
from ...._core.device.card import Overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_numbers, workspace_budget
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of, real_of, subset_of
from ...codes import Quantiser
from ...codes.gpu import blank_space, place_space, project
from ...exact.gpu import Leftovers, find_among
from ...index import Attempt, Margin
from ...index.gpu import Notes, coarse_plan
from ...kmeans.gpu import find_nearest
from .. import ops
from ..ops import MAX_ROWS, Beam, Compression
from ..plan import BeamPlan, BeamSearch, GraphShape, plan_beam_search
from .edges import view_edges
from .resident import offer_resident

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Answers, CompressedRows, Edges, Matrix

_EUCLIDEAN = Metric("euclidean")
_QUERY_ITEMSIZE = {"rows": 0, "bytes": 2, "bits": 1, "fp16": 4, "int8": 1}


class Compressed(NamedTuple):
    """What graphs that differ only in their entries share."""

    metric: Metric
    vectors: Matrix
    edges: Edges
    copy: CompressedRows
    centres: Array | None
    """Of product codes."""
    row_bytes: int
    nbytes: int
    held: tuple[Array, ...]
    """The memory behind the addresses above."""


def compress(call: Call, vectors: Array, edges: Array, compression: Compression) -> Compressed:
    """Queue the making of the copy that searches traverse."""
    (kind, space, gain, quantiser), count = compression, len(vectors)
    if count > MAX_ROWS:
        raise ValueError(f"A graph on the GPU has at most {MAX_ROWS:,} rows; got {count:,}.")
    rows = call.view(vectors, space.metric)
    placed = call.native.Quantiser._zeros(
        space=place_space(call, space), gain=gain, parts=space.parts, part_width=space.part_width
    )
    copy = call.native.CompressedRows(kind=kind or "rows", quantiser=placed, data=rows.data)
    row_bytes, centres = vectors[:1].nbytes, None
    if quantiser is not None:
        copy = _with_codebook(call, copy, quantiser)
        centres = call.held[-1]
    if vectors.itemsize == 1 and kind in (None, "int8"):
        assert rows.data % 4 == 0
        copy = copy._replace(kind="bits" if space.metric.takes_bits else "bytes")
    elif kind is not None:
        row_bytes = call.native.compressed_row_bytes(copy)
        copy = copy._replace(data=call.allocate(count * row_bytes))
        call.budget = workspace_budget()  # Many rows' normalisers would have used it up.
        size = max(1, call.budget // (8 * space.columns + 16))
        for batch in track_rows(count, size, "compressing"):
            with call.temporaries():
                _fill_copy(call, copy, part_of(rows, batch.start, size), centres)
            if size < count:
                call.finish()
    nbytes, held = sum(array.nbytes for array in call.held), (*call.held, vectors, edges)
    view = view_edges(call, edges)
    return Compressed(space.metric, rows, view, copy, centres, row_bytes, nbytes, held)


def _with_codebook(call: Call, copy: CompressedRows, quantiser: Quantiser) -> CompressedRows:
    """Round the codewords to int8. The centres are the last that ``call`` holds."""
    assert quantiser.codebooks is not None
    codebook = quantiser.codebooks[0].astype(np.float32)
    gain, words = 127 / max(float(np.abs(codebook).max()), 1), np.zeros((len(codebook), 4), np.int8)
    words[:, : codebook.shape[1]] = np.rint(gain * codebook)
    return copy._replace(
        codewords=call.upload(words, np.int8),
        coded_length=gain * ops.CODED_LENGTH,
        quantiser=copy.quantiser._replace(centres=call.upload(quantiser.centres, np.float32)),
    )


def _fill_copy(call: Call, copy: CompressedRows, rows: Matrix, centres: Array | None) -> None:
    points, labels = project(call, copy.quantiser.space, rows), 0
    if centres is not None:
        labels, gaps = call.allocate(rows.count, np.int64), call.allocate(rows.count, np.float32)
        nearest = call.native.Answers(distances=gaps, indices=labels, k=1)
        find_nearest(call, call.view(points), call.view(centres), _EUCLIDEAN, "exact", nearest)
        call.drop_workspace()
    address = call.runtime.pointer(points)
    call.native.compress_rows(copy, rows, points=address, labels=labels, stream=call.stream)


def _query_bytes(copy: CompressedRows) -> int:
    """In shared memory: see BeamLayout in cuda/graph/beam.cuh."""
    quantiser = copy.quantiser
    if copy.kind == "pq":  # in eights of parts, each of which takes the room of 2 or 4 columns
        return 16 * -(-quantiser.parts // 8) * max(quantiser.part_width, 2)
    return _QUERY_ITEMSIZE[copy.kind] * quantiser.space.columns


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, search: BeamSearch, overrides: Overrides, budget: int
) -> tuple[tuple[BeamPlan, _native.BeamPlan] | None, int]:
    """The plan, also as the extension takes it, and the bytes of its workspace."""
    if (plan := plan_beam_search(search, runtime.card, overrides, budget)) is None:
        return None, 0
    native, shape = runtime.native, search.graph
    fields: dict[str, Any] = plan._asdict() | {"coarse": coarse_plan(runtime, plan.coarse)}
    converted = native.BeamPlan(**fields)
    space = blank_space(runtime, shape.width, shape.columns, shape.rotated)
    job = native.GraphSearch._zeros(
        copy=native.CompressedRows._zeros(quantiser=native.Quantiser._zeros(space=space)),
        entry_points=matrix_at(runtime, 0, shape.n_entries + shape.n_centres, shape.columns),
        queries=matrix_at(runtime, 0, plan.batch, shape.width, REAL_OF_SIZE[search.itemsize]),
    )
    return (plan, converted), native.search_graph_bytes(job, converted)


class GpuGraph:
    """See `Graph`."""

    def __init__(self, call: Call, shared: Compressed, entries: np.ndarray) -> None:
        check_numbers(entries, shared.vectors.count)
        runtime, space, count = call.runtime, shared.copy.quantiser.space, len(entries)
        numbers = call.upload(entries, np.int32)
        self._runtime, self._shared, self._held = runtime, shared, [call.held[-1]]
        points = subset_of(shared.vectors, numbers, count)
        if not shared.metric.takes_bits:
            self._held.append(project(call, space, points))
            if shared.centres is not None:
                both = runtime.empty((count + len(shared.centres), space.columns), np.float32)
                both[:count], both[count:] = self._held[-1], shared.centres
                self._held[-1] = both
            points = call.view(self._held[-1])
        call.finish()  # any stream may use the graph from here on
        self.nbytes = shared.nbytes + sum(array.nbytes for array in self._held)
        self._job = call.native.GraphSearch(  # the part that stays the same
            copy=shared.copy,
            edges=shared.edges,
            entries=numbers,
            n_entries=count,
            entry_points=points,
            vectors=shared.vectors,
            min_contrast=ops.CONTRASTS[0],
            max_contrast=ops.CONTRASTS[1],
        )
        self._shape = GraphShape(
            degree=shared.edges.degree,
            n_entries=count,
            width=space.width,
            rotated=bool(space.rotation),
            columns=space.columns,
            row_bytes=shared.row_bytes,
            query_bytes=_query_bytes(shared.copy),
            has_bits=shared.metric.takes_bits,
            n_centres=points.count - count,
        )

    def with_entries(self, entries: np.ndarray) -> GpuGraph:
        with Call(self._runtime) as call:
            return GpuGraph(call, self._shared, entries)

    def search(
        self,
        queries: Array,
        k: int,
        beam: Beam,
        hidden: Array | None = None,
        allowed: Any = None,
        starts: Array | None = None,
    ) -> Found:
        dtype = self._shared.metric.distance_dtype(queries.dtype)
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, dtype)
            self._answer(call, queries, answers, beam, hidden, allowed, starts=starts)
        return distances, indices

    def attempt(
        self,
        queries: Array,
        k: int,
        beam: Beam,
        margin: Margin,
        hidden: Array | None = None,
        allowed: Any = None,
    ) -> Attempt:
        dtype = self._shared.metric.distance_dtype(queries.dtype)
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, dtype)
            notes = Notes(call, margin, len(queries))
            self._answer(call, queries, answers, beam, hidden, allowed, margin, notes)
        return notes.attempt(distances, indices)

    def _answer(
        self,
        call: Call,
        queries: Array,
        answers: Answers,
        beam: Beam,
        hidden: Array | None,
        allowed: Any,
        margin: Margin | None = None,
        notes: Notes | None = None,
        starts: Array | None = None,
    ) -> None:
        left = matrix = call.view(queries, self._shared.metric)
        search = BeamSearch(self._shape, matrix.count, beam, real_of(matrix).itemsize, margin)
        planned, workspace = call.workspace(_sized_plan, search)
        if planned is None:
            call.check_finite(matrix)
            call.finish()
        else:
            (plan, converted), job = planned, self._job
            if margin is not None and notes is not None:
                job = job._replace(margin=notes.view(call, margin.share * plan.margin_factor))
            if hidden is not None:
                job = job._replace(hidden=self._runtime.pointer(hidden))
            if starts is not None:
                job = job._replace(starts=self._runtime.pointer(starts))
            if allowed is not None:
                job = job._replace(allowed=allowed.chosen)
            for first in range(0, matrix.count, plan.batch):
                batch = job._replace(queries=part_of(matrix, first, plan.batch), answers=answers)
                call.native.search_graph(
                    batch, converted, workspace=workspace, status=call.status, stream=call.stream
                )
            if not call.finish():
                if beam.algo == "persistent" and hidden is starts is None:
                    offer_resident(self._runtime, batch, converted, queries, allowed)
                return
            left = Leftovers(call, matrix, answers).queries
        if not beam.falls_back:
            raise RuntimeError(
                f"A search of the graph cannot find {answers.k} rows for every query."
            )
        rows = self._shared.vectors if allowed is None else allowed.of(self._shared.vectors)
        self._search_exactly(call, rows, left, len(queries), answers, hidden)

    def _search_exactly(
        self,
        call: Call,
        rows: Matrix,
        queries: Matrix,
        n_answers: int,
        answers: Answers,
        hidden: Array | None,
    ) -> None:
        metric = self._shared.metric
        if hidden is None or rows.count == answers.k:  # Then no hidden row is among them.
            find_among(call, rows, metric, queries, n_answers, answers)
        else:
            dtype = real_of(queries)
            *arrays, longer = call.new_answers(n_answers, answers.k + 1, dtype)
            call.held += arrays
            find_among(call, rows, metric, queries, n_answers, longer)
            dropped = call.native.Dropped(hidden=call.runtime.pointer(hidden))
            call.native.drop_self(
                from_=longer, to=answers, queries=queries, dropped=dropped, stream=call.stream
            )
        call.finish()


@ops.make_graph.on_gpu
def make_graph(
    backend: GpuBackend, vectors: Array, edges: Array, entries: np.ndarray, compression: Compression
) -> GpuGraph:
    with Call(backend.runtime) as call:
        return GpuGraph(call, compress(call, vectors, edges, compression), entries)
