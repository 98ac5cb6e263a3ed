import numpy as np

LANES: int
WORD_BITS: int
PANEL_ROWS: int

def list_minima(scores: np.ndarray, margins: np.ndarray, k: int, best: np.ndarray) -> int:
    """Take each query's lowest score in each of some interleaved groups, and add its margin.

    Those below its ``k``-th entry in ``best`` are listed after that, and then infinities. There is
    a group for each such place. Returns the length of the longest list. NaN is passed over.
    """

def find_passing(
    scores: np.ndarray,
    limits: np.ndarray,
    query: int,
    queries: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> tuple[int, int]:
    """List the scores that are not above their query's limit, from this ``query`` on.

    Stops when the next query's might not fit, and returns that query and the number listed.
    """

def sweep(
    panels: np.ndarray,
    n_points: int,
    queries: np.ndarray,
    power: float,
    limit: float,
    counts: np.ndarray,
    rows: np.ndarray,
) -> tuple[int, int]:
    """Count and list each query's points whose length, squared if ``power`` is 2, is in the limit.

    ``panels[i, bit, :, lane]`` is point ``i * PANEL_ROWS + lane * WORD_BITS + bit``. Stops when the
    next query's might not fit, and returns the numbers of queries done and of points listed.
    """

def sort_pairs(queries: np.ndarray, rows: np.ndarray, values: np.ndarray, k: int) -> int:
    """Move each query's first ``k`` by (value, row) to the front, in order, and count them."""

def multiply_bytes(rows: np.ndarray, query: np.ndarray, out: np.ndarray) -> None:
    """Write the products of int8 rows and an int16 query. The sums must fit an int32."""
