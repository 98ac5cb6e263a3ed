"""The graph of a graph index, on a device and in a pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.device.backend import Backend
from .._core.rows.interchange import Origin
from .._engines.codes import Quantiser, Space
from .._engines.graph import Compression, Graph, GraphParts, make_graph
from ._fitted import Fitted, fields_after_first


class FittedGraph(Fitted[Graph]):
    """The rows, their edges and entries, and how to compress them. A pickle holds no codes."""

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
        lines = np.full((self.changes.n_numbers, edges.shape[1]), -1, np.int64)
        lines[numbers] = numbers[edges]
        return lines

    def _structure_bytes(self, structure: Graph) -> int:
        return structure.nbytes + int(self.edges.nbytes)

    def _place(self, backend: Backend) -> Graph:
        vectors = backend.asarray(self.vectors, self.vectors.dtype)
        if self.edges.size:
            edges = backend.asarray(self.edges, np.int32)
        else:
            edges = backend.empty(self.edges.shape, np.int32)
        graph = make_graph(backend, vectors, edges, self.entries, self.compression)
        self.vectors, self.edges = vectors, edges
        return graph

    def _state(self) -> dict[str, Any]:
        kind, space, gain, quantiser = self.compression
        return {
            "vectors": self._on_host(self.vectors),
            "edges": self._on_host(self.edges),
            "entries": self.entries,
            "compression": {"kind": kind, "gain": gain},
            "space": fields_after_first(space),
            "quantiser": None if quantiser is None else fields_after_first(quantiser),
            "dtype": self.dtype.name,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.vectors, self.edges, self.entries = state["vectors"], state["edges"], state["entries"]
        space = Space(self.metric, **state["space"])
        quantiser = state["quantiser"] and Quantiser(space, **state["quantiser"])
        self.compression = Compression(space=space, quantiser=quantiser, **state["compression"])
        self.n_slots, self.dtype = len(self.vectors), np.dtype(state["dtype"])
