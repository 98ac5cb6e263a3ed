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
