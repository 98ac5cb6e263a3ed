"""Saves, loads and pickles an estimator by its schema."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..._version import __version__
from ..base import parameters as rules
from ..base.threads import AtomicMixin
from ..rows.interchange import on_host
from . import format1, schema
from .archive import FORMAT, read_archive, write_archive
from .errors import CorruptedError, UnreadableError
from .schema import CHECKED, Array, Choice, Derived, Instance, Integer, Let, Record, Schema
from .streams import Readable, Writable, name_of, reading, writing
from .tree import Decoder, Encoder, NeedsCodeError

StrPath: TypeAlias = str | os.PathLike[str]

_STORED = "__gpuknn__"
"""The key, among a pickle's attributes, of the format and the schema's fields."""
_ESTIMATORS: dict[str, type] = {}
"""The only classes that a file can name."""
_STRINGS = {"hold strings": lambda names, _: all(isinstance(name, str) for name in names)}
_OUTPUT = {
    "be what set_output keeps": lambda config, _: all(
        key == "transform" and isinstance(value, str) for key, value in config.items()
    )
}


def publish(*modules: str) -> None:
    """Have pickles know each module's exports by its name, and let files name its estimators."""
    for module in modules:
        for name in sys.modules[module].__all__:
            export = getattr(sys.modules[module], name)
            if callable(export) and "._" in export.__module__:
                export._module_source, export.__module__ = export.__module__, module
            if isinstance(export, type) and issubclass(export, SaveMixin):
                _ESTIMATORS.setdefault(name, export)  # Dask's KMeans is saved as the local one.


