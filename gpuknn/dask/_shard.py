"""A worker's share of a `ShardedIndex`: one fitted estimator."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from .._core.base.types import Found
from .._core.rows.booleans import unpacked
from .._core.rows.integers import decode
from .._core.rows.interchange import on_host
from .._core.rows.joined import JoinedRows
from ._arrays import check_block, check_unchanged, checksum


class Summary(NamedTuple):
    """What the client needs to know of a shard."""

    n_rows: int
    n_features: int = 0
    device: str = ""
    recall: float | None = None
    source: int | str | None = None


class Shard:
    """A fitted estimator, or None for a chunk with no rows. Any thread may call any method."""

    def __init__(self, model: Any | None, source: int | str | None = None) -> None:
        """``source`` is a checksum of the rows or the file that the model was made from."""
        self._model, self.source = model, source
        self._host_bytes = 0
        if model is not None:
            n_bytes = model.memory_usage()  # which brings a loaded model to its device
            on_gpu = 0 if model.device_ == "cpu" else model._fitted.device_bytes()
            self._host_bytes = n_bytes - on_gpu

    def __sizeof__(self) -> int:
        """The bytes on the host, which are what Dask manages."""
        return self._host_bytes

    def model(self, parameters: dict[str, Any]) -> Any:
        """Return the estimator with these parameters, and leave it as it is for running calls."""
        model = self._model
        if any(getattr(model, name) != value for name, value in parameters.items()):
            changed: Any = object.__new__(type(model))
            vars(changed).update(vars(model), **parameters)
            self._model = model = changed
        return model

    def summary(self) -> Summary:
        if (model := self._model) is None:
            return Summary(0)
        shape = model.n_samples_fit_, model.n_features_in_
        recall = getattr(model, "recall_", None)
        return Summary(*shape, model.device_, recall, self.source)

    def unfitted(self) -> Any:
        return clone(self._model)

    def rows(self, batch: slice) -> np.ndarray:
        """Return some of the fitted rows on the host: decoded, if only their codes are kept."""
        model = self.model({})
        backend, fitted = model._backend_for("kneighbors"), model._fitted
        with backend.scope(None):
            joined = JoinedRows(backend, fitted.pieces(live=True), fitted.dtype)
            rows = backend.to_numpy(joined[batch])
        if fitted.metric.n_booleans:
            return unpacked(rows, fitted.metric)
        return decode(rows, vars(model).get("_integer_codes"))

    def search(
        self,
        source: int | str,
        bits: np.ndarray | None,
        queries: np.ndarray,
        k: int,
        parameters: dict[str, Any],
    ) -> Found:
        """Return the ``k`` nearest rows that ``bits`` allow, or all of those if there are fewer."""
        check_unchanged(self.source, source)
        model = self.model(parameters)
        n_rows = model.n_samples_fit_
        mask = None if bits is None else np.unpackbits(bits, count=n_rows).view(np.bool_)
        k = min(k, n_rows if mask is None else int(np.count_nonzero(mask)))
        # Even with no row to find, the queries are checked.
        distances, indices = model.kneighbors(queries, max(k, 1), filter=mask)
        return distances[:, :k], indices[:, :k]


def fit_shard(block: Any, estimator: Any, width: int) -> Shard:
    rows = check_block(block, width, type(estimator).__name__)
    return Shard(None) if rows is None else Shard(clone(estimator).fit(rows), checksum(rows))


def pack(mask: Any) -> np.ndarray:
    """Return a shard's part of a filter, at one bit for each row."""
    return np.packbits(on_host(mask))
