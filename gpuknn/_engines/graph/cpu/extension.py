"""The compiled loops. An unbuilt clone imports without them, and lacks only a graph."""

from __future__ import annotations

from typing import NoReturn

__all__ = ["native"]


class _Missing:
    def __init__(self, cause: ImportError) -> None:
        self._cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools probe every global for such names.
            raise AttributeError(name)
        raise RuntimeError(
            "A graph index on the CPU needs gpuknn's CPU extension, which is not built. "
            "Install the package with pip, or run `make build` in a clone."
        ) from self._cause


try:
    from . import _loops as native
except ImportError as error:
    native = _Missing(error)  # type: ignore[assignment]
