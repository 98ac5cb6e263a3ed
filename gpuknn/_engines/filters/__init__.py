"""The rows that a search may return."""

from . import cpu, gpu
from .ops import Subset, make_subset
