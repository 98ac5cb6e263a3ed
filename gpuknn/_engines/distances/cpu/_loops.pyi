import numpy as np

FORMULAS: dict[str, int]

def measure_pairs(
    queries: np.ndarray,
    rows: np.ndarray,
    query_ids: np.ndarray,
    row_ids: np.ndarray,
    metric: str,
    out: np.ndarray,
) -> bool:
    """Write the distances, with NaN for pairs that need rescaling, and return whether any does."""
