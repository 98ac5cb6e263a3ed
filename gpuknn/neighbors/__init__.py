"""Neighbour search, under the same path as in scikit-learn."""

from ._ivf_flat import IVFFlatIndex
from ._ivf_pq import IVFPQIndex
from ._unsupervised import NearestNeighbors

__all__ = ["IVFFlatIndex", "IVFPQIndex", "NearestNeighbors"]
