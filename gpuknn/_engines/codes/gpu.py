"""`Coder` on the GPU: projects rows, finds their lists, and codes their residuals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..._core.base.types import Array, Metric
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import matrix_at, part_of
from ..._core.tile import ceil_div
from ..kmeans.gpu import find_nearest, find_nearest_in_groups
from . import ops
from .scalar import ScalarCodec
from .types import Codes, Quantiser, Space

if TYPE_CHECKING:
    from ..._core.device.gpu import _native
    from ..._core.device.gpu._native import Matrix

_EUCLIDEAN = Metric("euclidean")


def place_space(call: Call, space: Space) -> _native.Space:
    """Bring a space into memory that ``call`` holds."""
    width, places = len(space.mean), space.places()
    features = rotation = 0
    if space.rotation is not None:
        negated = np.zeros((space.columns, width), np.float32)
        negated[places] = -space.rotation
        rotation = call.upload(negated, np.float32)
    elif places[-1] != width - 1:
        of_column = np.full(space.columns, -1)
        of_column[places] = np.arange(width)
        features = call.upload(of_column, np.int32)
    return call.native.Space(
        metric=space.metric.name,
        width=width,
        columns=space.columns,
        mean=call.upload(space.mean, np.float64),
        scale=space.scale,
        features=features,
        rotation=rotation,
        signs=0 if space.signs is None else call.upload(space.signs, np.float32),
    )


def place_quantiser(call: Call, quantiser: Quantiser) -> _native.Quantiser:
    """The same for a quantiser."""
    space, centres, gain, codec = quantiser
    tables = None if codec is None else codec.kernel_tables(space)
    return call.native.Quantiser(
        space=place_space(call, space),
        centres=call.upload(centres, np.float32),
        n_lists=len(centres),
        gain=gain,
        parts=space.parts,
        part_width=space.part_width,
        bits=quantiser.bits,
        books=0 if tables is None else call.upload(tables, np.float16),
        scalar=isinstance(codec, ScalarCodec),
    )


@np.errstate(over="ignore")
def _origins(quantiser: Quantiser) -> np.ndarray:
    """Return what each list takes from its scaled rows: see cuda/codes/in_place.cuh."""
    space, centres, gain, _ = quantiser
    origins, largest = centres.astype(np.float64), np.finfo(np.float32).max
    origins[:, : len(space.mean)] += space.mean * space.scale
    return (gain * origins).clip(-largest, largest).astype(np.float32)


def blank_space(runtime: Runtime, width: int, columns: int, rotated: bool) -> _native.Space:
    """As much of a space as the size of a workspace depends on."""
    return runtime.native.Space._zeros(width=width, columns=columns, rotation=int(rotated))


def project(call: Call, space: _native.Space, rows: Matrix) -> Array:
    """Queue the rows' points. `Call.finish` raises if the rows are not finite."""
    points = call.runtime.empty((rows.count, space.columns), np.float32)
    with call.temporaries():
        scratch = call.allocate(rows.count * rows.width, np.float32) if space.rotation else 0
        call.native.project(
            space,
            rows,
            points=call.runtime.pointer(points),
            scratch=scratch,
            scales=0,
            status=call.status,
            stream=call.stream,
        )
    return points


def residual_parts(call: Call, quantiser: _native.Quantiser, points: Array, labels: int) -> Array:
    pointer, count = call.runtime.pointer, len(points)
    parts = call.runtime.empty((quantiser.parts * count, quantiser.part_width), np.float32)
    call.native.residual_parts(
        quantiser,
        points=pointer(points),
        labels=labels,
        count=count,
        parts=pointer(parts),
        stream=call.stream,
    )
    return parts


