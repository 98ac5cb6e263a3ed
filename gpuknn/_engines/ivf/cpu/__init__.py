"""Inverted files on the CPU."""

from . import lists

__all__ = ["lists"]
