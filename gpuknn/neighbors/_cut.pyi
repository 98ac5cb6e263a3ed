import numpy as np

def cut(values: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Fill an array of objects with the views of ``values`` between successive int64 ``starts``."""
