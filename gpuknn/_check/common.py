"""The list of cases, and the data and comparisons that they share.

Checks raise for themselves, since ``python -O`` drops ``assert``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from .._core.base.config import config_context
from .._core.device.card import override
from .._core.device.select import select_backend
from ..cluster import KMeans
from ..neighbors import NearestNeighbors

Rng: TypeAlias = np.random.Generator
Forced: TypeAlias = dict[str, Any]
Check = TypeVar("Check", bound=Callable[..., None])
Result = TypeVar("Result")

_TENSOR_CORES: Forced = {"search": "screen", "nearest": "tensor"}
BOTH_LOOPS = _TENSOR_CORES, _TENSOR_CORES | {"tile_loop": "mma"}
"""Data this small would not reach the tensor cores by itself."""


class Case(NamedTuple):
    """A check with its arguments, and the choices that are forced on the planner meanwhile."""

    check: Callable[..., None]
    arguments: tuple[Any, ...]
    forced: Forced

    @property
    def subject(self) -> str:
        return self.check.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        forced = (f"{name}={value}" for name, value in self.forced.items())
        return f"{self.check.__name__}({', '.join([*map(str, self.arguments), *forced])})"

    def run(self) -> None:
        with config_context(device="cuda"), override(**self.forced):
            self.check(np.random.default_rng(0), *self.arguments)


CASES: list[Case] = []


def cases(*rows: tuple[Any, ...], under: Iterable[Forced] = ({},)) -> Callable[[Check], Check]:
    """Add a case for each row of arguments, ``under`` each set of overrides."""

    def register(check: Check) -> Check:
        CASES.extend(Case(check, row, forced) for forced in under for row in rows or [()])
        return check

    return register


def dataset(
    rng: Rng, n: int, width: int, n_queries: int = 100, rank: int = 6, dtype: Any = "float32"
) -> list[np.ndarray]:
    """Rows and held-out queries, near a subspace of this rank. Their lengths differ severalfold."""
    basis = rng.normal(size=(rank, width)) / np.sqrt(rank)
    rows = rng.normal(size=(n + n_queries, rank)) @ basis
    rows += 0.05 * rng.normal(size=rows.shape) + 0.5
    return np.split(rows.astype(dtype), [n])


def degrees(degree: int) -> dict[str, Any]:
    """The parameters of a graph of this degree. Small data is hard only for a thin graph."""
    return {"graph_degree": degree, "intermediate_graph_degree": 2 * degree}


def on_gpu(matrix: np.ndarray) -> Any:
    """Copy a matrix to the card, in its own type."""
    return select_backend("cuda").asarray(matrix, matrix.dtype)


def on_both(compute: Callable[[], Result]) -> tuple[Result, Result]:
    """Return the GPU's result and the CPU's."""
    ours = compute()
    with config_context(device="cpu"):
        return ours, compute()


def check_neighbors(X: np.ndarray, Q: np.ndarray | None, k: int, metric: str = "euclidean") -> None:
    ours, theirs = on_both(lambda: NearestNeighbors(k, metric=metric).fit(X).kneighbors(Q))
    assert_allclose(ours[0], theirs[0], rtol=1e-5, atol=1e-6)


def check_kmeans(X: np.ndarray, n_clusters: int) -> None:
    model, weights = KMeans(n_clusters, max_iter=2, random_state=0), np.arange(len(X)) % 3
    assert_array_equal(*on_both(lambda: model.fit(X, sample_weight=weights).labels_))
