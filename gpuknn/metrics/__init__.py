"""Distance matrices, their minima and silhouettes, under the same path as in scikit-learn."""

from ._argmin import pairwise_distances_argmin, pairwise_distances_argmin_min
from ._pairwise import pairwise_distances
from ._silhouette import silhouette_samples, silhouette_score

__all__ = [
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "silhouette_samples",
    "silhouette_score",
]
