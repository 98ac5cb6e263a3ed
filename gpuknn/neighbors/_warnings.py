"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(message: str) -> None:
    """Warn from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gpuknn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
