"""The rows that an exact estimator has fitted, on a device and in a pickle."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends.protocol import Backend, ExactIndex, Metric
from .._interchange import HOST, Origin

_FORMAT = 1


class FittedRows:
    """Rows with their metric, and the index that a backend has made of them.

    A pickle holds the rows alone, so it opens on any machine and touches no GPU. The first query
    after that prepares them again.
    """

    def __init__(self, backend: Backend, index: ExactIndex, origin: Origin) -> None:
        self.metric = index.metric
        self.origin = origin
        self.rows = index.rows
        self._placed: tuple[Backend, ExactIndex] | None = backend, index
        self._lock = threading.Lock()

    def placed(self, choose_backend: Callable[[], Backend]) -> tuple[Backend, ExactIndex]:
        """Return the backend and its index, making them first if they were lost in a pickle."""
        if self._placed is None:
            with self._lock:
                if self._placed is None:
                    backend = choose_backend()
                    with backend.scope(None):
                        rows = backend.asarray(self.rows, self.rows.dtype)
                        self._placed = backend, backend.prepare(rows, self.metric)
                    self.rows = rows
        return self._placed

    def to_numpy(self) -> np.ndarray:
        """Return the rows on the host."""
        rows = self.rows
        if self._placed is None or isinstance(rows, np.ndarray):
            return np.asarray(rows)
        backend = self._placed[0]
        with backend.scope(None):
            return backend.to_numpy(rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "rows": self.to_numpy(), "metric": tuple(self.metric)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"This model was pickled in format {state['format']} by a newer gpuknn; this "
                f"version reads formats up to {_FORMAT}. Upgrade gpuknn to open it."
            )
        self.metric = Metric(*state["metric"])
        self.origin = HOST
        self.rows = state["rows"]
        self._placed = None
        self._lock = threading.Lock()
