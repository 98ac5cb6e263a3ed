"""Inverted files on the CPU."""

from .lists import CpuLists
