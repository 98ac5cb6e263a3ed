"""Lets threads share an estimator: each call sees it before an update or after it.

An update works on a copy of the estimator's ``__dict__``, which then takes the place of the old one
in a single step. Any other call runs on a view of the ``__dict__`` that it began with, and waits
for nothing. What it caches there is kept until the next update.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import report
from .config import get_setting
from .memory_limit import charging

_UPDATES = frozenset(
    {"add", "fit", "fit_predict", "fit_transform", "partial_fit", "remove", "set_params", "tune"}
)

_turns: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
"""The lock of each estimator that is being updated, by its ``id``."""
_turns_lock = threading.Lock()


class AtomicMixin:
    """Wraps the public methods and properties of gpuknn's subclasses, and their pickling.

    A method that changes the model must be named in ``_UPDATES``. Other people's subclasses inherit
    the wrappers, and their own methods are left as they are. The wrappers also name the estimator
    that ``memory_limit`` charges.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _is_ours(cls):
            return
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            function = member.fget if isinstance(member, property) else member
            if not inspect.isfunction(function) or hasattr(function, "_is_atomic"):
                continue
            is_public = not name.startswith("_") and _is_ours(function)
            if is_public or name in _UPDATES or name == "__getstate__":
                new = atomic(function, name)
                setattr(cls, name, member.getter(new) if isinstance(member, property) else new)


def atomic(method: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Wrap one method. Use it under a descriptor such as ``available_if``, which hides that."""
    name = name or method.__name__
    wrap = _as_update if name in _UPDATES else _on_copy if name == "__getstate__" else _as_query
    wrapper = functools.update_wrapper(wrap(method), method)
    vars(wrapper)["_is_atomic"] = True
    return wrapper


def _is_ours(definition: Any) -> bool:
    return bool(definition.__module__.partition(".")[0] == "gpuknn")


def _view(estimator: Any, state: dict[str, Any]) -> Any:
    view = object.__new__(type(estimator))
    view.__dict__ = state
    return view


def _as_query(method: Callable[..., Any]) -> Callable[..., Any]:
    def query(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = _view(self, self.__dict__)
        if get_setting("memory_limit") is None and not report.is_on:
            result = method(view, *args, **kwargs)
        else:
            with charging(self), report.reported(method.__name__, self):
                result = method(view, *args, **kwargs)
        return self if result is view else result

    return query


def _on_copy(method: Callable[[Any], Any]) -> Callable[..., Any]:
    """For a method that iterates over the attributes, to which a query may add."""
    return _as_query(lambda self: method(_view(self, self.__dict__.copy())))


def _as_update(method: Callable[..., Any]) -> Callable[..., Any]:
    def update(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _turns_lock:
            turn = _turns.setdefault(id(self), threading.RLock())
        with turn, charging(self), report.reported(method.__name__, self):
            before = self.__dict__.copy()
            draft = _view(self, before.copy())
            result = method(draft, *args, **kwargs)
            self.__dict__ = draft.__dict__ | _assigned_since(before, self.__dict__.copy())
        return self if result is draft else result

    return update


def _assigned_since(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters, and the user's own attributes, that were set during an update."""
    return {
        name: value
        for name, value in now.items()
        if (name not in before or value is not before[name]) and name == name.strip("_")
    }


def _after_fork() -> None:
    """The threads that held these locks are gone."""
    global _turns_lock
    _turns_lock = threading.Lock()
    _turns.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
