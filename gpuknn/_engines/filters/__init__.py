"""The rows that a search may return, and what it calls them."""

from . import cpu, gpu
from .ops import Naming, Subset, drop_excluded, list_subset, make_subset, name_rows
