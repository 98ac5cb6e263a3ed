"""Seeded random sequences of adds, replacements, removals and reloads, held to a dictionary."""

import io
import pickle

import numpy as np
import pytest

import gpuknn
from tests.helpers.approximate import make
from tests.helpers.catalogue import Catalogue
from tests.helpers.changing import KINDS, force_route, index_of
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

WIDTH = 6
LABELS = [0, 1, -5, 2**40, "red", "1", ""]
RULES = {"add": 5, "replace": 6, "remove": 4, "refuse": 1, "reload": 3}
SCALAR_KINDS = {"rabitq": {}, "codes": {"store_vectors": None, "bits": 8}}


class Machine:
    """Each method whose name is in `RULES` makes one random call."""

    def __init__(self, kind, has_ids, rng):
        self.rng, self.has_ids, self.estimates = rng, has_ids, kind == "codes"
        metric = str(rng.choice(["euclidean", "cosine", "inner_product"]))
        if kind in SCALAR_KINDS:
            index = make("IVFRaBitQIndex", 5, metric=metric, **SCALAR_KINDS[kind])
        else:
            index = index_of(kind, 5, metric=metric)
        self.model = Catalogue(index, self.rows(400), self.new_ids(400), self.labels(400))

    def step(self):
        weights = np.array(list(RULES.values()))
        getattr(self, self.rng.choice(list(RULES), p=weights / weights.sum()))()

    def rows(self, count):
        rows = self.rng.normal(size=(count, WIDTH)).astype(np.float32) + 0.5
        rows[self.rng.random(count) < 0.05] = 1  # copies
        return rows

    def new_ids(self, count):
        return self.rng.integers(2**63, size=count) if self.has_ids else None

    def some_ids(self, share):
        ids = self.model.ids()
        ids = ids[::-1] if self.rng.random() < 0.3 else self.rng.permutation(ids)
        return ids[: int(np.ceil(share * len(ids)))]

    def label(self):
        return LABELS[min(self.rng.geometric(0.4), len(LABELS)) - 1]

    def labels(self, count):
        if self.rng.random() < 0.2:
            return None
        sizes = self.rng.choice([0, 1, 2, 3], count, p=[0.1, 0.6, 0.2, 0.1])
        return [self.label() if n == 1 else [self.label() for _ in range(n)] for n in sizes]

    def add(self):
        count = self.rng.choice([1, 30, 70, 150])
        self.model.add(self.rows(count), self.new_ids(count), self.labels(count))

    def replace(self):
        if not self.has_ids:
            return self.add()
        ids = self.some_ids(self.rng.choice([0.001, 0.05, 0.3, 1], p=[0.3, 0.4, 0.2, 0.1]))
        ids = self.rng.permutation(np.append(ids, self.new_ids(2)))
        self.model.add(self.rows(len(ids)), ids, self.labels(len(ids)))

    def remove(self):
        share = self.rng.choice([0.001, 0.05, 0.3, 1], p=[0.3, 0.4, 0.25, 0.05])
        self.model.remove(self.some_ids(share))

    def refuse(self):
        ids = np.append(self.some_ids(0.3), 2**50)
        with pytest.raises(ValueError, match=str(2**50)):
            self.model.index.remove(ids)
        bad = self.rows(len(ids))
        bad[-1, -1] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            self.model.index.add(bad, ids=ids if self.has_ids else None)

    def reload(self):
        old, file = self.model.index, io.BytesIO()
        if self.rng.random() < 0.6:
            old.save(file)
            self.model.index = gpuknn.load(io.BytesIO(file.getvalue()))
        else:
            self.model.index = pickle.loads(pickle.dumps(old))
        if k := min(5, old.n_samples_live_):
            Q, wanted = self.rows(10), self.wanted(10)
            new = self.model.index.kneighbors(Q, k, **wanted)
            assert_same_bits(new, old.kneighbors(Q, k, **wanted))

    def wanted(self, count):
        rng, ids = self.rng, np.append(self.model.ids(), 2**50)
        lengths = rng.choice([0, 3, 40, 300], count, p=[0.2, 0.4, 0.3, 0.1])
        choices = {
            "filter": rng.random(self.model.n_numbers) < rng.choice([0.05, 0.5, 0.9]),
            "labels": [self.label() if rng.random() < 0.9 else "none" for _ in range(count)],
            "include": rng.choice(ids, rng.choice([3, len(ids)])),
            "exclude": [
                rng.choice(ids, length) for length in lengths.clip(max=rng.choice([3, 300]))
            ],
        }
        return {name: value for name, value in choices.items() if rng.random() < 0.45}

    def recalls(self):
        model, rng, n_live = self.model, self.rng, len(self.model.items)
        model.check_contents(estimates=self.estimates)
        if not n_live:
            return []
        Q, k = self.rows(20), min(rng.choice([1, 5, 20]), n_live)
        found = [model.recall(Q, k, estimates=self.estimates, **self.wanted(20)) for _ in range(2)]
        if n_live > 5 and rng.random() < 0.15:
            found.append(model.recall(None, 5, estimates=self.estimates, **self.wanted(n_live)))
        if not self.estimates and rng.random() < 0.3:
            Q = None if rng.random() < 0.2 else Q
            radius = {"cosine": 0.2, "euclidean": 1.5}.get(model.index.effective_metric_, -4.0)
            model.check_radius(Q, radius, **self.wanted(n_live if Q is None else 20))
        return found


@pytest.mark.parametrize(
    "kind, has_ids",
    [*((kind, True) for kind in [*KINDS, *SCALAR_KINDS]), ("exact", False)],
)
def test_random_sequences(device, kind, has_ids, monkeypatch):
    rng = np.random.default_rng([has_ids, *kind.encode()])
    machine, recalls = Machine(kind, has_ids, rng), []
    for _ in range(25 if kind == "exact" else 10):
        machine.step()
        force_route(monkeypatch, exact=rng.random() < 0.3)
        recalls += machine.recalls()
    assert min(recalls) >= (1 if kind == "exact" else 0.7)
    assert np.mean(recalls) >= 0.95
