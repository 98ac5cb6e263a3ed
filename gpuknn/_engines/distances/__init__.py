"""Distance matrices, and the definition of each metric."""

from . import cpu, gpu, sparse_euclidean
from .matrix import distance_matrix
from .ops import pairwise
from .sparse_euclidean import far_offset, shifted
