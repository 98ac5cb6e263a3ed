"""Density clustering and silhouettes on the GPU."""

from .cores import dbscan
from .forest import spanning_tree
from .sums import medoid, silhouettes
