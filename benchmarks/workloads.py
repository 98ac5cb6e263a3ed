"""Seeded data sets and the float64 checks that every library's answers are held to."""

from __future__ import annotations

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = float(os.environ.get("YARDSTICK_SCALE", 1))
CACHE = Path(os.environ.get("YARDSTICK_CACHE", Path(tempfile.gettempdir()) / "yardstick"))


def scaled(n: int, floor: int = 1) -> int:
    return max(int(n * SCALE), floor)


N_QUERIES = scaled(10_000, floor=100)


def normal(*shape: int, seed: int) -> Tensor:
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(*shape, generator=generator, device=DEVICE)


def sift(n: int) -> Tensor:
    """Real SIFT descriptors of the photographs that get-photos fetches."""
    import cv2

    def describe(path: Path) -> np.ndarray:
        grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        zoom = min(1, 2560 * SCALE**0.5 / max(grey.shape))
        grey = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        detector = cv2.SIFT_create(contrastThreshold=0.002, edgeThreshold=20)
        found = detector.detectAndCompute(grey, None)[1]
        return np.empty((0, 128), np.uint8) if found is None else found.astype(np.uint8)

    photos = sorted(Path(os.environ.get("YARDSTICK_PHOTOS", "photos")).glob("*.jpg"))
    if not photos:
        raise FileNotFoundError("no photographs: run get-photos and set YARDSTICK_PHOTOS")
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = np.concatenate(list(pool.map(describe, photos)))
    return torch.from_numpy(rows[np.random.default_rng(0).permutation(len(rows))[:n]])


def manifold(n: int, dim: int, latent: int) -> Tensor:
    """Synthetic unit vectors shaped like learned embeddings: uneven topics on a curved surface."""
    topics = normal(2000, latent, seed=1)
    fold = normal(latent, 256, seed=2) / latent**0.5
    decay = torch.arange(1, 257, device=DEVICE)[:, None] ** -0.3
    lift = normal(256, dim, seed=3) * decay
    lift /= lift.norm(dim=0).mean()
    parts = []
    for start in range(0, n, 1_000_000):
        rows = min(1_000_000, n - start)
        draw = torch.special.ndtr(normal(rows, seed=10 + start))
        z = topics[(draw**2 * 1999).long()] + normal(rows, latent, seed=11 + start)
        x = torch.tanh(z @ fold) @ lift + 0.1 * normal(rows, dim, seed=12 + start) + 0.25
        parts.append(x / x.norm(dim=1, keepdim=True))
    return torch.cat(parts)


def blobs(n: int, dim: int) -> Tensor:
    """Five far-apart Gaussian blobs: large norms, small gaps between neighbours."""
    centres = 20 * torch.special.ndtr(normal(5, dim, seed=4)) - 10
    return centres[torch.arange(n, device=DEVICE) % 5] + normal(n, dim, seed=5)


SYNTHETIC = {
    "embed": lambda: manifold(scaled(1_000_000) + N_QUERIES, 768, latent=32),
    "deep": lambda: manifold(scaled(10_000_000) + N_QUERIES, 96, latent=20),
    "blobs": lambda: blobs(scaled(1_000_000) + N_QUERIES, 960),
    "points": lambda: normal(scaled(1_000_000) + N_QUERIES, 3, seed=6),
}


@functools.lru_cache(maxsize=1)
def load(name: str) -> tuple[Tensor, Tensor]:
    """Base rows and queries, float32. Any other name is read from NAME.npy in the cache folder."""
    if name in SYNTHETIC:
        rows = SYNTHETIC[name]()
    else:
        path = CACHE / (f"sift-{SCALE:g}.npy" if name == "sift" else f"{name}.npy")
        if name == "sift" and not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            np.save(path, sift(scaled(1_000_000) + N_QUERIES).numpy())
        rows = torch.from_numpy(np.load(path)).to(DEVICE).float()
        if name == "sift" and SCALE == 1 and len(rows) != 1_000_000 + N_QUERIES:
            raise ValueError(f"{path} has {len(rows)} rows: are all 28 photographs there?")
    return rows[:-N_QUERIES], rows[-N_QUERIES:].clone()


def distances_to(base: Tensor, queries: Tensor, ids: Tensor) -> Tensor:
    """Squared distances from each query to its own ids, by subtraction in float64."""
    step = max(1, 2**26 // (ids.shape[1] * base.shape[1]))
    return torch.cat([
        (base[i].double() - q[:, None].double()).square().sum(-1)
        for q, i in zip(queries.split(step), ids.split(step), strict=True)
    ])  # fmt: skip


def kth_distance(base: Tensor, queries: Tensor, k: int) -> Tensor:
    """Each query's true k-th smallest squared distance, from a float64 product."""
    wide = base.double()
    norms = torch.cat([part.square().sum(1) for part in wide.split(2**17)])
    step = max(1, 2**29 // len(base))
    ids = torch.cat([
        torch.addmm(norms, q.double(), wide.T, alpha=-2).topk(k, largest=False).indices
        for q in queries.split(step)
    ])  # fmt: skip
    return distances_to(base, queries, ids).amax(1)


def recall(base: Tensor, queries: Tensor, ids: Tensor, kth: Tensor) -> float:
    """Share of ids that are true neighbours. Float32 ties count; a repeated id counts once."""
    ids = ids.long().sort(1).values
    valid = (ids >= 0) & (ids < len(base))
    valid[:, 1:] &= ids[:, 1:] != ids[:, :-1]
    near = distances_to(base, queries, ids.clamp(0, len(base) - 1)) <= kth[:, None] * (1 + 2e-6)
    return (valid & near).double().mean().item()


def inertia(rows: Tensor, centres: Tensor) -> float:
    """Mean squared distance to the nearest centre over the first 200,000 rows."""
    return kth_distance(centres.float(), rows[:200_000], 1).mean().item()
