"""Inverted lists on the GPU."""

from .lists import GpuLists
