"""Graphs on the CPU."""

from . import edges, search
