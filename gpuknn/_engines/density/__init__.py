"""Density clustering and silhouettes, on a GPU. On the CPU, scikit-learn does this work."""

from .gpu import dbscan, medoid, silhouettes, spanning_tree
from .hierarchy import Selection, flat_clusters, linkage_of, single_linkage, with_outliers
