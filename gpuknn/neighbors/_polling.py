"""The way from a query to a prediction, by way of what is kept for each of its neighbours."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._core.base.types import Array, BadValueError
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files.schema import Derived
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import Origin, unwrap
from .._core.rows.validation import reworded, working_dtype
from .._engines.exact import ExactIndex
from .._engines.votes import Voters, collect, place_voters
from ._drop_in import DropIn


class BasePolling(DropIn):
    """An exact estimator that keeps some values for each row."""

    _schema = DropIn._schema | {"backend": Derived(None, attr="_targets_on")}

    _targets: list[Array]
    """Those values, as 2-D arrays: in ``_targets_on``, or on the host."""
    _targets_on: Backend | None = None

    @abstractmethod
    def _reach(self, X: Any | None) -> Any:
        """Check the model for a prediction, and return its k or its radius."""

    @abstractmethod
    def _find_voters(
        self, backend: Backend, index: ExactIndex, X: Any, dtype: np.dtype, reach: Any, size: int
    ) -> Iterator[Voters]:
        """Search checked queries a batch at a time, for predictions of ``size`` bytes each."""

    def _needs_all_voters(self, X: Any | None) -> bool:
        return self._delegate is not None or is_sparse(X)

    def _backend(self) -> Backend:
        if self._delegate is not None:
            return select_backend("cpu", None, self.n_jobs)
        return self._settled()[0]

    def _keep(self, backend: Backend, targets: list[Array]) -> None:
        backend.to_numpy(targets[0][:1, :1])  # This waits, so that any stream may read them.
        self._targets, self._targets_on = targets, backend

    def _poll(
        self,
        X: Any | None,
        decide: Callable[[Backend, Voters], list[Array]],
        result_bytes: int,
        *,
        as_numpy: bool = False,
    ) -> list[Any]:
        """Return what ``decide`` makes of the queries' neighbours, where the queries live.

        It may read ``_targets``, and takes ``result_bytes`` for each query.
        """
        reach = self._reach(X)
        backend, origin = self._backend(), self._origin_for(X)
        with backend.scope(X):
            if self._targets_on is None:  # after a pickle
                self._keep(backend, [backend.asarray(part, part.dtype) for part in self._targets])
            if self._needs_all_voters(X):
                voters = self._all_voters(X, reach, origin)
                values, count = voters.values, voters.n_queries
                dtype = np.dtype(float) if values is None else working_dtype(values)
                batches = place_voters(backend, voters, dtype, result_bytes)
            else:
                fitted, X, dtype = self._queries(backend, self._settled()[1], X, origin)
                index = fitted.index
                count = len(index.rows if X is None else X)
                batches = self._find_voters(backend, index, X, dtype, reach, result_bytes)
            to_host = as_numpy or origin.gpu is None
            try:
                results = collect(
                    backend, batches, count, lambda v: decide(backend, v), to_host=to_host
                )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, index.metric, X=X) from None
            return results if as_numpy else [origin.deliver(result) for result in results]

    def _all_voters(self, X: Any | None, reach: Any, origin: Origin) -> Voters:
        """Search as `kneighbors` does. Returns NumPy or CuPy arrays."""
        distances, indices = (unwrap(a, origin) for a in self._search(X, reach, as_numpy=False))
        return Voters(indices, "distance", distances)

    def _host_targets(self) -> list[Array]:
        if (backend := self._targets_on) is None:
            return self._targets
        with backend.scope(None):
            return [backend.to_numpy(part) for part in self._targets]
