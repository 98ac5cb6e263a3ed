"""k-means and nearest-neighbour search for scikit-learn users, on the GPU."""

from . import io, planning
from ._core.base.config import config_context, get_config, set_config
from ._core.files import answer_to_old_names, load, publish
from ._show_versions import show_versions
from ._version import __version__ as __version__
from .cluster import DBSCAN, HDBSCAN, KMeans, MiniBatchKMeans, kmeans_plusplus
from .metrics import (
    pairwise_distances,
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
    silhouette_samples,
    silhouette_score,
)
from .neighbors import (
    CAGRAIndex,
    IVFFlatIndex,
    IVFPQIndex,
    IVFRaBitQIndex,
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RaggedArray,
)

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "CAGRAIndex",
    "IVFFlatIndex",
    "IVFPQIndex",
    "IVFRaBitQIndex",
    "KMeans",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "MiniBatchKMeans",
    "NearestNeighbors",
    "RaggedArray",
    "config_context",
    "get_config",
    "io",
    "kmeans_plusplus",
    "load",
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "planning",
    "set_config",
    "show_versions",
    "silhouette_samples",
    "silhouette_score",
]

publish("gpuknn.cluster", "gpuknn.io", "gpuknn.metrics", "gpuknn.neighbors", "gpuknn.planning")
publish("gpuknn")
answer_to_old_names()
