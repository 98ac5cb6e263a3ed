"""Clusters and searches rows that are spread over two worker processes on this machine.

It needs the dask extra. With several GPUs, use dask_cuda.LocalCUDACluster in place of LocalCluster.
"""

from __future__ import annotations

import argparse
import tempfile

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from gpuknn import IVFFlatIndex, NearestNeighbors
from gpuknn.dask import KMeans, ShardedIndex

N_BLOBS = 8
N_CHUNKS = 4
WIDTH = 32


def make_blobs(size: int) -> tuple[np.ndarray, da.Array]:
    """Return some centres, and rows about them that only the workers ever compute."""
    centres = np.random.default_rng(0).normal(scale=5, size=(N_BLOBS, WIDTH))
    rng, n_rows = da.random.default_rng(0), -(-size // N_CHUNKS)
    labels = rng.integers(N_BLOBS, size=(size, 1), chunks=(n_rows, 1))
    noise = rng.normal(size=(size, WIDTH), chunks=(n_rows, WIDTH))
    X = noise + labels.map_blocks(lambda at: centres[at[:, 0]], chunks=noise.chunks, dtype=float)
    return centres, X.astype(np.float32)


def run(size: int) -> None:
    centres, X = make_blobs(size)

    model = KMeans(N_BLOBS, random_state=0).fit(X)
    sizes = da.bincount(model.labels_, minlength=N_BLOBS).compute()
    print(f"k-means on {model.device_}: {model.n_iter_} steps, clusters of {sizes.tolist()} rows")
    assert sorted(model.predict(centres)) == list(range(N_BLOBS))

    queries = X[:100].compute() + 0.5
    exact = ShardedIndex(NearestNeighbors(n_neighbors=10)).fit(X).kneighbors(queries)[0]
    with tempfile.TemporaryDirectory() as folder:
        ShardedIndex(IVFFlatIndex(n_neighbors=10, random_state=0)).fit(X).save(folder)
        index = ShardedIndex.load(folder)
        recall = np.mean(index.kneighbors(queries)[0] <= exact[:, -1:] * (1 + 1e-6))
        print(f"IVF-Flat shards of {index.shard_sizes_} rows: recall {recall:.3f}")
        assert recall > 0.9

        rows = index.kneighbors(queries[:1], filter=model.labels_ == 0, return_distance=False)[0]
        print(f"The first query's nearest rows in cluster 0: {rows.tolist()}")
        assert (model.labels_[rows].compute() == 0).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=20_000, help="rows to make")
    size = parser.parse_args().size
    if size < 1000:
        parser.error("--size must be at least 1000")
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        run(size)


if __name__ == "__main__":
    main()
