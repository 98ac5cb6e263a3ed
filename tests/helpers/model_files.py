"""Small models of every kind, and the means to take their files apart and put them together."""

import hashlib
import io
import json
import zipfile
import zlib

import numpy as np
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import clone

import gpuknn

_GRAPH = {"graph_degree": 4, "intermediate_graph_degree": 8, "random_state": 0}
_CODES = {"n_lists": 3, "pq_dim": 3, "pq_bits": 4, "random_state": 0}
MODELS = {
    "kmeans": gpuknn.KMeans(3, random_state=0),
    "minibatch": gpuknn.MiniBatchKMeans(3, batch_size=16, max_iter=2, random_state=0),
    "nearest": gpuknn.NearestNeighbors(p=3),
    "classifier": gpuknn.KNeighborsClassifier(weights="distance"),
    "regressor": gpuknn.KNeighborsRegressor(metric="manhattan"),
    "transformer": gpuknn.KNeighborsTransformer(n_neighbors=2),
    "radius-classifier": gpuknn.RadiusNeighborsClassifier(3.0, outlier_label="most_frequent"),
    "radius-regressor": gpuknn.RadiusNeighborsRegressor(4.0, weights="distance"),
    "radius-transformer": gpuknn.RadiusNeighborsTransformer(radius=2.5),
    "outliers": gpuknn.LocalOutlierFactor(5, contamination=0.1, novelty=True),
    "dbscan": gpuknn.DBSCAN(1.7, min_samples=3),
    "hdbscan": gpuknn.HDBSCAN(3, min_samples=1, store_centers="both"),
    "sparse": gpuknn.KNeighborsRegressor(device="cpu"),
    "ivf-flat": gpuknn.IVFFlatIndex(n_lists=3, metric="cosine", random_state=0),
    "ivf-pq": gpuknn.IVFPQIndex(**_CODES),
    "ivf-pq-codes": gpuknn.IVFPQIndex(n_probes=3, store_vectors=None, **_CODES),
    "ivf-rabitq": gpuknn.IVFRaBitQIndex(n_lists=3, random_state=0),
    "ivf-rabitq-codes": gpuknn.IVFRaBitQIndex(
        n_lists=3, n_probes=3, bits=7, store_vectors=None, metric="cosine", random_state=0
    ),
    "cagra": gpuknn.CAGRAIndex(compression="int8", **_GRAPH),
    "cagra-pq": gpuknn.CAGRAIndex(compression="pq", metric="inner_product", **_GRAPH),
    "nearest-updated": gpuknn.NearestNeighbors(),
    "ivf-pq-updated": gpuknn.IVFPQIndex(**_CODES),
    "nearest-keyed": gpuknn.NearestNeighbors(),
    "cagra-updated": gpuknn.CAGRAIndex(**_GRAPH),
}


def rows(count=48, width=6, seed=0):
    return np.random.RandomState(seed).standard_normal((count, width)).astype(np.float32)


def fitted(name, X=None, **parameters):
    X = rows() if X is None else X
    labels = np.array(["low", "mid", "high"])[np.arange(len(X)) % 3]
    y = labels if "classifier" in name else np.arange(len(X)) / 4
    if name == "sparse":
        X = scipy.sparse.csr_array(X.clip(0))
    model = clone(MODELS[name]).set_params(**parameters)
    if name.endswith("-keyed"):
        return keyed(model, X)
    return updated(model, X) if name.endswith("-updated") else model.fit(X, y)


def updated(index, X):
    """Tuned and reclaimed, with removed rows both in its structure and in its tail."""
    index.fit(X[:-6]).remove(np.arange(0, len(X) - 6, 3))
    if hasattr(index, "tune"):
        index.tune(X)
    return index.add(X[-6:]).remove([1, len(X) - 2])


def keyed(index, X):
    """With ids and both kinds of label, and rows that the tail has replaced."""
    ids = np.arange(len(X))[::-1] * 2**33
    labels = [[number % 3, "even"] if number % 2 == 0 else None for number in range(len(X))]
    index.fit(X[:-6], ids=ids[:-6], labels=labels[:-6])
    return index.add(X[-6:], ids=ids[-9:-3], labels=labels[-6:]).remove(ids[-4])


def in_parts(labels, count):
    """So many sums, which change with any label."""
    return np.array([part @ np.arange(1, len(part) + 1) for part in np.array_split(labels, count)])


def answers(model, queries):
    """All that a model says about some queries, as dense arrays."""
    found = {}
    if hasattr(model, "kneighbors"):
        found["distances"], found["indices"] = model.kneighbors(queries, 3)
    if getattr(model, "_has_ids", bool)():
        found["labelled"] = model.kneighbors(queries, 3, labels="even")[1]
    if hasattr(model, "predict"):
        found["predict"] = model.predict(queries)
    if hasattr(model, "cluster_centers_"):
        found["transform"] = model.transform(queries)
    elif isinstance(model, gpuknn.KNeighborsTransformer | gpuknn.RadiusNeighborsTransformer):
        found["transform"] = model.transform(queries).toarray()
    if isinstance(model, gpuknn.DBSCAN | gpuknn.HDBSCAN):  # They take no queries.
        found["labels"] = in_parts(model.labels_, len(queries))
    if hasattr(model, "dbscan_clustering"):
        found["cut"] = in_parts(model.dbscan_clustering(1.7, 2), len(queries))
    if hasattr(model, "decision_function"):
        found["decision_function"] = model.decision_function(queries)
    if hasattr(model, "predict_proba"):
        found["predict_proba"] = np.asarray(model.predict_proba(queries))
    return found


def recorded_answers(model, queries):
    """The calibrated settings, and then answers so thorough that no backend or plan can differ."""
    tunables = [name for name in ("n_probes", "itopk_size") if name in model.get_params()]
    settings = {name: np.array(getattr(model, f"{name}_")) for name in tunables}
    return settings | answers(model.set_params(**dict.fromkeys(tunables, 1000)), queries)


def assert_same_answers(model, other, queries):
    expected, found = answers(model, queries), answers(other, queries)
    assert expected and found.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(found[name], values, strict=True)


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


class Parts:
    """A file's header and arrays, read and written from doc/files.md alone."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as archive:
            self.header = json.loads(archive.read("gpuknn/header.json"))
            self.arrays = {
                name: np.load(io.BytesIO(archive.read(f"gpuknn/{name}")))
                for name in self.header["crc32"]
            }

    def change(self, place, change):
        """Replace the value at a dotted place in the state with a function of it."""
        *outer, key = (int(step) if step.isdigit() else step for step in place.split("."))
        node = self.header["state"]
        for step in outer:
            node = node[step]
        if isinstance(node[key], dict) and node[key].get("$") == "array":
            name = node[key]["file"]
            self.arrays[name] = change(self.arrays[name])
        else:
            node[key] = change(node[key])
        return self

    def write(self, path, compression=zipfile.ZIP_STORED):
        """The checksums are all made right. An array may be given as the bytes of its member."""
        members = {
            name: array if isinstance(array, bytes) else npy_bytes(array)
            for name, array in self.arrays.items()
        }
        checksums = {name: zlib.crc32(data) for name, data in members.items()}
        members["header.json"] = json.dumps(self.header | {"crc32": checksums}).encode()
        members["header.sha256"] = hashlib.sha256(members["header.json"]).hexdigest().encode()
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, data in members.items():
                archive.writestr(f"gpuknn/{name}", data)
        return path
