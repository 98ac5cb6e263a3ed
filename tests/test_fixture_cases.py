"""Whatever else a release could save or pickle opens whole: see pickle_cases.py."""

import json
import pickle
import re
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from pickle_cases import CASES, report

FIXTURES = Path(__file__).parent / "fixtures"
OPENERS = {
    ".gpuknn": gpuknn.load,
    ".joblib": joblib.load,
    ".pickle": lambda path: pickle.loads(path.read_bytes()),
}
PATHS = sorted(path for path in FIXTURES.glob("*-cases/*") if path.suffix in OPENERS)
# These hold scikit-learn's own objects, whose pickles are tied to its version.
SCIKIT_LEARNS = ("classifier-routed", "delegated-object", "minibatch-sparse", "pipeline")


def assert_reports_as_before(thing, path):
    expected = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))["report"]
    found = {key: np.asarray(value) for key, value in report(thing).items()}
    # With no vectors the distances are estimates, which a GPU may sum in fp16.
    tolerance = 1e-2 if "codes" in path.name else 1e-5
    for key, values in expected.items():
        if found[key].dtype.kind == "f":
            assert_allclose(found[key], values, rtol=tolerance, atol=1e-6, err_msg=key)
        else:
            assert_array_equal(found[key], values, err_msg=key)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_and_says_what_it_said(device, path):
    if path.stem.startswith("dask"):
        pytest.importorskip("distributed")
    if path.stem in SCIKIT_LEARNS and not sklearn.__version__.startswith("1.9."):
        pytest.skip("pickled with scikit-learn 1.9")
    with gpuknn.config_context(device="cpu" if re.search("sparse|delegated", path.stem) else device):
        assert_reports_as_before(OPENERS[path.suffix](path), path)


def test_every_case_has_a_pickle():
    assert set(CASES) <= {path.stem for path in PATHS if path.suffix == ".pickle"}


def test_an_old_folder_of_shards_opens():
    distributed = pytest.importorskip("distributed")
    from gpuknn.dask import ShardedIndex

    path = FIXTURES / "format-1-cases" / "dask-sharded.shards"
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        assert_reports_as_before(ShardedIndex.load(path), path)
