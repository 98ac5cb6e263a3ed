"""Predictions from neighbours."""

from . import cpu, gpu
from .ops import Voters, any_weightless, average_targets, class_shares, distinct_labels, vote
from .predictions import collect, place_voters, search_voters
