"""What an estimator has fitted, on a device and in a pickle."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from .._core.base.elements import FLOAT32
from .._core.base.types import HostRows, Metric
from .._core.device.backend import Backend
from .._core.files.schema import Schema, held_bytes
from .._core.rows.booleans import packed, unpacked
from .._core.rows.interchange import HOST, Origin
from .._core.rows.joined import JoinedRows, Piece
from .._core.rows.narrowing import check_range, narrowest_dtype
from .._core.rows.ownership import MappedFile
from .._core.rows.residence import admit, fits_search
from .._core.rows.validation import query_dtype
from .._engines.exact import ExactIndex, prepare_index
from .._engines.index import History
from .._engines.ivf import Store
from .._engines.updates import Changes, Tail
from ._prepared import Prepared
from ._schemas import QUERY_DTYPE, STRUCTURE, rows_field

Structure = TypeVar("Structure")


class Fitted(ABC, Generic[Structure]):
    """The structure that a backend searches, with its metric and the origin of its rows.

    A pickle holds only host arrays, so it opens on any machine and touches no GPU. The first query
    after that makes the structure from them. An update makes a new `Fitted`, and leaves this one
    to the queries that are using it.
    """

    schema: ClassVar[Schema] = STRUCTURE

    vectors: Any | None
    """The row in each slot, if those are kept."""
    store: Store = "device"
    n_slots: int
    dtype: np.dtype
    """The `query_dtype` of all the rows."""
    file: MappedFile | None = None
    """The pickle's, if ``joblib.load`` has mapped its arrays."""
    last_search: tuple[tuple[Any, ...], Any, int] = ((), None, 0)
    """What an index's last search was planned from, and that plan. It must not refer to this."""
    prepared: Prepared | None = None
    """The searches that small calls replay."""

    def __init__(
        self, metric: Metric, origin: Origin, placed: tuple[Backend, Structure] | None
    ) -> None:
        self.metric = metric
        self.origin = origin
        self.changes: Changes | None = None
        self.history = History()
        self.calibrations: dict[Hashable, object] = {}
        """The last few settings that single calls have needed of this structure."""
        self.updating = threading.RLock()
        self._placed = placed
        self._lock = threading.Lock()

    @abstractmethod
    def _place(self, backend: Backend) -> Structure:
        """Make the structure from the attributes that the schema has restored."""

    @classmethod
    def restored(cls, **attributes: Any) -> Self:
        """Return one with these attributes, which has yet to be placed."""
        fitted = object.__new__(cls)
        Fitted.__init__(fitted, attributes["metric"], HOST, None)
        vars(fitted).update(attributes, dtype=np.dtype(attributes["dtype"]))
        return fitted

    def placed(self, choose_backend: Callable[[], Backend]) -> tuple[Backend, Structure]:
        """Return the backend and its structure, making them first if a pickle lost them."""
        if self.file is not None:  # `HostRows` check themselves as they are read.
            self.file.check()
        if self._placed is None:
            with self._lock:
                if self._placed is None:
                    backend = choose_backend()
                    with backend.scope(None):
                        changes = self.changes and self.changes.placed(backend)
                        structure = self._place(backend)
                    self.changes, self._placed = changes, (backend, structure)
        return self._placed

    def check_files(self) -> None:
        """Raise RuntimeError if a file that this maps has changed."""
        if self.file is not None:
            self.file.check()
        if isinstance(self.vectors, HostRows):
            self.vectors.check()

    def replaced(self, **attributes: Any) -> Self:
        """Return a copy with some other attributes, which shares the placed structure."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), last_search=Fitted.last_search, prepared=None, **attributes)
        return other

    @property
    def tail_share(self) -> float:
        """The new rows for each slot that are searched exactly, to put off a new structure."""
        return 1 / 16 if self.store == "host" else 1 / 128

    @property
    def stored_dtype(self) -> np.dtype:
        """The type of the vectors and of the tail."""
        return self.dtype if self.vectors is None else self.vectors.dtype

    def dtype_to_store(self, backend: Backend, X: Any) -> np.dtype:
        """Return the `stored_dtype` once ``X`` is added, or raise ValueError if it cannot be."""
        stored = self.stored_dtype
        if self.metric.takes_bits:
            return query_dtype(self.metric, X)
        if stored.itemsize < 4 and narrowest_dtype(backend, X, stored) == stored:
            return stored
        stored = np.promote_types(stored, FLOAT32)
        check_range(backend, X, stored, self.metric)
        return stored

    @property
    def nbytes(self) -> int:
        """All the memory that is held, once placed."""
        assert self._placed is not None
        return held_bytes(self.schema, self) + int(cast(Any, self._placed[1]).nbytes)

    def device_bytes(self) -> int:
        """Return those of them that are in the backend's own memory."""
        return self.nbytes - (
            0 if self.vectors is None or self.store == "device" else self.vectors.nbytes
        )

    def all_changes(self) -> Changes:
        """Return the changes, even if there are none."""
        return self.changes or Changes.none(self.n_slots)

    @property
    def is_settled(self) -> bool:
        """Whether the structure holds the live rows, and no others."""
        changes = self.changes
        return changes is None or (changes.tail is None and changes.n_live == self.n_slots)

    def id_table(self, backend: Backend) -> Any | None:
        """Return each slot's id, as int64 in the backend's memory, or None if that is the slot."""
        return self.changes and self.changes.main.naming(backend).table

    def source(self) -> Any:
        """Return the vectors or, once placed, what can be indexed in their stead."""
        return self.vectors

    def pieces(self, live: bool) -> list[Piece]:
        """Return the rows of the structure and then of any tail: all, or just the ``live`` ones."""
        main, recent, tail = self.all_changes()
        pieces = [Piece(self.source(), main.live() if live else None)]
        if tail is not None:
            pieces.append(Piece(tail.rows, recent.live() if live else None))
        return pieces

    def rows_at(self, backend: Backend, places: np.ndarray) -> Any:
        """Return a copy of the rows at some places, as `Changes.find` gives them."""
        joined = JoinedRows(backend, self.pieces(live=False), self.stored_dtype)
        return joined.gather(backend, places, joined.dtype)

    def _on_host(self, array: Any) -> np.ndarray:
        if isinstance(array, HostRows):
            return np.asarray(array.array, array.dtype)
        if self._placed is None or isinstance(array, np.ndarray):
            return np.asarray(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        backend = self._placed[0]
        with backend.scope(None):
            return backend.to_numpy(array)


class FittedRows(Fitted[ExactIndex]):
    """The rows of an exact estimator. A pickle holds them alone."""

    schema = STRUCTURE | {
        "vectors": rows_field("n_slots"),
        "dtype": replace(QUERY_DTYPE, optional=True),
    }

    vectors: Any

    def __init__(
        self, backend: Backend, index: ExactIndex, origin: Origin, dtype: np.dtype
    ) -> None:
        super().__init__(index.metric, origin, (backend, index))
        self.dtype = dtype
        self._hold(index.rows)

    @classmethod
    def restored(cls, **attributes: Any) -> Self:
        least = query_dtype(attributes["metric"], attributes["vectors"])
        dtype = np.promote_types(attributes.pop("dtype") or least, least)
        return super().restored(**attributes, dtype=dtype)

    @property
    def index(self) -> ExactIndex:
        """The structure, once placed."""
        assert self._placed is not None
        return self._placed[1]

    @property
    def tail_share(self) -> float:
        """A tail is searched as fast as the other rows are, but must fit on the device."""
        return 1 / 4 if self.store == "device" else 1 / 128

    def dtype_to_store(self, backend: Backend, X: Any) -> np.dtype:
        if self.metric.takes_bits:
            return query_dtype(self.metric, X)
        return narrowest_dtype(backend, X, self.stored_dtype)

    def meeting(self, backend: Backend, X: Any) -> tuple[FittedRows, Any]:
        """Return these placed rows, and queries or new rows, in forms that can be compared.

        If these are packed booleans, either ``X`` is packed too, or a copy of these is unpacked.
        """
        if not self.metric.n_booleans:
            return self, X
        if (bits := packed(backend, X, self.metric)) is not None:
            return self, bits
        metric, stored = Metric(self.metric.name), self.stored_dtype
        rows = admit(backend, unpacked(self.to_numpy(), self.metric), stored, fit=fits_search)
        index = prepare_index(backend, rows, metric)
        other = FittedRows(backend, index, self.origin, query_dtype(metric, rows))
        other.changes, other.file = self.changes, self.file
        if self.changes is not None and self.changes.tail is not None:
            tail = unpacked(self._on_host(self.changes.tail.rows), self.metric)
            other.changes = self.changes._replace(tail=Tail(backend.asarray(tail, stored)))
        return other, X

    def _hold(self, rows: Any) -> None:
        self.vectors, self.n_slots = rows, len(rows)
        self.store = "host" if isinstance(rows, HostRows) else "device"

    def source(self) -> Any:
        return self.vectors.array if self.store == "host" else self.vectors

    def to_numpy(self) -> np.ndarray:
        """Return the rows on the host."""
        with self._lock:
            return self._on_host(self.vectors)

    def _place(self, backend: Backend) -> ExactIndex:
        rows = admit(backend, self.vectors, self.vectors.dtype, fit=fits_search)
        index = prepare_index(backend, rows, self.metric)
        self._hold(index.rows)
        return index
