"""A worker's share of a `ShardedIndex`: one fitted estimator."""

from __future__ import annotations

import copy
import zlib
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from .._core.rows.interchange import on_host
from .._engines.updates import Changes
from ..neighbors._selections import check_keys
from ._arrays import check_block, check_unchanged, checksum
from ._numbering import Numbering


class Summary(NamedTuple):
    """What the client needs to know of a shard."""

    n_rows: int
    n_features: int = 0
    device: str = ""
    recall: float | None = None
    source: int | str | None = None
    n_numbers: int = 0
    has_ids: bool = False


class Rows(NamedTuple):
    """Some rows: their numbers in the whole index, and their ids. -1 stands for none."""

    numbers: np.ndarray
    ids: np.ndarray


class Shard:
    """A fitted estimator, or None for a chunk with no rows. Any thread may call any method."""

    def __init__(self, model: Any | None, source: int | str | None = None) -> None:
        """``source`` is a checksum of the rows or the file that it came from, and of updates."""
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
        shape = model.n_samples_live_, model.n_features_in_
        recall = getattr(model, "recall_", None)
        return Summary(
            *shape, model.device_, recall, self.source, model.n_samples_fit_, model._has_ids()
        )

    def unfitted(self) -> Any:
        return clone(self._model)

    def has(self, source: int | str, numbering: Numbering, ids: np.ndarray) -> np.ndarray:
        """Return the places of those ids that a live row here has."""
        check_unchanged(self.source, source)
        return np.flatnonzero(self._changes().find(self._own(numbering, ids)) >= 0)

    def vectors(
        self, source: int | str, numbering: Numbering, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return those places, and those rows: decoded, if only their codes are kept."""
        places = self.has(source, numbering, ids)
        return places, self.model({}).get_vectors(self._own(numbering, ids[places]))

    def live(self, source: int | str, numbering: Numbering) -> Rows:
        """Return the rows that have not been removed."""
        check_unchanged(self.source, source)
        return self._named(numbering, self._changes().live_ids())

    def queries(self, numbering: Numbering, numbers: range) -> tuple[np.ndarray, Rows]:
        """Return the live rows among some of the shard's own numbers, and what they are."""
        changes, fitted = self._changes(), self.model({})._fitted
        ids = []
        for part in changes.main, changes.recent:
            slots = part.between(numbers.start, numbers.stop)
            ids.append(part.ids_at(slots[part.live_mask()[slots]]))
        rows = self.model({}).get_vectors(own := np.concatenate(ids))
        is_widened = not fitted.metric.takes_bits and "_integer_codes" not in vars(self._model)
        return rows.astype(fitted.dtype) if is_widened else rows, self._named(numbering, own)

    def search(
        self,
        source: int | str,
        numbering: Numbering,
        bits: np.ndarray | None,
        queries: np.ndarray,
        k: int,
        wanted: dict[str, Any],
        parameters: dict[str, Any],
    ) -> tuple[np.ndarray, ...] | None:
        """Return the distances, numbers and any ids of up to ``k`` rows, or None if it has none.

        ``bits`` are the filter, and ``wanted`` the other arguments, once checked.
        """
        check_unchanged(self.source, source)
        model, wanted = self.model(parameters), dict(wanted)
        if not model.n_samples_live_:
            return None
        if bits is not None:
            wanted["filter"] = np.unpackbits(bits, count=model.n_samples_fit_).view(np.bool_)
        if (include := wanted.get("include")) is not None:
            wanted["include"] = self._own(numbering, include)
        if (exclude := wanted.get("exclude")) is not None:
            wanted["exclude"] = exclude._replace(ids=self._own(numbering, exclude.ids))
        distances, ids = model.kneighbors(queries, min(k, model.n_samples_live_), **wanted)
        return distances, *self._named(numbering, ids)[: 1 + model._has_ids()]

    def updated(
        self,
        new: list[tuple[Any, Any, Any]],
        numbering: Numbering,
        gone: np.ndarray,
        parameters: dict[str, Any],
    ) -> Shard:
        """Return a shard without some live ids, and with new chunks of rows, ids and labels."""
        model, source = copy.copy(self.model(parameters)), self._after(gone)
        model.remove(self._own(numbering, gone))
        for block, ids, labels in new:
            rows = check_block(block, model.n_features_in_, type(model).__name__)
            model.add(rows, ids=ids, labels=labels)
            source = zlib.crc32(repr(_checksum(rows, ids, labels)).encode(), source)
        return Shard(model, source)

    def tuned(self, queries: np.ndarray, target: float | None, parameters: dict[str, Any]) -> Shard:
        return Shard(copy.copy(self.model(parameters)).tune(queries, target), self._after(queries))

    def _after(self, values: np.ndarray) -> int:
        return zlib.crc32(
            np.ascontiguousarray(values).tobytes(), zlib.crc32(repr(self.source).encode())
        )

    def _changes(self) -> Changes:
        changes: Changes = self.model({})._fitted.all_changes()
        return changes

    def _own(self, numbering: Numbering, ids: np.ndarray) -> np.ndarray:
        """Turn ids of the whole index into the estimator's."""
        return ids if self._changes().has_ids else numbering.to_local(ids)

    def _named(self, numbering: Numbering, ids: np.ndarray) -> Rows:
        """Describe the live rows that have some of the estimator's ids."""
        if not (changes := self._changes()).has_ids:
            return Rows(numbers := numbering.to_global(ids), numbers)
        numbers = changes.names_at(changes.find(ids.ravel()), by_number=True)
        return Rows(numbering.to_global(numbers.reshape(ids.shape)), ids)


def fit_shard(block: Any, ids: Any, labels: Any, estimator: Any, width: int) -> Shard:
    if (rows := check_block(block, width, type(estimator).__name__)) is None:
        return Shard(None)
    return Shard(clone(estimator).fit(rows, ids=ids, labels=labels), _checksum(rows, ids, labels))


def _checksum(rows: Any, ids: Any, labels: Any) -> int:
    value, run = checksum(rows), check_keys(ids, labels, len(rows))
    if run.ids is not None:
        value = zlib.crc32(run.ids.data, value)
    if (own := run.labels) is not None:
        for array in own.integers, own.starts, own.rows:
            value = zlib.crc32(array.data, value)
        value = zlib.crc32(ascii(own.strings.tolist()).encode(), value)
    return value


def pack(pieces: list[Any]) -> np.ndarray:
    """Return a shard's pieces of a filter, at one bit for each row."""
    return np.packbits(np.concatenate([on_host(piece) for piece in pieces]))
