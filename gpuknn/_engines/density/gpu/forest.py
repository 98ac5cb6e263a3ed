"""Spanning forests by Boruvka's method: see cuda/density/forest.cu.

Distances are computed in float64, as scikit-learn's are, whatever the type of the rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core.base.elements import FLOAT64
from ...._core.base.progress import Stage
from ...._core.base.types import Array, Found, Metric
from ...._core.device.card import Overrides, current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of, subset_of
from ...._core.rows.pacing import paced
from ...exact import knn, max_knn_batch, max_queries_of, prepare_index
from ...exact.gpu import GpuIndex, choose_frame
from ..plan import (
    MAX_DEGREE,
    MIN_NEAREST,
    MORE_NEAREST,
    Pass,
    PassPlan,
    plan_outside,
    takes_products,
)
from .sums import matrix_batches

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Matrix, Neighbourhoods

_EDGE = np.dtype([("from", np.int32), ("to", np.int32), ("weight", np.float64)])


def spanning_tree(
    backend: Any, rows: Array, metric: Metric, min_samples: int, factor: float
) -> np.ndarray:
    """Return the edges ``from``, ``to`` and ``weight`` of a minimum spanning tree, in no order.

    A weight is the distance, or either row's core if that is more: ``factor`` times its distance to
    the last of its ``min_samples`` nearest rows, itself included. Raises as `prepare_index` does.
    """
    with Call(backend.runtime) as call:
        forest = Forest(backend, call, rows, metric, min_samples)
        for _ in forest.plant(min_samples - 1, factor):
            pass
        edges = backend.empty((len(rows) - 1, _EDGE.itemsize), np.uint8)
        if forest.grow(call.runtime.pointer(edges)) > 1:
            raise ValueError(f"Some {metric.name} distances between these rows are undefined.")
        return np.asarray(backend.to_numpy(edges)).view(_EDGE)[:, 0]


@functools.lru_cache(maxsize=64)
def _sized_plan(
    runtime: Runtime, shape: Pass, overrides: Overrides, budget: int
) -> tuple[PassPlan, int]:
    plan = plan_outside(shape, runtime.card, overrides, budget)
    batch = matrix_at(runtime, 0, plan.batch, shape.width)
    return plan, runtime.native.search_screen_outside_bytes(batch, plan.tiles)


class Forest:
    """Trees of the rows, which grow until no edge within the ``limit`` joins two.

    With a limit, they take any such edge. `plant` looks at ``k`` or more neighbours of each row.
    """

    def __init__(
        self,
        backend: Any,
        call: Call,
        rows: Array,
        metric: Metric,
        k: int,
        limit: float | None = None,
    ) -> None:
        index = prepare_index(backend, rows, metric)
        assert isinstance(index, GpuIndex)
        self.backend, self.call, self.index = backend, call, index
        count = len(rows)
        self._k = min(max(k, MIN_NEAREST), count)
        self.trees, self._listed = (backend.empty((count,), np.int32) for _ in range(2))
        view = call.native.Forest(
            count=count,
            degree=min(self._k, MAX_DEGREE),
            limit=math.inf if limit is None else limit,
            takes_any=limit is not None,
            memory=0,
            trees=call.runtime.pointer(self.trees),
        )
        self.view = view._replace(memory=call.allocate(call.native.forest_bytes(view)))

    def plant(self, rank: int, factor: float) -> Iterator[Neighbourhoods]:
        """Make each row a tree, as `plant_rows` does, and yield the batches of nearest rows."""
        backend, call, rows = self.backend, self.call, self.index.rows
        size = max_knn_batch(backend, self.index, rows.shape, FLOAT64, self._k)
        for batch in paced(backend, len(rows), size, "finding neighbours"):
            found = knn(
                backend, self.index, backend.asarray(rows[batch], FLOAT64), self._k, "exact"
            )
            nearest = self._described(found)._replace(first=batch.start)
            call.native.plant_rows(self.view, nearest, rank=rank, factor=factor, stream=call.stream)
            yield nearest

    def grow(self, edges: int = 0) -> int:
        """Join the trees, write the edges unless there is a limit, and return how many are left."""
        native, stream, view = self.call.native, self.call.stream, self.view
        n_trees = native.count_trees(view, stream=stream)
        if view.takes_any:
            native.join_trees(view, edges=0, stream=stream)
            n_trees = native.count_trees(view, stream=stream)
        with Stage("joining") as stage:
            while (before := n_trees) > 1:
                self._find_lightest_edges()
                native.join_trees(view, edges=edges, stream=stream)
                if (n_trees := native.count_trees(view, stream=stream)) == before:
                    break
                stage.advance()
        return n_trees

    def _find_lightest_edges(self) -> None:
        """Each search settles more rows than the one before, at a higher price for each."""
        call, matrix, metric = self.call, self.index.matrix, self.index.metric
        address = call.runtime.pointer(self._listed)

        def doubtful(is_first: bool = False) -> Matrix:
            count = call.native.list_doubtful(
                self.view, is_first=is_first, list=address, stream=call.stream
            )
            return subset_of(matrix, address, count)

        queries = doubtful(is_first=True)
        searches: list[Callable[[Matrix], None]] = [self._search_all]
        if self.index.tree is not None:
            searches = [self._search_tree]
        elif takes_products(queries.count * matrix.count, metric, current_overrides()):
            searches = [self._search_screen, self._search_nearest, self._search_all]
        for search in searches:
            if queries.count:
                with call.temporaries():
                    search(queries)
                call.drop_workspace()
                queries = doubtful()

    def _search_tree(self, queries: Matrix) -> None:
        assert self.index.tree is not None
        call, (rows, nodes) = self.call, self.index.tree
        tags = call.allocate(call.native.tree_tags_bytes(rows))
        call.native.tag_tree(self.view, rows, tree=nodes, tags=tags, stream=call.stream)
        for batch in self._batches(queries, max_queries_of(self.backend, self.index)):
            call.native.search_tree_outside(
                self.view,
                queries=batch,
                rows=rows,
                tree=nodes,
                tags=tags,
                metric=self.index.metric.name,
                stream=call.stream,
            )

    def _search_screen(self, queries: Matrix) -> None:
        call, native, matrix = self.call, self.call.native, self.index.matrix
        order = call.allocate(matrix.count, np.int32)
        rows = subset_of(
            matrix, order, native.order_by_tree(self.view, order=order, stream=call.stream)
        )
        screen = native.Screen(
            rows=rows, metric=self.index.metric.name, frame=choose_frame(call, matrix), packed=0
        )
        screen = screen._replace(packed=call.allocate(native.screen_bytes(screen)))
        native.pack_screen(screen, stream=call.stream)
        shape = Pass(
            queries.count, rows.count, rows.width, max_queries_of(self.backend, self.index)
        )
        plan, workspace = call.workspace(_sized_plan, shape)
        for batch in self._batches(queries, plan.batch):
            native.search_screen_outside(
                self.view, batch, screen, plan.tiles, workspace=workspace, stream=call.stream
            )

    def _search_nearest(self, queries: Matrix) -> None:
        backend, rows = self.backend, self.index.rows
        numbers, k = self._numbers_of(queries), min(MORE_NEAREST, len(rows))
        size = max_knn_batch(backend, self.index, (len(numbers), rows.shape[1]), FLOAT64, k)
        for batch in paced(backend, len(numbers), size, "searching"):
            found = knn(backend, self.index, self.widened(numbers[batch]), k, "exact")
            self._learn(self._described(found), batch.start)

    def _search_all(self, queries: Matrix) -> None:
        index, numbers = self.index, self._numbers_of(queries)
        job = self.backend, self.call, index.rows, numbers, index.matrix, index.metric, FLOAT64
        for first, matrix in matrix_batches(*job):
            found = self.call.native.Neighbourhoods(
                count=matrix.count, size=matrix.width, distances=matrix.data
            )
            self._learn(found, first)

    def _learn(self, found: Neighbourhoods, first: int) -> None:
        """Take note of what the listed rows from ``first`` on have found."""
        rows = self.call.runtime.pointer(self._listed) + 4 * first
        self.call.native.learn_edges(self.view, found._replace(rows=rows), stream=self.call.stream)

    def widened(self, numbers: np.ndarray) -> Array:
        """Return some of the rows, as queries."""
        return self.backend.asarray(self.backend.take(self.index.rows, numbers), FLOAT64)

    def _numbers_of(self, queries: Matrix) -> np.ndarray:
        return self.call.runtime.download(self._listed[: queries.count])

    def _batches(self, queries: Matrix, size: int) -> Iterator[Matrix]:
        for batch in paced(self.backend, queries.count, size, "searching"):
            yield part_of(queries, batch.start, size)
            self.call.finish()

    def _described(self, found: Found) -> Neighbourhoods:
        (count, k), pointer = found[0].shape, self.call.runtime.pointer
        return self.call.native.Neighbourhoods(
            count=count, size=k, distances=pointer(found[0]), indices=pointer(found[1])
        )
