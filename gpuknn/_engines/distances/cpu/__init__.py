"""Distances on the CPU."""

from . import matrix
from .direct import fill_directly, paired_directly
from .paired import (
    distances_to_centres,
    distances_to_row,
    paired_distances,
    split_exponents,
    unit_vectors,
)
from .screens import (
    FLOAT32_MAX_WIDTH,
    NORMED_METRICS,
    Frame,
    Screen,
    choose_frame,
    fastest_screen,
    final_error,
    gamma,
    median_row,
    returned_range,
    sample_rows,
    scores_in_place,
    squared_norms,
    tightest_screen,
    underflow,
)
