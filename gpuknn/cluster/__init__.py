"""k-means and density clustering, under the same path as in scikit-learn."""

from ._dbscan import DBSCAN
from ._hdbscan import HDBSCAN
from ._kmeans import KMeans
from ._minibatch import MiniBatchKMeans
from ._plusplus import kmeans_plusplus

__all__ = ["DBSCAN", "HDBSCAN", "KMeans", "MiniBatchKMeans", "kmeans_plusplus"]
