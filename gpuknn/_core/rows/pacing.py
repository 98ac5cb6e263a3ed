"""Bounds the work of a batch of queries, from shapes alone.

Ctrl-C cannot stop an operation on a GPU, so there a batch takes an H100 at most `_GPU_SECONDS`. The
CPU backend can be stopped at any time: its batches are the steps of a progress bar, and are never
so small that they would leave threads idle.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..base.progress import track_rows
from ..base.types import Metric
from ..device.backend import Backend

FEW_QUERIES = 16
"""So many are never split, and pay nothing for a bound or a bar."""

_GPU_SECONDS = 0.3
# Values that an H100 scores in a second, each for one query.
_PRODUCT_RATE = 3e14
_DIRECT_RATE = 1e13
_INDEX_RATES = {"rows": _PRODUCT_RATE, "lists": 4e13, "graph": 3.3e12}
_MIN_PRODUCT_WIDTH = 128
"""Narrower rows take about as long."""
_MIN_DIRECT_WIDTH = 16
_MIN_INDEX_SECONDS = 1e-7
_TILE = 256

_CPU_PRODUCT_WORK, _CPU_PRODUCT_QUERIES = 2e11, 4096
_CPU_DIRECT_WORK, _CPU_DIRECT_QUERIES = 1e10, 256
_CPU_INDEX_QUERIES = 16384


def max_exact_queries(
    backend: Backend, shape: tuple[int, int], metric: Metric, *, by_product: bool = True
) -> int:
    """Return how many queries may be measured at once against all the rows of this shape.

    Without ``by_product``, even a metric that has that form is measured term by term.
    """
    n_rows, width = shape
    if (by_product and metric.has_product_form) or (metric.takes_bits and backend.name != "cpu"):
        work, rate = n_rows * max(width, _MIN_PRODUCT_WIDTH), _PRODUCT_RATE
        cpu_work, cpu_queries = _CPU_PRODUCT_WORK, _CPU_PRODUCT_QUERIES
    else:
        work, rate = n_rows * max(width, _MIN_DIRECT_WIDTH), _DIRECT_RATE
        cpu_work, cpu_queries = _CPU_DIRECT_WORK, _CPU_DIRECT_QUERIES
    if backend.name == "cpu":
        return max(int(cpu_work / work), cpu_queries)
    return _within_time(work / rate)


def max_index_queries(backend: Backend, kind: str, n_scored: int, width: int) -> int:
    """Likewise for an index, in which each query scores so many rows of its lists or its graph."""
    if backend.name == "cpu":
        return _CPU_INDEX_QUERIES
    work = n_scored * max(width, _MIN_PRODUCT_WIDTH)
    return _within_time(max(work / _INDEX_RATES[kind], _MIN_INDEX_SECONDS))


def _within_time(seconds_per_query: float) -> int:
    count = int(_GPU_SECONDS / seconds_per_query)
    return count - count % _TILE if count > _TILE else max(count, FEW_QUERIES)


def is_one_step(backend: Backend, count: int, size: int) -> bool:
    """Whether ``count`` queries, in batches of ``size``, leave a bar nothing to show."""
    return count <= size and (count <= FEW_QUERIES or backend.name != "cpu")


def paced(backend: Backend, count: int, size: int, name: str) -> Iterable[slice]:
    """Cut ``count`` queries into batches of ``size``, as a stage if they may take long."""
    if is_one_step(backend, count, size):
        return (slice(0, count),)
    return track_rows(count, size, name)
