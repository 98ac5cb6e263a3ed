import numpy as np

def merge_edges(
    left: np.ndarray, right: np.ndarray, sizes: np.ndarray, above: np.ndarray
) -> None: ...
def condense(
    children: np.ndarray,
    heights: np.ndarray,
    sizes: np.ndarray,
    min_size: int,
    clusters: np.ndarray,
    levels: np.ndarray,
    firsts: np.ndarray,
    queue: np.ndarray,
) -> int: ...
