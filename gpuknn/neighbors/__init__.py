"""Neighbour search, under the same path as in scikit-learn."""

from ._cagra import CAGRAIndex
from ._ivf_flat import IVFFlatIndex
from ._ivf_pq import IVFPQIndex
from ._unsupervised import NearestNeighbors

__all__ = ["CAGRAIndex", "IVFFlatIndex", "IVFPQIndex", "NearestNeighbors"]
