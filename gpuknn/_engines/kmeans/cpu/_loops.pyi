import numpy as np

FEW_CENTRES: int
MIN_ROWS: int

def label_rows(
    products: np.ndarray, biases: np.ndarray, gaps: np.ndarray, labels: np.ndarray
) -> None:
    """Label each column with the centre whose product plus bias is lowest.

    It gets -1 instead unless the runner-up is beyond its gap, or the only one. None is beyond NaN.
    """

def multiply_few(rows: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """Write the first rows of ``(rows @ factors).T``, in float32, for `FEW_CENTRES` columns."""

def label_each_row(
    products: np.ndarray, biases: np.ndarray, gaps: np.ndarray, labels: np.ndarray
) -> None:
    """The same from the transposed products, in float32 and for two centres or more."""

def clip_savings(products: np.ndarray, biases: np.ndarray, slack: np.ndarray) -> None:
    """Subtract each candidate's bias and add each column's slack, stopping at 0. NaN stays."""

def add_up_rows(
    rows: np.ndarray,
    ids: np.ndarray,
    origin: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add ``weights[i] * (rows[ids[i]] - origin)``, and its size, to each of ``groups[i]``."""
