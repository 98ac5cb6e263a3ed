import numpy as np

def beam_search(
    vectors: np.ndarray,
    metric: str,
    edges: np.ndarray,
    entries: np.ndarray,
    queries: np.ndarray,
    hidden: np.ndarray | None,
    itopk_size: int,
    search_width: int,
    out: np.ndarray,
    margin: tuple[float, int, int, float, float] | None = None,
    allowed: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    units: np.ndarray | None = None,
    starts: np.ndarray | None = None,
    head_size: int = 0,
) -> None:
    """Write the best rows of each float64 query's search, then -1s. Row numbers are int32.

    The ``vectors`` are of any type that rows are kept in. A query of bits has its bytes' values.

    A ``margin`` is a share, k, the most rows to keep, and the two `CONTRASTS`. It is measured from
    the rows with a nonzero byte in ``allowed``, or from any, and under inner product in each
    query's ``units``.
    ``sizes`` gets the number of rows that each beam ends with. A query begins at its row in
    ``starts``, or else at the entries. A ``head_size`` is as `Beam.n_followed`.
    """

def rank(
    vectors: np.ndarray,
    metric: str,
    candidates: np.ndarray,
    queries: np.ndarray,
    hidden: np.ndarray,
    out: np.ndarray,
) -> None:
    """Like `beam_search`, but each query meets only its own distinct ``candidates``."""

def reach(edges: np.ndarray, entries: np.ndarray, out: np.ndarray) -> None:
    """Set the byte of each row that a path from an entry leads to."""

def count_detours(neighbors: np.ndarray, first: int, out: np.ndarray) -> None:
    """Write the uint16 number of detours of each edge, for the rows from ``first`` on."""
