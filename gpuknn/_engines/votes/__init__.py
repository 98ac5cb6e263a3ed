"""Predictions from neighbours."""

from . import cpu, gpu
from .near_ties import certain_batches, certain_voters
from .ops import (
    Voters,
    any_weightless,
    average_targets,
    class_shares,
    distinct_labels,
    measure_localities,
    score_outliers,
    vote,
)
from .predictions import collect, place_voters, search_voters, voters_within
