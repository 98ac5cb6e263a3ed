"""The lists of an inverted-file index, on a device and in a pickle."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files.schema import Array, Choice, Let, Record, Schema, Scope
from .._core.rows.interchange import Origin
from .._core.rows.joined import JoinedRows, Piece
from .._engines.codes import Codes, Quantiser, make_coder
from .._engines.filters import Subset, make_subset
from .._engines.ivf import DecodedRows, Lists, Store, restore_lists
from ._fitted import Fitted
from ._schemas import INDEX_STRUCTURE, SCALAR_QUANTISER, SPACE, quantiser_field

_MAX_FACTOR = 2.0**24
"""Far more than any residual needs, and too little to overflow a score."""
_CODES: Schema = {
    "code_bytes": Let("quantiser.code_bytes"),
    "labels": Array([np.int32], ("n_slots",), below="n_lists_"),
    "codes": Array([np.uint8], ("n_slots", "code_bytes")),
    "norms": Array([np.float32], ("n_slots",), minimum=0),
}


class FittedLists(Fitted[Lists]):
    """A quantiser, the rows that it has encoded, and their vectors if those are kept."""

    schema = INDEX_STRUCTURE | {
        "quantiser": quantiser_field(SPACE, "n_lists_", bits=range(4, 9)),
        "codes": Record(Codes, _CODES, attr="_pickled_codes", get=lambda fitted: fitted._codes()),
        "store": Choice(lambda s: ["device", "host", None] if s.has_codes else ["device"]),
        "vectors": Array("vector_dtypes", ("n_slots", "width"), when="store"),
    }

    _every_slot: Subset | None = None

    def __init__(
        self,
        backend: Backend,
        quantiser: Quantiser,
        lists: Lists,
        vectors: Any | None,
        store: Store,
        dtype: np.dtype,
        origin: Origin,
    ) -> None:
        super().__init__(quantiser.space.metric, origin, (backend, lists))
        self.quantiser = quantiser
        self.vectors = vectors
        self.store = store
        self.n_slots, self.dtype = int(lists.sizes.sum()), dtype
        self._pickled_codes: Codes | None = None

    @property
    def lists(self) -> Lists:
        """The backend's lists. After a pickle, they exist only from the first query."""
        assert self._placed is not None
        return self._placed[1]

    def sizes(self) -> np.ndarray:
        """Return each list's live rows, with those that wait in the tail to join it."""
        with self._lock:
            main, recent, tail = self.all_changes()
            if self._pickled_codes is None and main.alive is None:
                sizes = self.lists.sizes.astype(np.int64)
            else:
                sizes = self._count(self._labels()[main.live_mask()])
            if tail is None:
                return sizes
            coder = make_coder(select_backend("cpu"), self.quantiser._replace(codec=None))
            return sizes + self._count(
                coder.encode(self._on_host(tail.rows)).labels[recent.live_mask()]
            )

    def has_hollow_lists(self) -> bool:
        """Whether rows have been dropped, and some lists have under half of the usual number."""
        if self.changes is None or self.changes.main.numbers is None:
            return False
        return bool(2 * self.lists.sizes.min() * len(self.lists.sizes) < self.n_slots)

    def every_slot(self) -> Subset:
        """Return all the slots as a subset, once placed."""
        assert self._placed is not None
        if self._every_slot is None:
            self._every_slot = make_subset(self._placed[0], np.ones(self.n_slots, bool))
        return self._every_slot

    def source(self) -> Any:
        """Return the vectors, or else the decoded rows."""
        if self.vectors is None:
            return DecodedRows(self.quantiser, self._codes, self.n_slots, self.dtype)
        return self.vectors

    def rows_at(self, backend: Backend, places: np.ndarray) -> Any:
        """Only the codes of these rows leave the backend."""
        slots = np.unique(places[places < self.n_slots])
        if self.vectors is not None or not len(slots):
            return super().rows_at(backend, places)
        codes = Codes(*map(backend.to_numpy, self.lists.encoded(slots)))
        decoded = Piece(DecodedRows(self.quantiser, lambda: codes, len(slots), self.dtype))
        joined = JoinedRows(backend, [decoded, *self.pieces(live=False)[1:]], self.dtype)
        in_tail = np.maximum(places - self.n_slots, 0)
        return joined.gather(backend, slots.searchsorted(places) + in_tail, self.dtype)

    def _count(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.quantiser.centres))

    def _labels(self) -> np.ndarray:
        if self._placed is None:
            return np.asarray(self._codes().labels)
        backend, lists = self._placed
        labels = np.empty(self.n_slots, np.int32)
        with backend.scope(None):
            labels[lists.order()] = np.arange(len(lists.sizes)).repeat(lists.sizes)
        return labels

    @property
    def tail_share(self) -> float:
        """Arranging all the lists again takes a seventh of a build, or a fifth if flat."""
        return max(super().tail_share, 1 / 64 if self.quantiser.bits else 1 / 32)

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


def _have_usable_factors(codes: Codes, s: Scope) -> bool:
    factors = s.quantiser.codec.factors(codes.codes)
    return bool(factors.min() >= 0 and factors.max() <= _MAX_FACTOR)


class FittedScalarLists(FittedLists):
    """Those of scalar codes, which a file stores with other fields."""

    schema = FittedLists.schema | {
        "quantiser": SCALAR_QUANTISER,
        "codes": replace(
            FittedLists.schema["codes"], must={"have factors in range": _have_usable_factors}
        ),
    }
