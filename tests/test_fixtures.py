"""Files and pickles from every earlier version still open, and give the answers they gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import sklearn.base
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from model_files import MODELS, recorded_answers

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
