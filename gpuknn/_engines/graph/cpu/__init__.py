"""Graphs on the CPU."""

from . import edges, search

__all__ = ["edges", "search"]
