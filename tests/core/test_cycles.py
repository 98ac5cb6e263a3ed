"""No call leaves its arrays in a reference cycle, where they would wait for the collector."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import gpuknn

MODELS = {
    "NearestNeighbors": {},
    "KNeighborsClassifier": {},
    "LocalOutlierFactor": {"novelty": True},
    "KMeans": {"random_state": np.random.RandomState(0)},
    "MiniBatchKMeans": {"max_iter": 2},
    "IVFFlatIndex": {"n_probes": 4},
    "IVFPQIndex": {"n_probes": 4},
    "IVFRaBitQIndex": {"n_probes": 4},
    "CAGRAIndex": {"itopk_size": 16, "graph_degree": 8, "intermediate_graph_degree": 16},
}


def use(name, X, path):
    model = getattr(gpuknn, name)(**MODELS[name])
    model.fit(X, np.arange(len(X)) % 3) if "Classifier" in name else model.fit(X)
    if hasattr(model, "remove"):
        model.add(X[:50]).remove([1, 2])
    model.save(path)
    for each in model, gpuknn.load(path), pickle.loads(pickle.dumps(model)):
        (each.predict if hasattr(each, "predict") else each.kneighbors)(X[:100])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_s_life_leaves_no_rows_to_collect(device, rng, tmp_path, name):
    X = rng.random((3000, 128), np.float32)
    use(name, X, tmp_path / "model")
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        use(name, X.copy(), tmp_path / "model")
        before = tracemalloc.get_traced_memory()[0]
        gc.collect()
        assert before - tracemalloc.get_traced_memory()[0] < X.nbytes / 10
    finally:
        tracemalloc.stop()
        gc.enable()
