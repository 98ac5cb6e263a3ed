"""Distance matrices."""

from __future__ import annotations

from itertools import product

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from .._core.rows.interchange import on_host
from ..metrics import pairwise_distances
from .common import BOTH_LOOPS, Rng, cases, on_both, on_gpu


@cases(*product(["exact", "tf32"], [261, 1300]), under=BOTH_LOOPS)  # short tiles, and long ones
def products_and_repairs(rng: Rng, precision: str, n_rows: int) -> None:
    X = rng.normal(size=(n_rows, 50)).astype("f4")
    X[:40] = X[0] + 0.2 * X[:40]
    ours, theirs = on_both(lambda: pairwise_distances(X, precision=precision))
    assert_allclose(ours, theirs, rtol=1e-5 if precision == "exact" else 0.3)


@cases(
    ("manhattan", "f4"),
    *product(["manhattan", "braycurtis", "jensenshannon", "correlation"], ["f2", "f8"]),
)
def direct_matrices(rng: Rng, metric: str, dtype: str) -> None:
    X = rng.random((132, 37)).astype(dtype)
    ours = on_host(pairwise_distances(on_gpu(X)[:65, 1:], X[:, 1:], metric))
    theirs = pairwise_distances(X[:65, 1:], X[:, 1:], metric, device="cpu")
    assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@cases((200,), (20,))  # by the tensor cores, and directly
def booleans(rng: Rng, n_rows: int) -> None:
    X, Q = np.split(rng.random((n_rows + 3, 100)) < 0.5, [n_rows])
    ours = on_host(pairwise_distances(on_gpu(Q), on_gpu(X), "jaccard"))
    assert_array_equal(ours, pairwise_distances(Q, X, "jaccard", device="cpu"))
