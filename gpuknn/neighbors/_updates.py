"""The methods of the estimators that answer with ids, whose rows can come and go."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.types import BadValueError, HostRows
from .._core.device.backend import Backend
from .._core.rows.batches import row_batches
from .._core.rows.booleans import unpacked
from .._core.rows.columns import as_rows
from .._core.rows.integers import decode
from .._core.rows.interchange import origin_of
from .._core.rows.joined import JoinedRows, Piece
from .._core.rows.ownership import check_host_room
from .._core.rows.residence import exact_bytes, fits
from .._core.rows.sources import as_source
from .._core.rows.validation import check_rows, has_no_rows, reworded, working_dtype
from .._engines.updates import MAX_DEAD, Changes, Keys, Run, Tail, check_values
from ._base import KNeighborsMixin
from ._fitted import Fitted
from ._selections import as_ids, check_distinct, check_keys, check_known, check_mixing, ordered_ids

_MIN_TAIL = 128
"""So many rows may wait in the tail of the smallest structure."""


class NewRows(NamedTuple):
    """Rows that are being added."""

    rows: Any
    dtype: np.dtype
    """What all the rows are stored as from now on."""
    keys: Run


class IndexMixin(KNeighborsMixin):
    """``add``, ``remove``, ``get_vectors`` and the like, over a subclass's ``_restructure``."""

    _fitted: Fitted[Any]

    @abstractmethod
    def _restructure(
        self, backend: Backend, rows: JoinedRows, kept: np.ndarray | None, n_new: int
    ) -> None:
        """Set ``_fitted`` to a new structure of ``rows``, and leave the old one as it is.

        They are the slots that are ``kept``, or for None all, and then ``n_new`` others. Raises
        `BadValueError` if the metric cannot take those.
        """

    @property
    def n_samples_live_(self) -> int:
        """The rows that have been fitted or added, and not removed."""
        changes = self._changes()
        return self.n_samples_fit_ if changes is None else changes.n_live

    @property
    def ids_(self) -> Any:
        """The id of each row number, or -1 for a row that has been removed or replaced."""
        ids, changes = np.arange(self.n_samples_fit_), self._changes()
        if changes is not None:
            ids[:] = -1
            ids[changes.live_numbers()] = changes.live_ids()
        return self._origin_for(None).deliver(ids)

    def predict(self, X: Any) -> Any:
        """Return the id of each query's nearest neighbour.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries, as for `kneighbors`.

        Returns
        -------
        ids : int64 array of shape (n_queries,)
        """
        return self.kneighbors(X, 1, return_distance=False).reshape(-1)

    def add(self, X: Any, ids: Any | None = None, labels: Any | None = None) -> Self:
        """Add or replace rows, which the next query can find.

        Parameters
        ----------
        X : array-like of shape (n_new, n_features)
            The rows, on the host or on a GPU, or a source of them. They take the numbers from
            ``n_samples_fit_`` on. If a type of 8 or 16 bits cannot hold them exactly, all the rows
            are widened. An approximate index goes no further than float32, to which it rounds, and
            refuses values beyond that type's range. `NearestNeighbors` rounds nothing, and may go
            to float64. With no rows, nothing changes.
        ids : array-like of int, of shape (n_new,), default=None
            As for `fit`. They must be given if they were there, and not otherwise. A row whose id
            is live replaces the row that has it, labels and all.
        labels : array-like of shape (n_new,), default=None
            As for `fit`. By default the rows have none.

        Returns
        -------
        self : object
        """
        backend = self._backend_for("add")
        if has_no_rows(X := as_rows(X)):
            check_keys(ids, labels, 0)
            return self
        check_mixing(self, self._has_ids(), ids)
        origin = origin_of(X := as_source(X))
        with backend.scope(X), self._draft("add") as draft:
            X = check_rows(self, X, origin, reset=False)
            keys = check_keys(ids, labels, len(X))
            if keys.ids is not None:
                places = draft._fitted.all_changes().find(keys.ids)
                draft._mask(places[places >= 0])
            try:
                draft._append(backend, X, keys)
            except BadValueError as error:
                fitted = self._fitted
                dtype = working_dtype(X, fitted)
                raise reworded(error, type(self).__name__, dtype, fitted.metric, X=X) from None
            if keys.ids is not None:
                draft._reclaim_if_due(backend)
        return self

    def remove(self, rows: Any) -> Self:
        """Remove rows, which no later query returns. The others keep their ids and numbers.

        Parameters
        ----------
        rows : int, or array-like or set of int
            Their ids, on the host or on a GPU. One that is unknown, given twice or already removed
            raises ``ValueError``, and nothing is removed.

        Returns
        -------
        self : object
        """
        backend = self._backend_for("remove")
        with backend.scope(rows), self._draft("remove") as draft:
            ids = as_ids(rows, "rows").ravel()
            check_distinct(ids, self._has_ids())
            if len(ids):
                draft._mask(_places_of(draft._fitted, ids))
                draft._reclaim_if_due(backend)
        return self

    def get_vectors(self, ids: Any) -> Any:
        """Return the stored rows that have some ids, or the decoded ones if only codes are kept.

        Parameters
        ----------
        ids : int or array-like of int
            On the host or on a GPU, in any order. One that is unknown or removed raises
            ``ValueError``.

        Returns
        -------
        rows : array of shape ``(*ids.shape, n_features)``
            A copy, of the same library and on the same device as ``ids``, in the type that the rows
            are stored in. Under ``"cosine"``, a decoded row has only its direction.
        """
        backend, fitted, origin = self._backend_for("get_vectors"), self._fitted, origin_of(ids)
        with backend.scope(ids), holding(fitted.device_bytes):
            ids = ordered_ids(ids)
            places = _places_of(fitted, ids.ravel())
            codes, shape = vars(self).get("_integer_codes"), (len(places), fitted.source().shape[1])
            to_host = origin.gpu is None or fitted.metric.n_booleans or codes is not None
            empty = np.empty if to_host or not len(places) else backend.empty
            rows = empty(shape, fitted.stored_dtype)
            for batch in row_batches(shape, rows.dtype) if len(places) else ():
                some = fitted.rows_at(backend, places[batch])
                if to_host:
                    rows[batch] = backend.to_numpy(some)
                else:
                    backend.write(rows, batch.start, some)
            rows = decode(rows, codes) if len(places) else rows
            if fitted.metric.n_booleans:
                rows = unpacked(rows, fitted.metric)
            return origin.deliver(rows.reshape(*ids.shape, rows.shape[1]))

    def memory_usage(self) -> int:
        """Return the bytes that the index holds, on its device and on the host together.

        Returns
        -------
        n_bytes : int
            Those of its rows, the structure that is searched, ids, labels, and the record of added
            and removed rows. A query's workspace is not counted.
        """
        self._backend_for("memory_usage")
        return self._fitted.nbytes

    def _changes(self) -> Changes | None:
        return self._fitted.changes

    def _take_keys(self, keys: Run) -> None:
        """Give the rows that have just been fitted their ids and labels, if they have either."""
        if keys.ids is not None or keys.labels is not None:
            self._fitted = self._fitted.replaced(changes=Changes.none(keys.count, Keys(keys)))

    def _mask(self, places: np.ndarray) -> None:
        self._fitted = self._fitted.replaced(changes=self._fitted.all_changes().without(places))

    def _reclaim_if_due(self, backend: Backend) -> None:
        changes = self._fitted.all_changes()
        if changes.n_live <= (1 - MAX_DEAD) * changes.n_slots:
            # With no room for a second structure, the rows stay masked.
            with suppress(MemoryError), self._draft("remove") as smaller:
                smaller._absorb(backend, reclaim=True)

    def _backend_for(self, method: str) -> Backend:
        if not hasattr(self, "n_samples_fit_"):
            check_is_fitted(self)
        return self._fitted.placed(self._backend_after_pickle)[0]

    @contextmanager
    def _draft(self, method: str) -> Iterator[Self]:
        """Give a shallow copy to work on, and take its attributes in one step if that succeeds."""
        with (lock := self._fitted.updating), Stage(f"{type(self).__name__}.{method}"):
            before, draft = dict(vars(self)), object.__new__(type(self))
            vars(draft).update(before)
            with holding(self._fitted.device_bytes):
                yield draft
            draft._fitted.updating = lock
            new = vars(draft).items()
            vars(self).update({name: value for name, value in new if value is not before.get(name)})

    def _append(self, backend: Backend, X: Any, keys: Run) -> None:
        fitted = self._fitted
        main, recent, tail = changes = fitted.all_changes()
        stored = fitted.dtype_to_store(backend, X)
        self.n_samples_fit_ = changes.n_numbers + len(X)
        is_wider = stored != fitted.stored_dtype
        is_full = recent.count + len(X) > max(fitted.tail_share * main.count, _MIN_TAIL)
        if is_wider or is_full or not fits(backend, _tail_bytes(tail, X.shape, stored)):
            self._absorb(backend, NewRows(X, stored, keys), reclaim=main.is_worth_reclaiming)
        else:
            self._keep_in_tail(backend, X, keys)

    def _keep_in_tail(self, backend: Backend, X: Any, keys: Run) -> None:
        fitted = self._fitted
        (main, recent, tail), stored = fitted.all_changes(), fitted.stored_dtype
        if tail is None:
            tail = Tail(backend.asarray(X, stored, copy=True))
        else:
            tail = tail.appended(backend, backend.asarray(X, stored))
        check_values(backend, tail.rows[recent.count :], fitted.metric)
        self._fitted = fitted.replaced(changes=Changes(main, recent.extended(keys), tail))

    def _absorb(self, backend: Backend, new: NewRows | None = None, *, reclaim: bool) -> None:
        """Move the tail and ``new`` into the structure and, to ``reclaim``, drop removed rows."""
        fitted = self._fitted
        changes, pieces = fitted.all_changes(), fitted.pieces(reclaim)
        if new is not None:
            changes = changes._replace(recent=changes.recent.extended(new.keys))
            pieces = [*pieces, Piece(new.rows)]
        if not changes.n_live:  # No structure is empty.
            pieces = [pieces[0]._replace(places=np.zeros(1, np.int64))]
        rows = JoinedRows(backend, pieces, fitted.stored_dtype if new is None else new.dtype)
        if isinstance(fitted.vectors, HostRows):
            size = math.prod(rows.shape) * rows.dtype.itemsize
            check_host_room(size, "Write all the rows to one file, and fit on a map of that.")
        self._restructure(backend, rows, pieces[0].places, len(rows) - pieces[0].n_rows)
        fitted.check_files()  # One may have changed while it was copied.
        self._fitted.changes = changes.reclaimed() if reclaim else changes.absorbed()
        self._fitted.file = fitted.file  # What was learnt from the rows may still be mapped.


def _places_of(fitted: Fitted[Any], ids: np.ndarray) -> np.ndarray:
    """Return the places of live rows, as `Changes.find` does, or raise ValueError."""
    changes = fitted.all_changes()
    check_known(ids[(places := changes.find(ids)) < 0], changes.has_ids, changes.n_numbers)
    return places


def _tail_bytes(tail: Tail | None, shape: tuple[int, int], dtype: np.dtype) -> int:
    """Return the peak bytes that a tail allocates to take more rows, and to search them all."""
    count, width = shape
    if tail is None:
        return exact_bytes(shape, dtype)
    total, row_bytes = len(tail.rows) + count, width * dtype.itemsize
    copied = count if tail.has_room(count) else count + 2 * total
    return exact_bytes((total, width), dtype) + (copied - total) * row_bytes
