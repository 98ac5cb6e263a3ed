"""Saves and loads the estimators: the only classes that a file can name are listed here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ... import __version__
from ...cluster import KMeans, MiniBatchKMeans
from ...neighbors import (
    CAGRAIndex,
    IVFFlatIndex,
    IVFPQIndex,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
)
from ...neighbors._delegate import Delegate
from ...neighbors._fitted import FittedRows
from ...neighbors._fitted_graph import FittedGraph
from ...neighbors._fitted_lists import FittedLists
from ..base import parameters as rules
from . import check_estimators as checks
from . import delegated
from .archive import read_archive, write_archive
from .atomic import replacing
from .errors import CorruptedError, UnreadableError
from .fields import Fields
from .tree import Decoder, Encoder, NeedsCodeError, Record

_ESTIMATORS: dict[type, Callable[[Fields], None]] = {
    CAGRAIndex: checks.check_cagra,
    IVFFlatIndex: checks.check_ivf_flat,
    IVFPQIndex: checks.check_ivf_pq,
    KMeans: checks.check_kmeans,
    KNeighborsClassifier: checks.check_classifier,
    KNeighborsRegressor: checks.check_regressor,
    KNeighborsTransformer: checks.check_transformer,
    MiniBatchKMeans: checks.check_minibatch,
    NearestNeighbors: checks.check_nearest_neighbors,
}
_FITTED = {kind.__name__: kind for kind in (FittedGraph, FittedLists, FittedRows)}
"""The classes that keep a state of their own inside an estimator's. Files hold these names."""
_STATES: dict[type, Callable[[Any], Any]] = {
    kind: kind.__getstate__ for kind in (*_FITTED.values(), Delegate)
}


def save(estimator: Any, path: str) -> None:
    """See `SaveMixin.save`."""
    check_is_fitted(estimator)
    name, encoder = type(estimator).__name__, Encoder(_STATES)
    try:
        if type(estimator) not in _ESTIMATORS:
            raise NeedsCodeError("it is not one of gpuknn's own classes, but a subclass")
        parameters = estimator.get_params(deep=False)
        header: dict[str, Any] = {"class": name, "parameters": {}, "state": {}}
        for key, value in estimator.__getstate__().items():
            header["parameters" if key in parameters else "state"][key] = encoder.encode(value, key)
        _checked(header, encoder.arrays)  # A good file is never replaced by one that will not load.
    except NeedsCodeError as error:
        raise ValueError(
            f"This {name} cannot be saved, because {error}, and the file holds data but no code. "
            "Use pickle or joblib.dump instead."
        ) from None
    except CorruptedError as error:
        raise ValueError(f"This {name} cannot be saved, because {error}.") from None
    with replacing(path) as file:
        write_archive(file, header, encoder.arrays)
        if hasattr(estimator, "_fitted"):
            estimator._fitted.check_files()  # One may have changed while it was copied.


def load(path: str, device: str | None) -> Any:
    """See `gpuknn.load`."""
    rules.check_parameter("load", "device", device, rules.DEVICE, rules.NONE)
    header: dict[str, Any] = {}
    try:
        with open(path, "rb") as file:
            header, arrays = read_archive(file)
        estimator, state = _checked(header, arrays)
        estimator.__setstate__(_revived(state))
    except UnreadableError as error:
        raise ValueError(f"{path!r} {error}.") from None
    except CorruptedError as error:
        problem, version = "is corrupted", header.get("version")
        if isinstance(version, str) and version != __version__:
            problem += f", or uses something newer than gpuknn {__version__} ({version} saved it)"
        raise ValueError(f"{path!r} {problem}: {error}.") from None
    return estimator if device is None else estimator.set_params(device=device)


def _checked(
    header: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> tuple[Any, dict[str, Any]]:
    """Return an unfitted estimator and its state, once all that the header describes is checked."""
    fields, decoder = Fields(header), Decoder(arrays)
    classes = {kind.__name__: kind for kind in _ESTIMATORS}
    kind = classes[fields.choice("class", classes)]
    estimator = _construct(kind, decoder.decode(fields.unchecked("parameters"), "parameters"))
    state = decoder.decode(fields.unchecked("state"), "state")
    with Fields(state, "state") as attributes:
        _ESTIMATORS[kind](attributes)
        # No search reads the other public attributes, such as labels_ or a user's own notes.
        for key in attributes.unread():
            if not key.startswith("_"):
                if hasattr(kind, key) or hasattr(estimator, key):
                    raise attributes.error(key, "would hide a method or a parameter")
                if isinstance(attributes.unchecked(key), Record):
                    raise attributes.error(key, "is no place for a fitted structure")
    return estimator, state


def _construct(kind: type, parameters: object) -> Any:
    """Parameters that a file is too old to have take their defaults."""
    with Fields(parameters, "parameters") as given:
        names = [name for name in inspect.signature(kind).parameters if name in given]
        estimator = kind(**{name: given.unchecked(name) for name in names})
    try:
        # An index has rules for its searches too.
        rules.check_parameters(estimator, estimator._rules | getattr(kind, "_search_rules", {}))
    except (rules.InvalidParameterError, OverflowError) as error:
        raise CorruptedError(f"a parameter is invalid: {str(error).rstrip('.')}") from None
    return estimator


def _revived(state: dict[str, Any]) -> dict[str, Any]:
    """Turn each `Record` in a checked state into its object, as unpickling would."""

    def revive(record: Record) -> Any:
        if record.name == Delegate.__name__:
            return delegated.refit(record.state)
        fitted: Any = object.__new__(_FITTED[record.name])
        fitted.__setstate__(_revived(record.state))
        return fitted

    return {key: revive(item) if isinstance(item, Record) else item for key, item in state.items()}
