import numpy as np

FORMULAS: dict[str, int]

def embed_rows(
    rows: np.ndarray, centre: np.ndarray, scale: float, largest: float, out: np.ndarray
) -> None:
    """Write ``[b, |b|^2, 1]`` for ``b = (row - centre) * scale``. Over ``largest``, it is NaN."""

def measure_pairs(
    queries: np.ndarray,
    rows: np.ndarray,
    query_ids: np.ndarray,
    row_ids: np.ndarray,
    metric: str,
    out: np.ndarray,
) -> bool:
    """Write the distances, with NaN for pairs that need rescaling, and return whether any does."""
