"""Exact search in which each query has its own group of rows."""

from . import cpu, gpu
from .ops import NOWHERE, Members
from .search import GroupedSearch, Grouping, by_group
