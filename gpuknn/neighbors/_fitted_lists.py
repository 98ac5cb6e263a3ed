"""The lists of an inverted-file index, on a device and in a pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._algorithms.ivf import DecodedRows, Store, restore_lists
from .._backends.protocol import Array, Backend, Codes, Lists, Quantiser, Space
from .._interchange import Origin
from ._fitted import Fitted, fields_after_first


class FittedLists(Fitted[Lists]):
    """A quantiser, the rows that it has encoded, and their vectors if those are kept."""

    def __init__(
        self,
        backend: Backend,
        quantiser: Quantiser,
        lists: Lists,
        vectors: Array | None,
        store: Store,
        dtype: np.dtype,
        origin: Origin,
    ) -> None:
        super().__init__(quantiser.space.metric, origin, (backend, lists))
        self.quantiser = quantiser
        self.vectors = vectors
        self.store = store
        self.dtype = dtype
        self._pickled_codes: Codes | None = None

    @property
    def lists(self) -> Lists:
        """The backend's lists. After a pickle, they exist only from the first query."""
        assert self._placed is not None
        return self._placed[1]

    def sizes(self) -> np.ndarray:
        """Return each list's number of rows."""
        with self._lock:
            if self._pickled_codes is None:
                return self.lists.sizes.astype(np.int64)
            return np.bincount(self._pickled_codes.labels, minlength=len(self.quantiser.centres))

    def rows(self) -> Any:
        """Return the vectors, or else the decoded rows."""
        if self.vectors is None:
            return DecodedRows(self.quantiser, self._codes(), self.dtype)
        return self.vectors

    def _codes(self) -> Codes:
        if self._placed is None:
            assert self._pickled_codes is not None
            return self._pickled_codes
        backend, lists = self._placed
        with backend.scope(None):
            return lists.codes()

    def _place(self, backend: Backend) -> Lists:
        codes = self._codes()
        lists, vectors = restore_lists(backend, self.quantiser, codes, self.vectors, self.store)
        self.vectors, self._pickled_codes = vectors, None
        return lists

    def _state(self) -> dict[str, Any]:
        return {
            "space": fields_after_first(self.quantiser.space),
            "quantiser": fields_after_first(self.quantiser),
            "codes": self._codes()._asdict(),
            "vectors": None if self.vectors is None else self._on_host(self.vectors),
            "store": self.store,
            "dtype": self.dtype.name,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.quantiser = Quantiser(Space(self.metric, **state["space"]), **state["quantiser"])
        self.vectors = state["vectors"]
        self.store = state["store"]
        self.dtype = np.dtype(state["dtype"])
        self._pickled_codes = Codes(**state["codes"])
