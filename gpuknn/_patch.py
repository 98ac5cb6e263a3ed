"""Puts gpuknn's classes and functions in the place of scikit-learn's, and takes them out again.

Every name that one of `_PACKAGES` exports and scikit-learn's package has too is replaced, except
within the modules that define them. Pickles know a class by that module, and what gpuknn delegates
to must stay scikit-learn's throughout. gpuknn's modules bind the originals on import.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import sklearn.cluster
import sklearn.metrics
import sklearn.neighbors
from joblib.parallel import BatchedCalls

from . import cluster, metrics, neighbors
from ._core.base import config, report
from ._core.base import parameters as rules

_PACKAGES = {sklearn.cluster: cluster, sklearn.metrics: metrics, sklearn.neighbors: neighbors}
_SHORTHANDS = {sklearn.cluster: ["dbscan", "k_means"]}
"""Functions that fit a class which stays in their module."""
_USERS = ("sklearn.", "imblearn.")
"""The libraries whose modules are patched even if they have already imported a name."""


class _Swap(NamedTuple):
    package: str
    theirs: Any
    ours: Any


def _all_swaps() -> dict[str, _Swap]:
    swaps = {
        name: _Swap(theirs.__name__, getattr(theirs, name), getattr(ours, name))
        for theirs, ours in _PACKAGES.items()
        for name in ours.__all__
        if hasattr(theirs, name)
    }
    replacements = {name: swap.ours for name, swap in swaps.items()}
    for package, names in _SHORTHANDS.items():
        for name in names:
            source = inspect.unwrap(theirs := getattr(package, name))
            namespace = source.__globals__ | replacements
            ours = FunctionType(source.__code__, namespace, name, source.__defaults__)
            ours.__kwdefaults__, ours.__module__ = source.__kwdefaults__, package.__name__
            swaps[name] = _Swap(package.__name__, theirs, ours)
    return swaps


def _reporting(swap: _Swap) -> Any:
    """Return what takes the place under ``verbose``. An estimator reports its own calls."""
    if isinstance(swap.ours, type):
        return swap.ours

    @functools.wraps(swap.ours)
    def function(*args: Any, **kwargs: Any) -> Any:
        with report.reported(swap.ours.__name__):
            return swap.ours(*args, **kwargs)

    function.__module__ = swap.package  # where a pickle finds it
    return function


SWAPS = _all_swaps()
_REPORTING = {name: _reporting(swap) for name, swap in SWAPS.items()}
_THEIR_CLASSES = {ours: theirs for _, theirs, ours in SWAPS.values() if isinstance(ours, type)}
_SPARED = {swap.theirs.__module__ for swap in SWAPS.values()} | {"sklearn.cluster._optics"}
"""OPTICS searches for one row at a time, and orders rows by the last bits of their distances."""
_earlier_modules: set[str] | None = None
"""While patched, the modules that had been imported before."""


class _StandIn(ABCMeta):
    """Makes a model from before the patch, or from a pickle, an instance of what has its name."""

    def __instancecheck__(cls, instance: object) -> bool:
        kind = type(instance)
        return _THEIR_CLASSES.get(cls) in kind.__mro__ or super().__instancecheck__(instance)


class _Facade(ModuleType):
    """For a spared module that is public: importers get ours, and its own code keeps theirs."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return _replacement(name) if name in SWAPS and value is SWAPS[name].theirs else value


def _replacement(name: str) -> Any:
    return _REPORTING[name] if report.is_on else SWAPS[name].ours


def patch_sklearn(*, verbose: bool = False) -> None:
    """Put gpuknn's classes and functions in the place of scikit-learn's, in this process.

    scikit-learn's own estimators and imbalanced-learn's then use them too, and so do joblib's
    workers. A name that other code has already imported from scikit-learn stays as it is.

    Parameters
    ----------
    verbose : bool, default=False
        Whether to print, on standard error, where each call ran, and why if not on a GPU. A line
        of code is reported once for each outcome. Patch again to change this.

    Examples
    --------
    >>> import gpuknn
    >>> gpuknn.patch_sklearn()
    >>> from sklearn.cluster import KMeans
    >>> KMeans is gpuknn.KMeans
    True
    >>> gpuknn.unpatch_sklearn()
    """
    rules.check_parameter("patch_sklearn", "verbose", verbose, rules.BOOL)
    report.printed.clear()
    _patch(bool(verbose))


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`, if it is in force. Models that were made meanwhile go on working."""
    global _earlier_modules
    if _earlier_modules is None:
        return
    _install(lambda name: SWAPS[name].theirs)
    sklearn.metrics.pairwise.__class__ = ModuleType
    for module in _modules_among(sys.modules.keys() - _earlier_modules):
        _restore_constraints(module)
    for kind in _THEIR_CLASSES:
        kind.__class__ = ABCMeta
    del copyreg.dispatch_table[BatchedCalls]
    _earlier_modules, report.is_on, config.is_patched = None, False, False


def _patch(verbose: bool) -> bool:
    """Return whether it was not patched before."""
    global _earlier_modules
    if is_first := _earlier_modules is None:
        _earlier_modules = set(sys.modules)
    report.is_on, config.is_patched = verbose, True
    _install(_replacement)
    sklearn.metrics.pairwise.__class__ = _Facade
    for kind in _THEIR_CLASSES:
        kind.__class__ = _StandIn
    copyreg.pickle(BatchedCalls, _reduce_batch)
    return is_first


def _modules_among(names: Iterable[str]) -> Iterator[ModuleType]:
    modules = (sys.modules.get(name) for name in names if name.startswith(_USERS))
    return (module for module in modules if isinstance(module, ModuleType))


def _install(wanted: Callable[[str], Any]) -> None:
    for module in _modules_among(sys.modules.keys() - _SPARED):
        for name in SWAPS.keys() & (namespace := vars(module)).keys():
            _, theirs, ours = SWAPS[name]
            if any(namespace[name] is known for known in (theirs, ours, _REPORTING[name])):
                namespace[name] = wanted(name)


def _restore_constraints(module: ModuleType) -> None:
    """A module that was imported under the patch may list our classes as a parameter's types."""
    for value in list(vars(module).values()):
        if isinstance(value, type | FunctionType):
            for name in "_parameter_constraints", "_skl_parameter_constraints":
                for options in vars(value).get(name, {}).values():
                    if isinstance(options, list):
                        options[:] = (
                            _THEIR_CLASSES.get(each, each) if isinstance(each, type) else each
                            for each in options
                        )


def _reduce_batch(batch: Any) -> Any:
    """Pickle joblib's tasks so that a worker is patched before it imports what they name."""
    return _PatchedBatch, (_Patching(report.is_on), *batch.__reduce__())


class _Patching(NamedTuple):
    verbose: bool

    def __reduce__(self) -> Any:
        return _patch, (self.verbose,)


class _PatchedBatch:
    """Leaves a worker as it was, since joblib keeps it for later tasks."""

    def __init__(self, was_unpatched: bool, build: Callable[..., Any], arguments: Any) -> None:
        self._was_unpatched, self._batch = was_unpatched, build(*arguments)

    def __call__(self) -> Any:
        try:
            return self._batch()
        finally:
            if self._was_unpatched:
                unpatch_sklearn()


def load_ipython_extension(ipython: object) -> None:
    """Serve ``%load_ext gpuknn``."""
    patch_sklearn(verbose=report.is_on)


def unload_ipython_extension(ipython: object) -> None:
    """Serve ``%unload_ext gpuknn``."""
    unpatch_sklearn()
