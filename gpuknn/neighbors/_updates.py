"""The methods of the estimators that answer with row numbers, whose rows can come and go."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.types import BadValueError, HostRows
from .._core.device.backend import Backend
from .._core.rows.columns import as_rows
from .._core.rows.interchange import origin_of
from .._core.rows.joined import JoinedRows, Piece
from .._core.rows.ownership import check_host_room
from .._core.rows.residence import exact_bytes, fits
from .._core.rows.sources import as_source
from .._core.rows.validation import check_rows, has_no_rows, reworded, working_dtype
from .._engines.updates import MAX_DEAD, Changes, Tail, check_values
from ._base import KNeighborsMixin
from ._fitted import Fitted
from ._selections import check_numbers

_MIN_TAIL = 128
"""So many rows may wait in the tail of the smallest structure."""


class IndexMixin(KNeighborsMixin):
    """``predict``, ``add``, ``remove`` and ``memory_usage``, over a subclass's ``_restructure``."""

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

    def predict(self, X: Any) -> Any:
        """Return the row number of each query's nearest neighbour.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries, as for `kneighbors`.

        Returns
        -------
        rows : int64 array of shape (n_queries,)
        """
        return self.kneighbors(X, 1, return_distance=False).reshape(-1)

    def add(self, X: Any) -> Self:
        """Add rows, which the next query can find.

        Parameters
        ----------
        X : array-like of shape (n_new, n_features)
            The rows, on the host or on a GPU, or a source of them. They take the numbers from
            ``n_samples_fit_`` on. If a type of 8 or 16 bits cannot hold them exactly, all the rows
            are widened. An approximate index goes no further than float32, to which it rounds, and
            refuses values beyond that type's range. `NearestNeighbors` rounds nothing, and may go
            to float64. With no rows, nothing changes.

        Returns
        -------
        self : object
        """
        backend = self._backend_for("add")
        if has_no_rows(X := as_rows(X)):
            return self
        origin = origin_of(X := as_source(X))
        with backend.scope(X), self._draft("add") as draft:
            X = check_rows(self, X, origin, reset=False)
            try:
                draft._append(backend, X)
            except BadValueError as error:
                fitted = self._fitted
                dtype = working_dtype(X, fitted)
                raise reworded(error, type(self).__name__, dtype, fitted.metric, X=X) from None
        return self

    def remove(self, rows: Any) -> Self:
        """Remove rows, which no later query returns. The others keep their numbers.

        Parameters
        ----------
        rows : int, or array-like or set of int
            Row numbers, on the host or on a GPU. One that is unknown, given twice or already
            removed raises ``ValueError``, and nothing is removed.

        Returns
        -------
        self : object
        """
        backend = self._backend_for("remove")
        with backend.scope(rows), self._draft("remove") as draft:
            changes = draft._fitted.all_changes()
            if len(numbers := check_numbers(rows, changes.n_numbers)):
                changes = changes.without(numbers)
                draft._fitted = draft._fitted.replaced(changes=changes)
                if changes.n_live <= (1 - MAX_DEAD) * changes.n_slots:
                    # With no room for a second structure, the rows stay masked.
                    with suppress(MemoryError), draft._draft("remove") as smaller:
                        smaller._absorb(backend, reclaim=True)
        return self

    def memory_usage(self) -> int:
        """Return the bytes that the index holds, on its device and on the host together.

        Returns
        -------
        n_bytes : int
            Those of its rows, the structure that is searched, and the record of added and removed
            rows. A query's workspace is not counted.
        """
        self._backend_for("memory_usage")
        return self._fitted.nbytes

    def _changes(self) -> Changes | None:
        return self._fitted.changes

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

    def _append(self, backend: Backend, X: Any) -> None:
        fitted = self._fitted
        main, recent, tail = changes = fitted.all_changes()
        stored = fitted.dtype_to_store(backend, X)
        self.n_samples_fit_ = changes.n_numbers + len(X)
        is_wider = stored != fitted.stored_dtype
        is_full = recent.count + len(X) > max(fitted.tail_share * main.count, _MIN_TAIL)
        if is_wider or is_full or not fits(backend, _tail_bytes(tail, X.shape, stored)):
            self._absorb(backend, X, stored, reclaim=main.is_worth_reclaiming)
        else:
            self._keep_in_tail(backend, X)

    def _keep_in_tail(self, backend: Backend, X: Any) -> None:
        fitted = self._fitted
        (main, recent, tail), stored = fitted.all_changes(), fitted.stored_dtype
        if tail is None:
            tail = Tail(backend.asarray(X, stored, copy=True))
        else:
            tail = tail.appended(backend, backend.asarray(X, stored))
        check_values(backend, tail.rows[recent.count :], fitted.metric)
        self._fitted = fitted.replaced(changes=Changes(main, recent.extended(len(X)), tail))

    def _absorb(
        self,
        backend: Backend,
        X: Any | None = None,
        dtype: np.dtype | None = None,
        *,
        reclaim: bool,
    ) -> None:
        """Move the tail and ``X`` into the structure and, to ``reclaim``, drop the removed rows.

        The rows keep their type, unless another ``dtype`` is given.
        """
        fitted = self._fitted
        changes, pieces = fitted.all_changes(), fitted.pieces(reclaim)
        if X is not None:
            changes = changes._replace(recent=changes.recent.extended(len(X)))
            pieces = [*pieces, Piece(X)]
        if not changes.n_live:  # No structure is empty.
            pieces = [pieces[0]._replace(places=np.zeros(1, np.int64))]
        rows = JoinedRows(backend, pieces, fitted.stored_dtype if dtype is None else dtype)
        if isinstance(fitted.vectors, HostRows):
            size = math.prod(rows.shape) * rows.dtype.itemsize
            check_host_room(size, "Write all the rows to one file, and fit on a map of that.")
        self._restructure(backend, rows, pieces[0].places, len(rows) - pieces[0].n_rows)
        fitted.check_files()  # One may have changed while it was copied.
        self._fitted.changes = changes.reclaimed() if reclaim else changes.absorbed()
        self._fitted.file = fitted.file  # What was learnt from the rows may still be mapped.


def _tail_bytes(tail: Tail | None, shape: tuple[int, int], dtype: np.dtype) -> int:
    """Return the peak bytes that a tail allocates to take more rows, and to search them all."""
    count, width = shape
    if tail is None:
        return exact_bytes(shape, dtype)
    total, row_bytes = len(tail.rows) + count, width * dtype.itemsize
    copied = count if tail.has_room(count) else count + 2 * total
    return exact_bytes((total, width), dtype) + (copied - total) * row_bytes
