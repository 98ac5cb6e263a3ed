"""What an estimator has fitted, on a device and in a pickle."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from .._backends.protocol import Backend, ExactIndex, Metric, Quantiser, Space
from .._interchange import HOST, Origin

Structure = TypeVar("Structure")

_FORMAT = 1


def fields_after_first(record: Space | Quantiser) -> dict[str, Any]:
    """Return a space without its metric, or a quantiser without its space, for a pickle."""
    return dict(zip(record._fields[1:], record[1:], strict=True))


class Fitted(ABC, Generic[Structure]):
    """The structure that a backend searches, with its metric and the origin of its rows.

    A pickle holds only host arrays, so it opens on any machine and touches no GPU. The first query
    after that makes the structure from them.
    """

    def __init__(
        self, metric: Metric, origin: Origin, placed: tuple[Backend, Structure] | None
    ) -> None:
        self.metric = metric
        self.origin = origin
        self._placed = placed
        self._lock = threading.Lock()

    @abstractmethod
    def _place(self, backend: Backend) -> Structure:
        """Make the structure from what `_restore` kept."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """Return what a pickle holds, in built-in types and NumPy arrays."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Take back what `_state` gave."""

    def placed(self, choose_backend: Callable[[], Backend]) -> tuple[Backend, Structure]:
        """Return the backend and its structure, making them first if a pickle lost them."""
        if self._placed is None:
            with self._lock:
                if self._placed is None:
                    backend = choose_backend()
                    with backend.scope(None):
                        self._placed = backend, self._place(backend)
        return self._placed

    def _on_host(self, array: Any) -> np.ndarray:
        if self._placed is None or isinstance(array, np.ndarray):
            return np.asarray(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        backend = self._placed[0]
        with backend.scope(None):
            return backend.to_numpy(array)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {"format": _FORMAT, "metric": tuple(self.metric), **self._state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"This model was pickled in format {state['format']} by a newer gpuknn; this "
                f"version reads formats up to {_FORMAT}. Upgrade gpuknn to open it."
            )
        Fitted.__init__(self, Metric(*state["metric"]), HOST, None)
        self._restore(state)


class FittedRows(Fitted[ExactIndex]):
    """The rows of an exact estimator. A pickle holds them alone."""

    def __init__(self, backend: Backend, index: ExactIndex, origin: Origin) -> None:
        super().__init__(index.metric, origin, (backend, index))
        self.rows = index.rows

    def to_numpy(self) -> np.ndarray:
        """Return the rows on the host."""
        with self._lock:
            return self._on_host(self.rows)

    def _place(self, backend: Backend) -> ExactIndex:
        index = backend.prepare(backend.asarray(self.rows, self.rows.dtype), self.metric)
        self.rows = index.rows
        return index

    def _state(self) -> dict[str, Any]:
        return {"rows": self._on_host(self.rows)}

    def _restore(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
