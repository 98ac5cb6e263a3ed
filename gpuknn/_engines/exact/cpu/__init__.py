"""Exact search on the CPU."""

from . import answers, index
from .block import search
from .scans import Scan
