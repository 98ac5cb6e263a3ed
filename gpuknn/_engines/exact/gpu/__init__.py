"""Exact search on the GPU."""

from . import answers, knn, radius, self_join
from .building import build
from .filtered import find_among
from .index import GpuIndex, choose_frame
from .regions import Leftovers
from .search import find_neighbors, search_directly
from .streaming import parts_of
