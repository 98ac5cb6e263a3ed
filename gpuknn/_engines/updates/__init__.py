"""Rows that are added to a searchable structure, or removed from it."""

from .changes import MAX_DEAD, Changes, Slots, Tail
from .search import Effort, Search, check_values, exact_is_cheaper, search_allowed
