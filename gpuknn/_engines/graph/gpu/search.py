"""`Graph` on the GPU."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...._core.base.elements import REAL_OF_SIZE
from ...._core.base.types import Array, Found, Metric
from ...._core.device.card import Overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_numbers
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of, real_of, subset_of
from ...codes.gpu import GpuCoder, blank_space, place_quantiser, place_space, project, view_codes
from ...exact.gpu import Leftovers, find_among
from ...index import Attempt, Margin
from ...index.gpu import Notes, coarse_plan
from .. import ops
from ..ops import Beam, Compression
from ..plan import BeamPlan, BeamSearch, GraphShape, plan_beam_search
from .edges import view_edges

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Answers, CompressedRows, Edges, Matrix

_MAX_ROWS = 2**30  # a beam keeps a flag beside each row number
_QUERY_ITEMSIZE = {"rows": 0, "bytes": 2, "bits": 1, "fp16": 4, "int8": 1, "pq": 4}
"""In shared memory."""


class Compressed(NamedTuple):
    """What graphs that differ only in their entries share."""

    metric: Metric
    vectors: Matrix
    edges: Edges
    copy: CompressedRows
    row_bytes: int
    nbytes: int
    held: tuple[Array, ...]
    """The memory behind the addresses above."""


def compress(call: Call, vectors: Array, edges: Array, compression: Compression) -> Compressed:
    """Queue the making of the copy that searches traverse."""
    (kind, space, gain, quantiser), count = compression, len(vectors)
    if count >= _MAX_ROWS:
        raise ValueError(f"A graph on the GPU has fewer than {_MAX_ROWS:,} rows; got {count:,}.")
    rows = call.view(vectors, space.metric)
    if quantiser is None:
        placed = call.native.Quantiser._zeros(
            space=place_space(call, space), gain=gain, parts=1, part_width=space.part_width
        )
    else:
        placed = place_quantiser(call, quantiser)
    copy = call.native.CompressedRows(kind=kind or "rows", quantiser=placed, data=rows.data)
    row_bytes = vectors[:1].nbytes
    if vectors.itemsize == 1 and kind in (None, "int8"):
        assert rows.data % 4 == 0
        copy = copy._replace(kind="bits" if space.metric.takes_bits else "bytes")
    elif kind is not None:
        row_bytes = call.native.compressed_row_bytes(copy)
        copy = copy._replace(data=call.allocate(count * row_bytes))
        coder = None if quantiser is None else GpuCoder(call.runtime, quantiser)
        size = max(1, call.budget // (8 * space.columns))
        for first in range(0, count, size):
            part = part_of(rows, first, size)
            if coder is None:
                points = project(call, placed.space, part)
                address, coded = call.runtime.pointer(points), call.native.Codes._zeros()
            else:
                codes = coder.encode(vectors[first : first + size])
                address, coded = 0, view_codes(call.runtime, codes)
            call.native.compress_rows(copy, part, points=address, codes=coded, stream=call.stream)
    nbytes, held = sum(array.nbytes for array in call.held), (*call.held, vectors, edges)
    return Compressed(space.metric, rows, view_edges(call, edges), copy, row_bytes, nbytes, held)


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
        entry_points=matrix_at(runtime, 0, shape.n_entries, shape.columns),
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
            points = matrix_at(runtime, runtime.pointer(self._held[-1]), count, space.columns)
        call.finish()  # any stream may use the graph from here on
        self.nbytes = shared.nbytes + sum(array.nbytes for array in self._held)
        self._job = call.native.GraphSearch(  # the part that stays the same
            copy=shared.copy,
            edges=shared.edges,
            entries=numbers,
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
            query_bytes=_QUERY_ITEMSIZE[shared.copy.kind] * space.columns,
            has_bits=shared.metric.takes_bits,
        )

    def with_entries(self, entries: np.ndarray) -> GpuGraph:
        with Call(self._runtime) as call:
            return GpuGraph(call, self._shared, entries)

    def search(
        self, queries: Array, k: int, beam: Beam, hidden: Array | None = None, allowed: Any = None
    ) -> Found:
        dtype = self._shared.metric.distance_dtype(queries.dtype)
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, dtype)
            self._answer(call, queries, answers, beam, hidden, allowed)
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
            if allowed is not None:
                job = job._replace(allowed=allowed.chosen)
            for first in range(0, matrix.count, plan.batch):
                batch = job._replace(queries=part_of(matrix, first, plan.batch), answers=answers)
                call.native.search_graph(
                    batch, converted, workspace=workspace, status=call.status, stream=call.stream
                )
            if not call.finish():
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
