"""Nearest-neighbour search for scikit-learn users, on the GPU."""

from ._config import config_context, get_config, set_config
from ._show_versions import show_versions
from .metrics import pairwise_distances
from .neighbors import NearestNeighbors

__version__ = "0.1.0"

__all__ = [
    "NearestNeighbors",
    "config_context",
    "get_config",
    "pairwise_distances",
    "set_config",
    "show_versions",
]
