"""`Graph` on the GPU."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._core.base.types import Array, Found, Metric
from ...._core.device.card import Overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_numbers
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import (
    COPY_CODES,
    Answers,
    CodesView,
    CopyView,
    Dropped,
    EdgesView,
    Matrix,
    QuantiserView,
)
from ...codes.gpu import GpuCoder, place_quantiser, place_space, project, view_codes
from ...exact.gpu import Leftovers, find_among
from ...index import Attempt, Margin
from ...index.gpu import NO_MARGIN, Notes
from .. import ops
from ..ops import Beam, Compression
from ..plan import BeamPlan, BeamSearch, GraphShape, plan_beam_search
from .edges import view_edges

_MAX_ROWS = 2**30  # a walk's list keeps a flag beside each row number
_NO_CODES = CodesView(0, 0, 0, 0)


class Compressed(NamedTuple):
    """What graphs that differ only in their entries share."""

    metric: Metric
    vectors: Matrix
    edges: EdgesView
    copy: CopyView
    row_bytes: int
    nbytes: int
    held: tuple[Array, ...]
    """The memory behind the addresses above."""


def compress(call: Call, vectors: Array, edges: Array, compression: Compression) -> Compressed:
    """Queue the making of the copy that searches walk."""
    (kind, space, gain, quantiser), count = compression, len(vectors)
    if count >= _MAX_ROWS:
        raise ValueError(f"A graph on the GPU has fewer than {_MAX_ROWS:,} rows; got {count:,}.")
    rows = call.view(vectors, space.metric)
    if quantiser is None:
        placed = QuantiserView(place_space(call, space), 0, 0, gain, 1, space.part_width, 0, 0)
    else:
        placed = place_quantiser(call, quantiser)
    copy, row_bytes = CopyView(COPY_CODES[kind], placed, 0), vectors[:1].nbytes
    if kind is not None:
        row_bytes = call.native.copy_row_bytes(copy)
        copy = copy._replace(data=call.allocate(count * row_bytes))
        coder = None if quantiser is None else GpuCoder(call.runtime, quantiser)
        size = max(1, call.budget // (8 * space.columns))
        for first in range(0, count, size):
            part = rows.part(first, size)
            if coder is None:
                points = project(call, placed.space, part)
                source = call.runtime.pointer(points), _NO_CODES
            else:
                codes = coder.encode(vectors[first : first + size])
                source = 0, view_codes(call.runtime, codes)
            call.native.write_copy(copy, part, *source, call.stream)
    nbytes, held = sum(array.nbytes for array in call.held), (*call.held, vectors, edges)
    return Compressed(space.metric, rows, view_edges(call, edges), copy, row_bytes, nbytes, held)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, search: BeamSearch, overrides: Overrides, budget: int
) -> tuple[tuple[BeamPlan, Any] | None, int]:
    """The plan, also as the extension takes it, and the bytes of its workspace."""
    if (plan := plan_beam_search(search, runtime.card, overrides, budget)) is None:
        return None, 0
    shape, compiled = search.graph, runtime.native.CompiledBeamPlan(plan)
    space = 0, shape.width, shape.columns, 0, 1.0, 0, shape.rotated
    return (plan, compiled), compiled.workspace_bytes(space, shape.n_entries, plan.batch)


class GpuGraph:
    """See `Graph`."""

    def __init__(self, call: Call, shared: Compressed, entries: np.ndarray) -> None:
        check_numbers(entries, shared.vectors.size)
        runtime, space, count = call.runtime, shared.copy.quantiser.space, len(entries)
        numbers = call.upload(entries, np.int32)
        points = project(call, space, shared.vectors.subset(numbers, count))
        call.finish()  # any stream may use the graph from here on
        self._runtime, self._shared, self._held = runtime, shared, (call.held[-1], points)
        self.nbytes = shared.nbytes + sum(array.nbytes for array in self._held)
        starts = numbers, Matrix(runtime.pointer(points), space.columns, False, 0, count)
        self._searcher = call.native.GraphSearcher(
            shared.copy, shared.edges, *starts, shared.vectors
        )
        self._shape = GraphShape(
            degree=shared.edges.degree,
            n_entries=count,
            width=space.width,
            rotated=bool(space.rotation),
            columns=space.columns,
            row_bytes=shared.row_bytes,
            query_bytes=(0, 4, 1, 4)[shared.copy.kind] * space.columns,
        )

    def with_entries(self, entries: np.ndarray) -> GpuGraph:
        with Call(self._runtime) as call:
            return GpuGraph(call, self._shared, entries)

    def search(
        self, queries: Array, k: int, beam: Beam, hidden: Array | None = None, allowed: Any = None
    ) -> Found:
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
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
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            notes = Notes(call, margin, len(queries))
            self._answer(call, queries, answers, beam, hidden, allowed, margin, notes.view)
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
        notes: tuple[float, bool, int] = NO_MARGIN,
    ) -> None:
        left = matrix = call.view(queries, self._shared.metric)
        search = BeamSearch(self._shape, matrix.size, beam, queries.itemsize, margin)
        planned, workspace = call.workspace(_sized_plan, search)
        if planned is None:
            call.check_finite(matrix)
            call.finish()
        else:
            plan, compiled = planned
            if margin is not None:
                notes = margin.share * plan.margin_factor, *notes[1:]
            own = 0 if hidden is None else self._runtime.pointer(hidden)
            job = own, 0 if allowed is None else allowed.chosen, answers, notes, compiled
            for first in range(0, matrix.size, plan.batch):
                batch = matrix.part(first, plan.batch)
                self._searcher.search(batch, *job, workspace, call.status, call.stream)
            if not call.finish():
                return
            left = Leftovers(call, matrix, answers).queries
        if not beam.falls_back:
            raise RuntimeError(f"A walk of the graph cannot find {answers.k} rows for every query.")
        rows = self._shared.vectors if allowed is None else allowed.of(self._shared.vectors)
        self._search_exactly(call, rows, left, len(queries), answers, hidden)

    def _search_exactly(
        self,
        call: Call,
        rows: Matrix,
        queries: Matrix,
        n_lines: int,
        answers: Answers,
        hidden: Array | None,
    ) -> None:
        metric = self._shared.metric
        if hidden is None or rows.size == answers.k:  # Then no hidden row is among them.
            find_among(call, rows, metric, queries, n_lines, answers)
        else:
            dtype = np.float64 if queries.is_double else np.float32
            *arrays, longer = call.new_answers(n_lines, answers.k + 1, dtype)
            call.held += arrays
            find_among(call, rows, metric, queries, n_lines, longer)
            call.native.drop_self(
                longer, answers, queries, Dropped(call.runtime.pointer(hidden)), call.stream
            )
        call.finish()


@ops.make_graph.on_gpu
def make_graph(
    backend: GpuBackend, vectors: Array, edges: Array, entries: np.ndarray, compression: Compression
) -> GpuGraph:
    with Call(backend.runtime) as call:
        return GpuGraph(call, compress(call, vectors, edges, compression), entries)
