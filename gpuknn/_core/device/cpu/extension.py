"""The compiled loops. Everything but a graph works without them."""

from __future__ import annotations

from typing import NoReturn

__all__ = ["IS_BUILT", "native"]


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
    import gpuknn._core.device.cpu._native as native
except ImportError as error:
    native = _Missing(error)  # type: ignore[assignment]

IS_BUILT = not isinstance(native, _Missing)
