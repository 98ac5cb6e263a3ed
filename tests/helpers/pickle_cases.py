"""The other things that users save and pickle, beside the plain models of model_files.py.

The release that makes a folder of fixtures runs this too, so it uses only public names.
"""

import functools

import numpy as np
import scipy.sparse
from scipy.spatial import distance
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import DistanceMetric
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuknn
from gpuknn import planning
from tests.helpers.model_files import MODELS, fitted, recorded_answers, rows, updated

QUERIES = np.abs(rows(3, seed=1))
SPARSE = scipy.sparse.csr_array(rows().clip(0))
CARD = planning.Card("H100", (9, 0), 132, 232448, True)


class OwnIndex(gpuknn.IVFFlatIndex):
    """A user's subclass, with a private attribute."""

    def fit(self, X, y=None):
        self._total = float(X.sum())
        return super().fit(X)


def assigned_centres():
    model = gpuknn.KMeans(3)
    model.cluster_centers_, model.notes_ = rows(3), {"source": ("a", 1)}
    return model


def named_columns():
    import pandas

    frame = pandas.DataFrame(rows(), columns=list("abcdef"))
    return fitted("kmeans", frame, metric="cosine").set_output(transform="default")


def routed():
    with config_context(enable_metadata_routing=True):
        return fitted("classifier").set_score_request(sample_weight=True)


def functions():
    names = [name for name in gpuknn.__all__ if name.islower() and callable(getattr(gpuknn, name))]
    others = [gpuknn.io.read_vectors, planning.current_card, planning.nearest_centre]
    return [*(getattr(gpuknn, name) for name in names), *others, planning.override]


def two_outputs(kind):
    return kind().fit(rows(), (rows()[:, :2] > 0) * 3)


CASES = {
    "kmeans-assigned": assigned_centres,
    "kmeans-named": named_columns,
    "kmeans-sparse": lambda: clone(MODELS["kmeans"]).fit(SPARSE),
    "minibatch-partial": lambda: gpuknn.MiniBatchKMeans(
        3, random_state=np.random.RandomState(0)
    ).partial_fit(rows()),
    "minibatch-sparse": lambda: clone(MODELS["minibatch"]).fit(SPARSE),
    "classifier-outputs": lambda: two_outputs(gpuknn.KNeighborsClassifier),
    "classifier-routed": routed,
    "regressor-outputs": lambda: two_outputs(gpuknn.KNeighborsRegressor),
    "regressor-weights": lambda: fitted("regressor", weights=np.exp),
    "delegated-classifier": lambda: fitted(
        "classifier", metric="mahalanobis", metric_params={"VI": np.eye(6) + 0.1}
    ),
    "delegated-function": lambda: fitted("nearest", metric=distance.cityblock),
    "delegated-object": lambda: fitted(
        "nearest", metric=DistanceMetric.get_metric("chebyshev"), algorithm="ball_tree"
    ),
    "delegated-precomputed": lambda: fitted("nearest", np.abs(rows(6)), metric="precomputed"),
    "delegated-transformer": lambda: clone(MODELS["transformer"]).fit(SPARSE),
    "nearest-emptied": lambda: fitted("nearest").remove(np.arange(48)).add(rows(9, seed=2)),
    "nearest-widened": lambda: fitted("nearest").add(rows(9, seed=2).astype(np.float64) / 3),
    "nearest-integers": lambda: fitted("nearest", np.eye(6, dtype=int) + 2**60, metric="hamming"),
    "ivf-flat-updated": lambda: updated(gpuknn.IVFFlatIndex(n_lists=3, random_state=0), rows()),
    "ivf-flat-explicit": lambda: fitted("ivf-flat", rows().astype(np.float64), n_probes=2),
    "ivf-pq-host": lambda: fitted("ivf-pq", store_vectors="host", refine_ratio=4.0),
    "ivf-pq-codes-updated": lambda: fitted("ivf-pq-codes").remove([1]).add(rows(6, seed=2)),
    "cagra-fp16": lambda: fitted("cagra", compression="fp16", itopk_size=16).tune(rows()),
    "cagra-uncompressed": lambda: fitted("cagra", compression=None, metric="cosine"),
    "subclass": lambda: OwnIndex(n_lists=3, random_state=0).fit(rows()),
    "unfitted": lambda: list(MODELS.values()),
    "pipeline": lambda: make_pipeline(
        StandardScaler(), gpuknn.KMeans(4, random_state=0), gpuknn.KNeighborsClassifier()
    ).fit(rows(), np.arange(48) % 3),
    "ragged": lambda: gpuknn.RaggedArray(np.array([7, 8, 9]), np.array([0, 2, 2, 3])),
    "plans": lambda: [CARD, planning.nearest_centre(10**6, 1024, 128, card=CARD)],
    "functions": functions,
}


def dask_cases():
    import dask.array as da

    import gpuknn.dask

    X = da.from_array(rows(96), chunks=(48, 6))
    return {
        "dask-kmeans": lambda: gpuknn.dask.KMeans(3, random_state=0, device="cpu").fit(X),
        "dask-unfitted": lambda: gpuknn.dask.ShardedIndex(MODELS["ivf-flat"]),
        "dask-sharded": lambda: gpuknn.dask.ShardedIndex(
            gpuknn.IVFFlatIndex(n_lists=3, n_probes=3, random_state=0, device="cpu")
        ).fit(X),
    }


@functools.singledispatch
def report(thing):
    """All that something says of itself and of the queries, as a flat dict of arrays."""
    return {"name": thing.__name__} if callable(thing) else {"repr": repr(thing)}


@report.register(list | gpuknn.RaggedArray)
def _(things):
    parts = [{"": each} if isinstance(each, np.ndarray) else report(each) for each in things]
    return {f"{at}.{key}": value for at, part in enumerate(parts) for key, value in part.items()}


@report.register
def _(pipeline: Pipeline):
    return {"predict_proba": pipeline.predict_proba(QUERIES)}


@report.register
def _(model: BaseEstimator):
    found = {"class": type(model).__name__, "total": getattr(model, "_total", 0)}
    found |= {k: repr(v) for k, v in model.get_params().items() if np.isscalar(v) or v is None}
    if not any(name.endswith("_") for name in vars(model)):
        return found
    # An index that keeps its vectors measures its recall again.
    for name in sorted(set(dir(model)) - {"device_", "recall_"}):
        if name.endswith("_") and not name.startswith("_") and hasattr(model, name):
            value = getattr(model, name)
            found[name] = repr(value) if isinstance(value, dict) or callable(value) else value
    if "dask" in type(model).__module__:
        found.pop("labels_", None)
    if hasattr(model, "shard_sizes_"):
        return found | dict(zip(("distances", "indices"), model.kneighbors(QUERIES), strict=True))
    found = {k: v for k, v in found.items() if " at 0x" not in str(v)}
    found |= recorded_answers(model, QUERIES)
    if hasattr(model, "partial_fit"):
        found["moved"] = model.partial_fit(SPARSE).cluster_centers_
    return found
