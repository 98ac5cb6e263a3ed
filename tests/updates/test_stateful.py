"""Seeded random sequences of every operation, held to a float64 model after each step."""

import pickle

import numpy as np
import pytest

import gpuknn
from tests.helpers.changing import Model, every_kind, force_route, index_of
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

WIDTH = 5
RULES = {"fit": 1, "add": 9, "remove": 7, "refuse": 2, "save": 2, "pickle": 1, "tune": 1}


class Machine:
    """Each method whose name is in `RULES` makes one random call."""

    def __init__(self, kind, rng, path):
        self.kind, self.rng, self.path = kind, rng, path
        self.fit()

    def step(self):
        weights = np.array(list(RULES.values()))
        getattr(self, self.rng.choice(list(RULES), p=weights / weights.sum()))()

    def rows(self, count):
        rows = self.rng.normal(size=(count, WIDTH)) + 0.5
        rows[self.rng.random(count) < 0.05] = 1  # copies
        return rows.astype(self.rng.choice(["float32", "float16", "float64"], p=[0.8, 0.15, 0.05]))

    def fit(self):
        metric = self.rng.choice(["euclidean", "cosine", "inner_product"])
        index = index_of(self.kind, 5, metric=str(metric))
        self.model = Model(index, self.rows(self.rng.choice([1, 3, 60, 300])))

    def add(self):
        self.model.add(self.rows(self.rng.choice([1, 2, 30, 70, 150])))

    def remove(self):
        live = self.model.live()
        count = int(np.ceil(len(live) * self.rng.choice([0.001, 0.05, 0.1, 0.4, 1])))
        newest, any_rows = live[::-1], self.rng.permutation(live)
        self.model.remove((newest if self.rng.random() < 0.3 else any_rows)[:count])

    def refuse(self):
        model = self.model
        gone = self.rng.choice(np.append(np.flatnonzero(~model.alive), len(model.rows)))
        with pytest.raises(ValueError, match=f"[Rr]ow {gone}"):
            model.index.remove(np.append(model.live()[:3], gone))
        bad = self.rows(self.rng.choice([1, 200]))
        bad[-1, -1] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            model.index.add(bad)

    def save(self):
        self.model.index.save(self.path)
        self.take(gpuknn.load(self.path))

    def pickle(self):
        self.take(pickle.loads(pickle.dumps(self.model.index)))

    def take(self, index):
        if k := min(5, index.n_samples_live_):
            Q = self.rows(10)
            assert_same_bits(index.kneighbors(Q, k), self.model.index.kneighbors(Q, k))
        self.model.index = index

    def tune(self):
        if self.kind != "exact":
            self.model.index.tune(self.rows(60))

    def recalls(self):
        """Search with queries, with a filter and, sometimes, with neither."""
        model, Q, n_live = self.model, self.rows(20), self.model.alive.sum()
        with pytest.raises(ValueError, match="Expected n_neighbors <= n_samples_fit"):
            model.index.kneighbors(Q, n_live + 1)
        if not n_live:
            return []
        k = min(self.rng.choice([1, 5, 40]), n_live)
        mask = self.rng.random(len(model.rows)) < self.rng.choice([0.01, 0.3, 0.9])
        found = [model.recall(Q, k), model.recall(Q, k, mask)]
        if n_live > 5 and self.rng.random() < 0.2:
            found.append(model.recall(None, 5, mask if self.rng.random() < 0.5 else None))
        return found


@every_kind
@pytest.mark.parametrize("seed", range(2))
def test_random_sequences(device, kind, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, *kind.encode()])
    machine, recalls = Machine(kind, rng, tmp_path / "index.gpuknn"), []
    for _ in range(100 if kind == "exact" else 30):
        machine.step()
        force_route(monkeypatch, exact=rng.random() < 0.3)
        recalls += machine.recalls()
    assert min(recalls) >= (1 if kind == "exact" else 0.7)
    assert np.mean(recalls) >= 0.95
