"""Distance matrices, under the same path as in scikit-learn."""

from ._pairwise import pairwise_distances

__all__ = ["pairwise_distances"]
