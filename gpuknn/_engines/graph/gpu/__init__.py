"""Graphs on the GPU."""

from . import edges, search

__all__ = ["edges", "search"]
