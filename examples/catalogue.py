"""Serves a catalogue that many shops share: own ids, a shop for each query, and items already seen.

The items are 4 x 4 patches of two photographs that ship with scikit-learn, which needs Pillow to
read them. Their shops, stock and customers are drawn at random.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import gpuknn

N_SHOPS = 20
N_CUSTOMERS = 200
N_CHANGED = 50


def load_items(count: int) -> np.ndarray:
    """Return `count` patches, as rows of 48 colour values."""
    photos = load_sample_images().images
    patches = [extract_patches_2d(p, (4, 4), max_patches=count, random_state=0) for p in photos]
    rows = np.concatenate(patches).reshape(-1, 48).astype(np.float32)
    return np.random.default_rng(0).permutation(rows)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="items in the catalogue")
    size = parser.parse_args().size
    if not 1000 <= size <= 250_000:
        parser.error("--size must be between 1000 and 250000")

    rng = np.random.default_rng(0)
    items, new_looks = np.split(load_items(size + N_CHANGED), [size])
    skus = 10**12 + rng.choice(10**9, size, replace=False)
    shops = np.array([f"shop-{number}" for number in rng.zipf(1.5, size) % N_SHOPS])
    shop_of = dict(zip(skus.tolist(), shops.tolist(), strict=True))
    index = gpuknn.IVFPQIndex(n_neighbors=5, random_state=0).fit(items, ids=skus, labels=shops)

    # Each customer looks at an item, and is shown others like it from the same shop.
    viewed = rng.choice(skus, N_CUSTOMERS)
    tastes, visited = index.get_vectors(viewed), [shop_of[sku] for sku in viewed]
    _, first_page = index.kneighbors(tastes, labels=visited, exclude=viewed[:, None])
    seen = np.column_stack([viewed, first_page])
    _, second_page = index.kneighbors(tastes, labels=visited, exclude=seen)
    print(f"viewing {viewed[0]} in {visited[0]}")
    print(f"  first page   {first_page[0]}\n  second page  {second_page[0]}")
    for shop, old, new in zip(visited, seen, second_page, strict=True):
        assert all(shop_of[sku] == shop and sku not in old for sku in new[new >= 0])

    # Some items get a new look, and others are withdrawn.
    changed, withdrawn = skus[:N_CHANGED], skus[N_CHANGED : 2 * N_CHANGED]
    index.add(new_looks, ids=changed, labels=shops[:N_CHANGED]).remove(withdrawn)
    assert np.array_equal(index.get_vectors(changed), new_looks)
    print(f"{index.n_samples_live_:,} items in {index.memory_usage() / 2**20:.1f} MiB")

    # Before a shop lists an item, look for one just like it among its own.
    _, twins = index.radius_neighbors(new_looks + 0.5, radius=4, labels=shops[:N_CHANGED])
    assert all(sku in found for sku, found in zip(changed, twins, strict=True))
    print(f"{sum(map(len, twins))} near copies of {N_CHANGED} new listings")

    # After a restart, search all the shops for what is in stock.
    with tempfile.TemporaryDirectory() as folder:
        index.save(path := Path(folder, "catalogue.gpuknn"))
        index = gpuknn.load(path)
    in_stock = skus[rng.random(size) < 0.8]
    _, offers = index.kneighbors(tastes, include=in_stock, target_recall=0.99)
    assert np.isin(offers, in_stock).all() and not np.isin(offers, withdrawn).any()
    print(f"in stock anywhere, like {viewed[0]}: {offers[0]}")


if __name__ == "__main__":
    main()