class GpuCoder:
    """See `Coder`."""

    def __init__(self, runtime: Runtime, quantiser: Quantiser) -> None:
        self._runtime, self.quantiser, self.metric = runtime, quantiser, quantiser.space.metric
        with Call(runtime) as call:
            self.view, self.held = place_quantiser(call, quantiser), call.held
        self._codewords = None
        if (codebooks := quantiser.codebooks) is not None:
            self._codewords = runtime.upload(codebooks.reshape(-1, codebooks.shape[2]), np.float32)

    def view_for_lists(self, call: Call, vectors: Array | None) -> _native.Quantiser:
        """Return the quantiser as lists over these rows search with it, held by ``call``."""
        call.held += self.held
        if vectors is None or not self.quantiser.reads_in_place(vectors.dtype):
            return self.view
        origins = call.upload(_origins(self.quantiser), np.float32)
        return self.view._replace(in_place=True, books=origins)

    def label(self, rows: Array) -> Array:
        labels = self._runtime.empty(len(rows), np.int32)
        with Call(self._runtime) as call:
            for first, part in self._parts(call, rows):
                place = self._runtime.pointer(labels) + 4 * first
                self._label(call, project(call, self.view.space, part), place)
        return labels

    def encode(self, rows: Array, labels: np.ndarray | None = None) -> Codes:
        runtime, count = self._runtime, len(rows)
        view = self.view._replace(in_place=self.quantiser.reads_in_place(rows.dtype))
        code_bytes = runtime.native.code_bytes(view)
        codes = empty_codes(runtime, count, code_bytes)
        if labels is not None:
            codes = codes._replace(labels=runtime.upload(labels[:, None], np.int32).reshape(-1))
        out = view_codes(runtime, codes)
        with Call(runtime) as call:
            for first, part in self._parts(call, rows):
                place = call.native.Codes(
                    labels=out.labels + 4 * first,
                    codes=out.codes + code_bytes * first,
                    norms=out.norms + 4 * first,
                    count=part.count,
                )
                self._encode(call, view, part, place, labels is not None)
        return codes

    def _parts(self, call: Call, rows: Array) -> Iterator[tuple[int, Matrix]]:
        """Yield as many rows at a time as there is room to encode, and then finish the call."""
        matrix, count = call.view(rows, self.metric), len(rows)
        # A row's point, its residual parts and their codewords' numbers.
        maximum = max(256, call.budget // (8 * self.view.space.columns + 8 * self.view.parts))
        size = ceil_div(count, ceil_div(count, maximum))
        for first in range(0, count, size):
            with call.temporaries():
                yield first, part_of(matrix, first, size)
        call.finish()

    def _label(self, call: Call, points: Array, labels: int) -> None:
        view, count = self.view, len(points)
        centres = matrix_at(call.runtime, view.centres, view.n_lists, view.space.columns)
        with call.temporaries():
            nearest = call.allocate(count, np.int64)
            # The distances are of no use, and the labels take their place.
            answers = call.native.Answers(distances=labels, indices=nearest, k=1)
            matrix = call.view(points, _EUCLIDEAN)
            find_nearest(call, matrix, centres, _EUCLIDEAN, "exact", answers, measures=False)
            call.native.narrow(from_=nearest, to=labels, count=count, stream=call.stream)
        call.drop_workspace()

    def _encode(
        self, call: Call, view: _native.Quantiser, rows: Matrix, out: _native.Codes, labelled: bool
    ) -> None:
        points, nearest = project(call, view.space, rows), 0
        if not labelled:
            self._label(call, points, out.labels)
        if self._codewords is not None:
            nearest = call.allocate(rows.count * view.parts, np.int64)
            parts = residual_parts(call, view, points, out.labels)
            runs = call.view(parts, _EUCLIDEAN), call.view(self._codewords, _EUCLIDEAN)
            find_nearest_in_groups(call, *runs, view.parts, nearest)
        address = call.runtime.pointer(points)
        call.native.write_codes(
            view, rows, points=address, nearest=nearest, out=out, stream=call.stream
        )


def empty_codes(runtime: Runtime, count: int, code_bytes: int) -> Codes:
    codes = runtime.empty((count, code_bytes), np.uint8)
    return Codes(runtime.empty(count, np.int32), codes, runtime.empty(count, np.float32))


def view_codes(runtime: Runtime, codes: Codes) -> _native.Codes:
    labels, packed, norms = map(runtime.readable_pointer, codes)
    return runtime.native.Codes(labels=labels, codes=packed, norms=norms, count=len(codes.labels))


@ops.project_rows.on_gpu
def project_rows(backend: GpuBackend, space: Space, rows: Array) -> Array:
    with Call(backend.runtime) as call:
        points = project(call, place_space(call, space), call.view(rows, space.metric))
        call.finish()
    return points


@ops.split_residuals.on_gpu
def split_residuals(
    backend: GpuBackend, quantiser: Quantiser, points: Array, labels: Array
) -> Array:
    with Call(backend.runtime) as call:
        placed = place_quantiser(call, quantiser._replace(codec=None))
        return residual_parts(call, placed, points, backend.runtime.pointer(labels))


@ops.make_coder.on_gpu
def make_coder(backend: GpuBackend, quantiser: Quantiser) -> GpuCoder:
    return GpuCoder(backend.runtime, quantiser)
