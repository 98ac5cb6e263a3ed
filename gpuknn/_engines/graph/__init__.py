"""Graph indexes."""

from . import cpu, gpu
from .build import build_graph
from .codebook import with_one_codebook
from .compression import candidates_for
from .entries import GraphParts
from .footprint import Footprint, Recipe
from .hnsw import write_hnswlib
from .insertion import insert_rows
from .knn_graph import BuildAlgo, choose_build_algo
from .layers import group_size
from .ops import MAX_DEGREE, MAX_ROWS, Beam, Compression, Graph, descend, make_graph
from .own_rows import own_rows_search
from .tiers import first_room, graph_tier, max_beam_width, min_beam_width, widened_beam
