"""Quantisers, which stand for rows by short codes."""

from . import cpu, gpu
from .mixing import GROUP, ROUNDS
from .ops import make_coder, project_rows
from .product import ProductCodec
from .scalar import ScalarCodec
from .space import choose_space, features_of, rows_of
from .training import Layout, train_quantiser, training_rows, usual_lists, usual_parts
from .types import Codes, Quantiser, Space
