"""Graph indexes."""

from . import cpu, gpu
from .build import Recipe, build_graph, row_bytes_to_build
from .compression import candidates_for
from .entries import GraphParts
from .insertion import insert_rows
from .knn_graph import BuildAlgo, choose_build_algo
from .layers import group_size
from .ops import MAX_DEGREE, Beam, Compression, Graph, make_graph
from .tiers import first_room, graph_tier, max_beam_width, min_beam_width, widened_beam

__all__ = [
    "MAX_DEGREE",
    "Beam",
    "BuildAlgo",
    "Compression",
    "Graph",
    "GraphParts",
    "Recipe",
    "build_graph",
    "candidates_for",
    "choose_build_algo",
    "cpu",
    "first_room",
    "gpu",
    "graph_tier",
    "group_size",
    "insert_rows",
    "make_graph",
    "max_beam_width",
    "min_beam_width",
    "row_bytes_to_build",
    "widened_beam",
]
