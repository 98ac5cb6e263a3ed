"""Neighbour search, under the same path as in scikit-learn."""

from ._cagra import CAGRAIndex
from ._classification import KNeighborsClassifier
from ._ivf_flat import IVFFlatIndex
from ._ivf_pq import IVFPQIndex
from ._ivf_rabitq import IVFRaBitQIndex
from ._ragged import RaggedArray
from ._regression import KNeighborsRegressor
from ._transformer import KNeighborsTransformer
from ._unsupervised import NearestNeighbors

__all__ = [
    "CAGRAIndex",
    "IVFFlatIndex",
    "IVFPQIndex",
    "IVFRaBitQIndex",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RaggedArray",
]
