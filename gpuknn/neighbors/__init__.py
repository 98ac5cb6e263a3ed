"""Neighbour search, under the same path as in scikit-learn."""

from ._unsupervised import NearestNeighbors

__all__ = ["NearestNeighbors"]
