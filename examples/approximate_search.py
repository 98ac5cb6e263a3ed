"""Searches 4 x 4 patches of two photographs with each index, and measures what it misses.

The photographs ship with scikit-learn, which needs Pillow to read them.
"""

from __future__ import annotations

import argparse

import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from gpuknn import CAGRAIndex, IVFFlatIndex, IVFPQIndex, IVFRaBitQIndex, NearestNeighbors

EFFORTS = {
    IVFRaBitQIndex: "n_probes",
    IVFFlatIndex: "n_probes",
    IVFPQIndex: "n_probes",
    CAGRAIndex: "itopk_size",
}
N_NEIGHBORS = 10
N_QUERIES = 1000
MAX_SIZE = 500_000  # The two photographs hold little more than this many patches.


def load_patches(count: int) -> np.ndarray:
    """Return `count` patches from distinct places, shuffled, as rows of 48 colour values."""
    photos = load_sample_images().images
    patches = np.concatenate([extract_patches_2d(photo, (4, 4)) for photo in photos])
    chosen = np.random.default_rng(0).permutation(len(patches))[:count]
    return patches[chosen].reshape(count, -1).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="patches to search among")
    size = parser.parse_args().size
    if not 1000 <= size <= MAX_SIZE:
        parser.error(f"--size must be between 1000 and {MAX_SIZE}")

    X, queries = np.split(load_patches(size + N_QUERIES), [size])
    exact, _ = NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(X).kneighbors(queries)

    print(f"{'index':<15}{'target':>8}{'setting':>16}{'expected':>10}{'found':>8}")
    for kind, effort in EFFORTS.items():
        for target in (0.9, 0.99):
            index = kind(n_neighbors=N_NEIGHBORS, target_recall=target, random_state=0).fit(X)
            distances, _ = index.kneighbors(queries)
            # Many patches are equally distant, so compare distances, not row numbers.
            recall = np.mean(distances <= exact[:, -1:] * (1 + 1e-6))
            tuned = f"{effort}={getattr(index, effort + '_')}"
            print(f"{kind.__name__:<15}{target:>8}{tuned:>16}{index.recall_:>10.3f}{recall:>8.3f}")
            assert recall >= target - 0.02


if __name__ == "__main__":
    main()
