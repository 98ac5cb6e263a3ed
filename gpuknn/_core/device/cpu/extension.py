"""What stands in for compiled loops, so that an unbuilt clone imports and can say what it lacks."""

from __future__ import annotations

from typing import NoReturn


class Missing:
    """Takes the place of an extension module that could not be imported."""

    def __init__(self, cause: ImportError) -> None:
        self._cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools probe every global for such names.
            raise AttributeError(name)
        raise RuntimeError(
            "This needs gpuknn's CPU extension, which is not built. Install the package with pip "
            "and leave the folder of its sources, or run `make build` there."
        ) from self._cause
