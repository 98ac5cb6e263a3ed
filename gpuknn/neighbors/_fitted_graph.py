"""The graph of a graph index, on a device and in a pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._algorithms.entries import GraphParts
from .._backends.protocol import Backend, Compression, Graph, Quantiser, Space
from .._interchange import Origin
from ._fitted import Fitted, fields_after_first


class FittedGraph(Fitted[Graph]):
    """The rows, their edges and entries, and how to compress them. A pickle holds no codes."""

    def __init__(
        self, backend: Backend, graph: Graph, parts: GraphParts, dtype: np.dtype, origin: Origin
    ) -> None:
        super().__init__(parts.compression.space.metric, origin, (backend, graph))
        self.vectors, self.edges, self.entries, self.compression = parts
        self.dtype = dtype

    def rows(self) -> Any:
        """Return the vectors."""
        return self.vectors

    def edges_on_host(self) -> np.ndarray:
        """Return the edges on the host."""
        with self._lock:
            return self._on_host(self.edges)

    def _place(self, backend: Backend) -> Graph:
        vectors = backend.asarray(self.vectors, self.vectors.dtype)
        if self.edges.size:
            edges = backend.asarray(self.edges, np.int32)
        else:
            edges = backend.empty(self.edges.shape, np.int32)
        graph = backend.graph(vectors, edges, self.entries, self.compression)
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
        self.dtype = np.dtype(state["dtype"])
