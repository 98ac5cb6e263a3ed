"""The graph of a graph index, on a device and in a pickle."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from .._core.device.backend import Backend
from .._core.files.schema import (
    ASCENDING,
    NOT_EMPTY,
    Array,
    Choice,
    Derived,
    DType,
    Real,
    Record,
    Schema,
)
from .._core.rows.interchange import Origin
from .._engines.graph import Compression, Graph, GraphParts, make_graph
from ._fitted import Fitted
from ._schemas import HISTORY, SPACE, build_quantiser, quantiser_schema

_COMPRESSION: Schema = {
    "kind": Choice(["fp16", "int8", "pq", None]),
    "has_codes": Derived(lambda s: s.kind == "pq"),
    "space": SPACE,
    "gain": Real(math.ulp(0)),
    "quantiser": Record(
        build_quantiser,
        {"space": Derived(lambda s: s.space, attribute="space")}
        | quantiser_schema(lambda _: None, bits=[8]),
        when=lambda s: s.has_codes,
    ),
}


class FittedGraph(Fitted[Graph]):
    """The rows, their edges and entries, and how to compress them. A pickle holds no codes."""

    schema: ClassVar[Schema] = Fitted.schema | {
        "history": HISTORY,
        "dtype": DType(["float32", "float64"]),
        "vectors": Array(lambda s: [np.float32, s.dtype], lambda s: (s.n_slots, s.n_features_in_)),
        "edges": Array(
            [np.int32],
            lambda s: (s.n_slots, s.graph_degree_),
            0,
            lambda s: s.n_slots - 1,
            must={
                "lead from each row to some others": lambda _, s: (
                    min(1, s.n_slots - 1) <= s.graph_degree_ < s.n_slots
                )
            },
        ),
        "entries": Array(
            [np.int64], (None,), 0, lambda s: s.n_slots - 1, must=NOT_EMPTY | ASCENDING
        ),
        "compression": Record(Compression, _COMPRESSION),
    }

    vectors: Any

    def __init__(
        self, backend: Backend, graph: Graph, parts: GraphParts, dtype: np.dtype, origin: Origin
    ) -> None:
        super().__init__(parts.compression.space.metric, origin, (backend, graph))
        self.vectors, self.edges, self.entries, self.compression = parts
        self.n_slots, self.dtype = len(self.vectors), dtype

    def parts(self) -> GraphParts:
        """Return what the graph is made from."""
        return GraphParts(self.vectors, self.edges, self.entries, self.compression)

    def edge_numbers(self) -> np.ndarray:
        """Return, on the host, the rows that each row number has an edge to, or -1 for none."""
        with self._lock:
            edges = self._on_host(self.edges).astype(np.int64)
        if self.changes is None:
            return edges
        numbers = self.changes.main.numbers_at()
        graph = np.full((self.changes.n_numbers, edges.shape[1]), -1, np.int64)
        graph[numbers] = numbers[edges]
        return graph

    def _place(self, backend: Backend) -> Graph:
        vectors = backend.asarray(self.vectors, self.vectors.dtype)
        if self.edges.size:
            edges = backend.asarray(self.edges, np.int32)
        else:
            edges = backend.empty(self.edges.shape, np.int32)
        graph = make_graph(backend, vectors, edges, self.entries, self.compression)
        self.vectors, self.edges = vectors, edges
        return graph
