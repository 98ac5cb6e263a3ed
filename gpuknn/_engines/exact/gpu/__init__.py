"""Exact search on the GPU."""

from . import answers, knn, radius
from .filtered import find_among
from .index import build, choose_frame
from .regions import Leftovers
from .search import find_neighbors, search_directly
from .streaming import parts_of
