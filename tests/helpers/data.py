"""Ordinary rows, for each metric and in each layout."""

import numpy as np

from tests.helpers.oracle import DISTRIBUTION_METRICS


def normal(rng, n, width, dtype=np.float32):
    return rng.normal(size=(n, width)).astype(dtype)


def options(metric):
    return {"p": 3} if metric == "minkowski" else {}


def sample(rng, n, width, metric, dtype="float32"):
    """Rows that the metric takes, with zeros and equal values among their features."""
    if metric == "haversine":
        return (rng.uniform(-1, 1, (n, 2)) * [np.pi / 2, np.pi]).astype(dtype)
    data = 2 * rng.normal(size=(n, width))
    data = np.where(rng.random((n, width)) < 0.4, np.trunc(data), data)
    return (np.abs(data) if metric in DISTRIBUTION_METRICS else data).astype(dtype)


def sample_with_special_rows(rng, n, width, metric, dtype):
    data = sample(rng, n, width, metric, dtype)
    data[[0, -2]], data[1], data[-1], data[3] = 0, 0.1, 0.7, data[2]
    return data


def misaligned(A):
    result = np.empty(A.nbytes + 1, np.uint8)[1:].view(A.dtype).reshape(A.shape)
    result[...] = A
    return result


LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other row": lambda A: np.repeat(A, 2, axis=0)[::2],
    "every other column": lambda A: np.repeat(A, 2, axis=1)[:, ::2],
    "reversed": lambda A: A[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": misaligned,
}