class SaveMixin(AtomicMixin):
    """Gives an estimator `save` and pickles, which see it whole while other threads update it."""

    _schema: ClassVar[Schema] = {
        "n_features_in_": Integer(1),
        "feature_names_in_": Array([object], ("n_features_in_",), optional=True, must=_STRINGS),
        "output": Instance(dict, attr="_sklearn_output_config", optional=True, must=_OUTPUT),
    }
    """What `fit` sets. An attribute that is None is not restored, so the class must have it."""

    def save(self, path: StrPath | Writable) -> None:
        """Write the fitted estimator to one file, which `gpuknn.load` opens on any machine.

        The file holds the parameters, the fitted state and checksums, and no code. At a path, it
        replaces an older file only once it is complete, so a failure leaves that one whole.

        Parameters
        ----------
        path : str, path-like or binary file object
            The file's name, which is used as it is. Its folder must exist. A file object need not
            seek: it is written from its position, flushed and left open.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or needs code to be restored: it is of a subclass, or a
            parameter is a function. Those can be pickled.
        TypeError
            If a file object is in text mode.
        OSError
            If the file cannot be written.
        """
        check_is_fitted(self)
        name, encoder = type(self).__name__, Encoder()
        try:
            if _ESTIMATORS.get(name) is not type(self):
                raise NeedsCodeError("it is not one of gpuknn's own classes, but a subclass")
            others, names = self.__getstate__(), inspect.signature(type(self)).parameters
            sections = {
                "parameters": {key: others.pop(key) for key in names},
                "state": others.pop(_STORED)["state"],
                "attributes": others,
            }
            header: dict[str, Any] = {"format": FORMAT, "class": name}
            for section, values in sections.items():
                header[section] = {key: encoder.encode(item, key) for key, item in values.items()}
            _read(header, encoder.arrays)  # No good file is replaced by one that will not load.
        except NeedsCodeError as error:
            raise ValueError(
                f"This {name} cannot be saved, because {error}, and the file holds data but no "
                "code. Use pickle or joblib.dump instead."
            ) from None
        except CorruptedError as error:
            raise ValueError(f"This {name} cannot be saved, because {error}.") from None
        with writing(path) as file:
            write_archive(file, header, encoder.arrays)
            self._check_files()  # One may have changed while it was copied.

    def _check_files(self) -> None:
        """Raise RuntimeError if a file that the model maps has changed."""

    def _restored(self, state: object, scope: schema.Scope) -> dict[str, Any]:
        attributes = Record(dict, self._schema).load(state, scope, "state")
        return {name: value for name, value in attributes.items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        """The parameters, and attributes that the schema does not know, stay as they are."""
        others, state = dict(super().__getstate__()), {}  # type: ignore[call-overload]
        for name, field in _attributes(self._schema).items():
            if others.pop(field.attr or name, None) is not None and not isinstance(field, Derived):
                state[name] = field.dump(field.of(self, name), on_host)
        return others | {_STORED: {"format": FORMAT, "state": state}}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        others = dict(pickled)
        if (stored := others.pop(_STORED, None)) is None:
            state, others = format1.upgrade(others, others, self._schema)
        elif stored["format"] > FORMAT:
            raise ValueError(
                f"This model was pickled in format {stored['format']} by a newer gpuknn; this "
                f"version reads formats up to {FORMAT}. Upgrade gpuknn to open it."
            )
        else:
            state = stored["state"]
        super().__setstate__(others | self._restored(state, schema.TRUSTED))  # type: ignore[misc]


def load(path: StrPath | Readable, *, device: str | None = None) -> Any:
    """Open a file that an estimator's ``save`` wrote.

    Nothing is rebuilt, no code from the file runs, and no GPU is touched: the model goes to its
    device at the first query. Its fitted arrays are NumPy's.

    Parameters
    ----------
    path : str, path-like or binary file object
        The file. A file object is left open. One that cannot seek is first copied, to a temporary
        file if it is large.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default=None
        Replaces the estimator's ``device`` parameter. One that was made with ``"cuda"`` goes on
        insisting on a GPU, so give ``"auto"`` or ``"cpu"`` to use it on a machine without one.

    Returns
    -------
    estimator : object
        Fitted, and of the class that was saved.

    Raises
    ------
    ValueError
        If the file is truncated, corrupted, from a newer gpuknn, or not gpuknn's at all. The
        message says which.
    TypeError
        If a file object is in text mode.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import gpuknn
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.gpuknn")
    ...     gpuknn.NearestNeighbors(n_neighbors=1).fit([[0, 0], [3, 4]]).save(path)
    ...     model = gpuknn.load(path)
    >>> model.kneighbors([[3, 3]])
    (array([[1.]]), array([[1]]))
    """
    rules.check_parameter("load", "device", device, rules.DEVICE, rules.NONE)
    header: dict[str, Any] = {}
    try:
        with reading(path) as file:
            header, arrays = read_archive(file)
        estimator = _read(header, arrays)
    except UnreadableError as error:
        raise ValueError(f"{name_of(path)} {error}.") from None
    except CorruptedError as error:
        problem, version = "is corrupted", header.get("version")
        if isinstance(version, str) and version != __version__:
            problem += f", or uses something newer than gpuknn {__version__} ({version} saved it)"
        raise ValueError(f"{name_of(path)} {problem}: {error}.") from None
    return estimator if device is None else estimator.set_params(device=device)


def _read(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Any:
    """Return the estimator that a header describes, once all of that is checked."""
    is_old = header["format"] == 1
    decoder = Decoder(arrays, format1.KINDS if is_old else {})

    def section(name: str) -> dict[str, Any]:
        values: dict[str, Any] = decoder.decode(header.get(name), name)
        if problem := Record(dict, {}).problem(values, CHECKED):
            raise CorruptedError(f"{name} {problem}")
        return values

    kind = _ESTIMATORS[Choice(sorted(_ESTIMATORS)).load(header.get("class"), CHECKED, "class")]
    estimator, state = _construct(kind, section("parameters")), section("state")
    if is_old:
        try:
            state, others = format1.upgrade(state, vars(estimator), estimator._schema)
        except (LookupError, TypeError, ValueError) as error:
            raise CorruptedError(f"its state is not one of format 1 ({error!r})") from None
    else:
        others = section("attributes")
    fitted = estimator._restored(state, CHECKED)
    own = {field.attr or name for name, field in _attributes(estimator._schema).items()}
    for name in others:  # These are a user's own notes, which no search reads.
        if name.startswith("_"):
            raise CorruptedError(f"attributes.{name} is unknown to this version of gpuknn")
        if hasattr(kind, name) or hasattr(estimator, name) or name in own:
            raise CorruptedError(f"attributes.{name} would hide a method, a parameter or a field")
    vars(estimator).update(others | fitted)
    return estimator


def _attributes(fields: Schema) -> Schema:
    return {name: field for name, field in fields.items() if not isinstance(field, Let)}


def _construct(kind: type, parameters: dict[str, Any]) -> Any:
    """Parameters that a file is too old to have take their defaults."""
    if unknown := parameters.keys() - inspect.signature(kind).parameters.keys():
        raise CorruptedError(f"parameters.{min(unknown)} is unknown to this version of gpuknn")
    estimator = kind(**parameters)
    try:
        # An index has rules for its searches too.
        rules.check_parameters(estimator, estimator._rules | getattr(kind, "_search_rules", {}))
    except (rules.InvalidParameterError, OverflowError) as error:
        raise CorruptedError(f"a parameter is invalid: {str(error).rstrip('.')}") from None
    return estimator
