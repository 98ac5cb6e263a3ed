"""Graphs on the GPU."""

from . import edges, search
