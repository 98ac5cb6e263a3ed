"""Finds the most similar 8 x 8 patches in two photographs, and checks them against scikit-learn.

The photographs ship with scikit-learn, which needs Pillow to read them.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import sklearn.neighbors
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import gpuknn

N_NEIGHBORS = 10
MAX_SIZE = 500_000  # The two photographs hold little more than this many patches.


def load_patches(count: int) -> np.ndarray:
    """Return `count` patches from distinct places, shuffled, as rows of 192 colour values."""
    photos = load_sample_images().images
    patches = np.concatenate([extract_patches_2d(photo, (8, 8)) for photo in photos])
    chosen = np.random.default_rng(0).permutation(len(patches))[:count]
    return patches[chosen].reshape(count, -1).astype(np.float32)


@contextmanager
def stopwatch(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label:<28}{1000 * (time.perf_counter() - start):>10.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="patches to search among")
    size = parser.parse_args().size
    if not N_NEIGHBORS <= size <= MAX_SIZE:
        parser.error(f"--size must be between {N_NEIGHBORS} and {MAX_SIZE}")

    X, queries = np.split(load_patches(size + max(size // 100, 1)), [size])
    print(f"{len(queries):,} queries among {len(X):,} patches of {X.shape[1]} values\n")

    with stopwatch("gpuknn fit"):  # The first call also starts CUDA.
        model = gpuknn.NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(X)
    with stopwatch("gpuknn kneighbors"):
        distances, indices = model.kneighbors(queries)

    with stopwatch("scikit-learn fit"):
        reference = sklearn.neighbors.NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(X)
    with stopwatch("scikit-learn kneighbors"):
        expected, _ = reference.kneighbors(queries)

    # Equally distant patches may be listed in either order, so compare distances, not indices.
    recomputed = np.linalg.norm(X[indices] - queries[:, None], axis=2)
    np.testing.assert_allclose(distances, expected, rtol=1e-5)
    np.testing.assert_allclose(recomputed, expected, rtol=1e-5)

    print(f"\ngpuknn ran on device_={model.device_!r}; its neighbours match scikit-learn's.")
    print(f"The first query's nearest patch is number {indices[0, 0]}, at {distances[0, 0]:.1f}.")


if __name__ == "__main__":
    main()
