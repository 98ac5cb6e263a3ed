"""k-means and nearest-neighbour search for scikit-learn users, on the GPU."""

from . import io, planning
from ._core.base.config import config_context, get_config, set_config
from ._core.files import answer_to_old_names, load, publish
from ._patch import load_ipython_extension as load_ipython_extension
from ._patch import patch_sklearn, unpatch_sklearn
from ._patch import unload_ipython_extension as unload_ipython_extension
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
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    RadiusNeighborsTransformer,
    RaggedArray,
    kneighbors_graph,
    radius_neighbors_graph,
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
    "LocalOutlierFactor",
    "MiniBatchKMeans",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "RaggedArray",
    "config_context",
    "get_config",
    "io",
    "kmeans_plusplus",
    "kneighbors_graph",
    "load",
    "pairwise_distances",
    "pairwise_distances_argmin",
    "pairwise_distances_argmin_min",
    "patch_sklearn",
    "planning",
    "radius_neighbors_graph",
    "set_config",
    "show_versions",
    "silhouette_samples",
    "silhouette_score",
    "unpatch_sklearn",
]

publish("gpuknn.cluster", "gpuknn.io", "gpuknn.metrics", "gpuknn.neighbors", "gpuknn.planning")
publish("gpuknn")
answer_to_old_names()
