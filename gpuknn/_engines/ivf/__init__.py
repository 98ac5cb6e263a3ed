"""Inverted-file indexes."""

from . import cpu, gpu
from .code_errors import CodeErrors, measure_code_errors
from .filling import (
    DecodedRows,
    Store,
    choose_store,
    extend_lists,
    fill_lists,
    lists_over,
    min_candidates,
    restore_lists,
)
from .ops import Lists
from .tiers import BLUR, SCALAR_BLUR, list_tier, max_probes, widened_scan
