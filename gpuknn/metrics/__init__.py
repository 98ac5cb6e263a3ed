"""Distance matrices and their minima, under the same path as in scikit-learn."""

from ._argmin import pairwise_distances_argmin, pairwise_distances_argmin_min
from ._pairwise import pairwise_distances

__all__ = ["pairwise_distances", "pairwise_distances_argmin", "pairwise_distances_argmin_min"]
