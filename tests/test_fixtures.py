"""Files and pickles from every earlier version still open, and give the answers they gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import sklearn.base
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from approximate import recall
from model_files import MODELS, recorded_answers, rows

FIXTURES = Path(__file__).parent / "fixtures"
PATHS = sorted([*FIXTURES.glob("*/*.gpuknn"), *FIXTURES.glob("*/*.pickle")])


def expected_of(path):
    return json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("suffix", [".gpuknn", ".pickle"])
def test_every_class_has_a_fixture(suffix):
    covered = {expected_of(path)["class"] for path in PATHS if path.suffix == suffix}
    assert covered == {type(model).__name__ for model in MODELS.values()}


@pytest.mark.filterwarnings("error::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_old_model_gives_its_answers(device, path, monkeypatch):
    monkeypatch.setattr(sklearn.base, "__version__", "99.0")
    model = gpuknn.load(path) if path.suffix == ".gpuknn" else pickle.loads(path.read_bytes())
    expected = expected_of(path)
    assert type(model) is getattr(gpuknn, expected["class"])
    found = recorded_answers(model, np.array(expected["queries"], np.float32))
    # With no vectors the distances are estimates, which a GPU may sum in fp16.
    tolerance = 1e-2 if getattr(model, "store_vectors", "device") is None else 1e-5
    for name, values in expected["answers"].items():
        if found[name].dtype.kind == "f":
            assert_allclose(found[name], values, rtol=tolerance, atol=1e-6)
        else:
            assert_array_equal(found[name], values)


def test_an_old_index_gets_the_recall_that_it_lacked(device):
    """It was calibrated on rows that have copies, reported 1.0, and found 0.59."""
    index = gpuknn.load(FIXTURES / "format-1-copies" / "ivf-flat.gpuknn")
    X, Q = rows(150).repeat(10, axis=0), rows(500, seed=2)
    assert index.recall_ is None
    assert recall(index.kneighbors(Q)[1], Q, X) >= 0.93
    assert index.recall_ >= 0.95


@pytest.mark.parametrize("name", ["format-1/cagra", "format-1-updates/ivf-pq-updated"])
def test_an_old_index_calibrates_once_and_is_saved_again(device, name, tmp_path):
    index, Q = pickle.loads((FIXTURES / f"{name}.pickle").read_bytes()), rows(100, seed=2)
    expected = index.kneighbors(Q)
    index.save(tmp_path / "index")
    again = gpuknn.load(tmp_path / "index")
    assert again.recall_ == index.recall_ >= 0.95
    assert_array_equal(again.kneighbors(Q), expected)


def test_old_codes_keep_their_settings_and_their_recall_as_rows_drift(device):
    index = gpuknn.load(FIXTURES / "format-1-copies" / "ivf-pq-codes.gpuknn")
    X, Q, new = rows(1500), rows(500, seed=2), 5 * rows(300, seed=3) + 8
    before = recall(index.kneighbors(Q)[1], Q, X)
    assert index.recall_ == pytest.approx(before, abs=0.03)
    found = index.add(new).kneighbors(5 * Q + 8)[1]
    assert recall(found, 5 * Q + 8, np.vstack([X, new])) >= before
