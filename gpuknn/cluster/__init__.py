"""k-means, under the same path as in scikit-learn."""

from ._kmeans import KMeans
from ._minibatch import MiniBatchKMeans
from ._plusplus import kmeans_plusplus

__all__ = ["KMeans", "MiniBatchKMeans", "kmeans_plusplus"]
