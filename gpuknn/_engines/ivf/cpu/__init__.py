"""Inverted files on the CPU."""

from . import lists
