"""The graph of a graph index, on a device and in a pickle."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._core.device.backend import Backend
from .._core.files.schema import Array, Choice, Derived, Let, Real, Record, Schema
from .._core.rows.interchange import Origin
from .._core.rows.sampling import RowSampler
from .._engines.graph import (
    Compression,
    Graph,
    GraphParts,
    group_size,
    make_graph,
    with_one_codebook,
)
from .._engines.ivf import Store
from ._fitted import Fitted
from ._schemas import INDEX_STRUCTURE, SPACE, quantiser_field

_COMPRESSION: Schema = {
    "kind": Choice(lambda s: [None] if s.metric.takes_bits else ["fp16", "int8", "pq", None]),
    "has_codes": Let(lambda s: s.kind == "pq"),
    "space": SPACE,
    "gain": Real(math.ulp(0)),
    "quantiser": quantiser_field(Derived("space"), None, bits=[8], when="has_codes"),
}
_FITS_A_ROW = {
    "have at most 65,536 centres, and parts of at most 4 features": lambda compression, _: (
        compression.quantiser is None
        or (len(compression.quantiser.centres) <= 2**16 and compression.space.part_width <= 4)
    )
}
_HAS_DEGREE = {
    "lead to other rows": lambda _, s: min(1, s.n_slots - 1) <= s.graph_degree_ < s.n_slots
}


class FittedGraph(Fitted[Graph]):
    """The rows, their edges and entries, and how to compress them. A pickle holds no codes."""

    schema = INDEX_STRUCTURE | {
        "store": Choice(["device", "host"], optional=True),
        "vectors": Array("vector_dtypes", ("n_slots", "width")),
        "edges": Array([np.int32], ("n_slots", "graph_degree_"), below="n_slots", must=_HAS_DEGREE),
        "entries": Array([np.int64], (None,), below="n_slots", nonempty=True, ascending=True),
        "compression": Record(Compression, _COMPRESSION, must=_FITS_A_ROW),
    }

    vectors: Any

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        parts: GraphParts,
        store: Store,
        dtype: np.dtype,
        origin: Origin,
    ) -> None:
        super().__init__(parts.compression.space.metric, origin, (backend, graph))
        self.vectors, self.edges, self.entries, self.compression = parts
        self.n_slots, self.dtype = len(self.vectors), dtype
        self.store = store

    @classmethod
    def restored(cls, **attributes: Any) -> Self:
        return super().restored(**attributes | {"store": attributes["store"] or "device"})

    @cached_property
    def group_size(self) -> int:
        """How many copies or close relatives a usual row has, itself included, once placed."""
        assert self._placed is not None
        sampler = RowSampler(self.n_slots, np.random.RandomState(0))
        return group_size(self._placed[0], self.vectors, self.metric, sampler)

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
        if self.store == "device":
            vectors = backend.asarray(self.vectors, self.vectors.dtype)
        else:
            vectors = backend.host_empty(self.vectors.shape, self.vectors.dtype)
            vectors[...] = self.vectors
        if self.edges.size:
            edges = backend.asarray(self.edges, np.int32)
        else:
            edges = backend.empty(self.edges.shape, np.int32)
        compression = self.compression
        if compression.quantiser is not None:  # A file may have a codebook for each part.
            shared = with_one_codebook(backend, vectors, compression.quantiser)
            compression = compression._replace(quantiser=shared)
        graph = make_graph(backend, vectors, edges, self.entries, compression)
        self.vectors, self.edges, self.compression = vectors, edges, compression
        return graph
