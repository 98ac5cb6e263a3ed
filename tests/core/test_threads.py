"""Whatever one thread does to an estimator, another sees it before that or after it."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

import gpuknn
from tests.helpers.approximate import dataset
from tests.helpers.changing import index_of, uncalibrated

pytestmark = pytest.mark.usefixtures("calibrates_briefly")


@pytest.fixture
def data(rng):
    return dataset(rng, 420, 6, 8)


def answer(model, Q):
    """Bytes that tell two states of a model apart, or the error of one that has another width."""
    try:
        if hasattr(model, "classes_") or not hasattr(model, "kneighbors_graph"):
            return model.predict(Q).tobytes()
        graph = model.kneighbors_graph(Q, mode="distance")
        return graph.shape, graph.indices.tobytes()
    except ValueError as error:
        return str(error)


def every_view(model, Q, path):
    model.save(path)
    copies = pickle.loads(pickle.dumps(model)), copy.copy(model), copy.deepcopy(model)
    return {answer(view, Q) for view in (model, gpuknn.load(path), *copies)}


def at_each_change(model, update, look):
    """Stop ``update`` whenever it has set an attribute, and have another thread ``look``."""
    seen, last = [], {}

    def trace(frame, event, _):
        nonlocal last
        if not isinstance(owner := frame.f_locals.get("self"), type(model)):
            return None
        if (now := {name: id(value) for name, value in vars(owner).items()}) != last:
            last = now
            seen.append(pool.submit(look).result(timeout=120))
        return trace

    outer = sys.gettrace()
    with ThreadPoolExecutor(1) as pool:
        sys.settrace(trace)
        try:
            update()
        finally:
            sys.settrace(outer)
    return seen


UPDATES = {
    "add a few": lambda model, X: model.add(X[200:210] / 2),
    "add many": lambda model, X: model.add(X[200:]),
    "remove": lambda model, X: model.remove(np.arange(120)),
    "tune": lambda model, X: model.tune(X[200:], 0.3),
    "fit": lambda model, X: model.fit(X[200:], np.arange(220) % 7),
    "fit narrower": lambda model, X: model.fit(X[200:, :3], np.arange(220) % 7),
    "partial_fit": lambda model, X: model.partial_fit(X[200:] + 3),
}
MODELS = {
    "exact": lambda: uncalibrated("exact"),
    "flat": lambda: index_of("flat"),
    "graph": lambda: uncalibrated("graph"),
    "classifier": gpuknn.KNeighborsClassifier,
    "kmeans": lambda: gpuknn.KMeans(5, random_state=0),
    "minibatch": lambda: gpuknn.MiniBatchKMeans(5, random_state=0),
}


@pytest.mark.parametrize(
    "kind, name",
    [
        ("exact", "add a few"),
        ("exact", "remove"),
        ("exact", "fit narrower"),
        ("flat", "add many"),
        ("flat", "tune"),
        ("flat", "fit"),
        ("graph", "add many"),
        ("classifier", "fit"),
        ("kmeans", "fit narrower"),
        ("minibatch", "partial_fit"),
    ],
)
def test_no_step_of_an_update_shows(device, data, tmp_path, kind, name):
    X, Q = data
    model = MODELS[kind]().set_params(device=device).fit(X[:200], np.arange(200) % 3)
    before = answer(model, Q)
    seen = at_each_change(
        model, lambda: UPDATES[name](model, X), lambda: every_view(model, Q, tmp_path / "model")
    )
    after = answer(model, Q)
    assert before != after and len(seen) > 2
    assert all(views in ({before}, {after}) for views in seen)


@pytest.mark.parametrize("kind", ["exact", "flat", "classifier", "kmeans"])
@pytest.mark.parametrize("reader", ["query", "save", "pickle"])
def test_an_update_in_the_middle_of_a_call_does_not_show(device, data, tmp_path, kind, reader):
    X, Q = data
    fitted = MODELS[kind]().set_params(device=device).fit(X[:200], np.arange(200) % 3)
    model, other = copy.copy(fitted), clone(fitted)
    UPDATES["fit narrower"](other, X)
    expected = {answer(fitted, Q), answer(other, Q)}

    def read():
        if reader == "query":
            return answer(model, Q)
        if reader == "pickle":
            return answer(pickle.loads(pickle.dumps(model)), Q)
        model.save(tmp_path / "model")
        return answer(gpuknn.load(tmp_path / "model"), Q)

    def refit_at(step):
        calls = iter(range(10**6))

        def trace(frame, event, _):
            if isinstance(frame.f_locals.get("self"), type(model)) and next(calls) == step:
                UPDATES["fit narrower"](model, X)

        return trace

    outer = sys.gettrace()
    for step in range(2, 9, 2):
        model = copy.copy(fitted)
        sys.settrace(refit_at(step))
        try:
            found = read()
        finally:
            sys.settrace(outer)
        assert found in expected


def test_saving_while_another_thread_adds(device, rng, tmp_path):
    X = dataset(rng, 1500, 8)[0]
    index = uncalibrated("flat", device=device).fit(X[:500])
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [index.add(batch) for batch in np.split(X[500:], 500)])
        is_last = False
        while not is_last:
            is_last = adding.done()
            index.save(tmp_path / "index")
            for twin in (gpuknn.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
                last = twin.n_samples_fit_ - 1
                assert twin.n_samples_live_ == last + 1
                assert last in twin.kneighbors(X[last : last + 1])[1]
    adding.result()
    assert last == len(X) - 1


def test_updates_take_turns_and_none_is_lost(device, data):
    X = data[0]
    model = gpuknn.MiniBatchKMeans(4, random_state=0, device=device).partial_fit(X)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.partial_fit, [X] * 40))
    assert model.n_steps_ == 41


def test_an_attribute_that_is_set_during_a_fit_is_kept(data):
    def start(rows, count, random_state):
        setter = threading.Thread(target=lambda: vars(model).update(tol=0.5, note="mine"))
        setter.start()
        setter.join()
        return rows[:count]

    model = gpuknn.KMeans(3, init=start, n_init=1)
    assert model.fit(data[0]) is model
    assert (model.tol, model.note, len(model.cluster_centers_)) == (0.5, "mine", 3)


def test_a_subclass_keeps_its_own_self(data):
    class Counting(gpuknn.NearestNeighbors):
        def fit(self, X, y=None):
            self.before_ = self
            super().fit(X)
            self.after_ = self.n_samples_fit_
            return self

    model = Counting().fit(data[0])
    assert model.before_ is model and model.after_ == 420
