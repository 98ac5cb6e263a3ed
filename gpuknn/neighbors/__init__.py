"""Neighbour search, under the same path as in scikit-learn."""

from ._cagra import CAGRAIndex
from ._classification import KNeighborsClassifier
from ._graph import kneighbors_graph, radius_neighbors_graph
from ._ivf_flat import IVFFlatIndex
from ._ivf_pq import IVFPQIndex
from ._ivf_rabitq import IVFRaBitQIndex
from ._lof import LocalOutlierFactor
from ._radius_votes import RadiusNeighborsClassifier, RadiusNeighborsRegressor
from ._ragged import RaggedArray
from ._regression import KNeighborsRegressor
from ._transformer import KNeighborsTransformer, RadiusNeighborsTransformer
from ._unsupervised import NearestNeighbors

__all__ = [
    "CAGRAIndex",
    "IVFFlatIndex",
    "IVFPQIndex",
    "IVFRaBitQIndex",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "RaggedArray",
    "kneighbors_graph",
    "radius_neighbors_graph",
]
