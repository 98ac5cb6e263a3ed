"""The estimators that stress.py and interrupts.py try, their rows, and what they answer."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

import gpuknn
from checks import require

K = 10
N_LABELS = 16
_GROUPS, _LATENT, _GAIN = 50, 12, 3

Answers: TypeAlias = dict[str, np.ndarray]


def make_rows(count: int, width: int, seed: int = 0) -> np.ndarray:
    """Groups near a subspace. The values are small integers, which every type of row holds."""
    shape, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    lift = _GAIN * shape.standard_normal((_LATENT, width), np.float32)
    centres = 2.5 * shape.standard_normal((_GROUPS, _LATENT), np.float32)
    latent = rng.standard_normal((count, _LATENT), np.float32)
    rows = (latent + centres[rng.integers(_GROUPS, size=count)]) @ lift
    return np.rint(rows, out=rows).clip(-127, 127, out=rows)


def keys(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """The ids and labels of these rows, as `fit` and `add` take them. No id fits 32 bits."""
    return {"ids": (numbers.astype(np.int64) + 1) << 32, "labels": numbers % N_LABELS}


def numbers_of(ids: np.ndarray) -> np.ndarray:
    require(((ids > 0) & (ids % 2**32 == 0)).all(), "an id is padding, or was never given")
    return (ids >> 32) - 1


class Source:
    """Rows that can only be sliced."""

    def __init__(self, rows: Any) -> None:
        self._rows, self.shape, self.dtype = rows, rows.shape, rows.dtype

    def __getitem__(self, rows: slice) -> Any:
        return self._rows[rows]


class Searcher(NamedTuple):
    """An estimator with `add` and `remove`, and the form in which it gets its rows."""

    kind: str
    params: dict[str, Any]
    dtype: str = "float32"
    reads_source: bool = False

    @property
    def is_exact(self) -> bool:
        return self.kind == "NearestNeighbors"

    @property
    def has_vectors(self) -> bool:
        return self.params.get("store_vectors", "") is not None

    def make(self, effort: int | str = "auto") -> Any:
        """An explicit effort saves the time of calibration."""
        name = "itopk_size" if self.kind == "CAGRAIndex" else "n_probes"
        tuning = {} if self.is_exact else {name: effort, "random_state": 0}
        return getattr(gpuknn, self.kind)(K, **tuning, **self.params)

    def given(self, rows: np.ndarray, xp: Any = np) -> Any:
        """The rows in this form, as arrays of NumPy or CuPy."""
        placed = xp.asarray(rows.astype(self.dtype, copy=False))
        return Source(placed) if self.reads_source else placed

    def fitted(self, rows: np.ndarray, xp: Any, effort: int | str = "auto") -> Any:
        return self.make(effort).fit(self.given(rows, xp), **keys(np.arange(len(rows))))


_KINDS = ("NearestNeighbors", "IVFFlatIndex", "IVFPQIndex", "IVFRaBitQIndex", "CAGRAIndex")
DEFAULTS = {kind: Searcher(kind, {}) for kind in _KINDS}
SEARCHERS = DEFAULTS | {
    "exact int8 source": Searcher("NearestNeighbors", {}, "int8", True),
    "IVFFlat float16": Searcher("IVFFlatIndex", {}, "float16"),
    "IVFPQ codes": Searcher("IVFPQIndex", {"store_vectors": None}),
    "RaBitQ codes source": Searcher("IVFRaBitQIndex", {"store_vectors": None}, reads_source=True),
    "CAGRA pq host float16": Searcher(
        "CAGRAIndex", {"compression": "pq", "store_vectors": "host"}, "float16"
    ),
    "CAGRA persistent": Searcher("CAGRAIndex", {"search_algo": "persistent"}),
}
JOBS = ("KMeans", "DBSCAN", "HDBSCAN", "LocalOutlierFactor")


def make_job(name: str, width: int) -> Any:
    """One of `JOBS`, set to find the groups of `make_rows`."""
    params: dict[str, dict[str, Any]] = {
        "KMeans": {"n_clusters": 64, "init": "random", "n_init": 1, "max_iter": 5, "tol": 0},
        "DBSCAN": {"eps": 2.5 * _GAIN * width**0.5},
        "HDBSCAN": {"min_cluster_size": 20, "min_samples": 10, "copy": True},
    }
    seed = {"random_state": 0} if name == "KMeans" else {}
    return getattr(gpuknn, name)(**params.get(name, {}), **seed)


def host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.array(array)


def answers(model: Any, queries: Any) -> Answers:
    """Copies of what a fitted estimator has learnt, and of what it says to the queries."""
    names = "ids_", "labels_", "cluster_centers_", "negative_outlier_factor_"
    found = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    if hasattr(model, "kneighbors"):
        found["distances"], found["neighbours"] = model.kneighbors(queries)
    elif hasattr(model, "predict"):
        found["predictions"] = model.predict(queries)
    return {name: host(value) for name, value in found.items()}


def require_same(now: Answers, before: Answers, when: str) -> None:
    names = now.keys() | before.keys()
    changed = [
        name for name in names if not np.array_equal(now.get(name, ()), before.get(name, ()))
    ]
    require(before and not changed, f"{' and '.join(sorted(changed))} changed {when}")
