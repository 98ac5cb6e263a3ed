"""Exact search, for the k nearest rows or within a radius."""

from . import cpu, gpu
from .ops import (
    ExactIndex,
    Within,
    count_within,
    drop_own_rows,
    knn,
    knn_among,
    knn_of_rows,
    look_up,
    merge_found,
    prepare_index,
    rows_within,
)
from .radius import join, radius_neighbors
from .search import (
    Search,
    answer_again,
    check_values,
    is_one_batch,
    kneighbors,
    max_knn_batch,
    max_queries_of,
    search_in_batches,
)
