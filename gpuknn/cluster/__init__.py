"""k-means, under the same path as in scikit-learn."""

from ._kmeans import KMeans
from ._plusplus import kmeans_plusplus

__all__ = ["KMeans", "kmeans_plusplus"]
