"""k-means and nearest-neighbour search over the workers of a Dask cluster: see doc/scaling.md."""

try:
    import dask.array  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gpuknn.dask needs dask and distributed ({error}). Install the 'dask' extra: "
        "pip install 'gpuknn[dask]'."
    ) from error

from .._core.files import publish
from ._kmeans import KMeans
from ._sharded import ShardedIndex

__all__ = ["KMeans", "ShardedIndex"]

publish(__name__)
