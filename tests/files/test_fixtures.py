"""Files and pickles from every earlier version still open, and give the answers they gave then."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn.base
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from tests.helpers.approximate import recall
from tests.helpers.model_files import MODELS, recorded_answers, rows
from tests.helpers.pickle_cases import CASES, report

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPENERS = {
    ".gpuknn": gpuknn.load,
    ".joblib": joblib.load,
    ".pickle": lambda path: pickle.loads(path.read_bytes()),
}
ALL_PATHS = sorted(path for path in FIXTURES.glob("*/*") if path.suffix in OPENERS)
PATHS = [path for path in ALL_PATHS if not path.parent.name.endswith("-cases")]
CASE_PATHS = [path for path in ALL_PATHS if path not in PATHS]
# These hold scikit-learn's own objects, whose pickles are tied to its version.
SCIKIT_LEARNS = ("classifier-routed", "delegated-object", "minibatch-sparse", "pipeline")

# Every global of gpuknn's that a pickle of format 1 can name. Fitting on a GPU added none.
RELEASED = {
    "_backends.plan.nearest": "NearestPlan",
    "_backends.plan.target": "Card override",
    "_backends.plan.tiles": "TilePlan",
    "_config": "config_context get_config set_config",
    "_parameters": "InvalidParameterError",
    "_persistence": "load",
    "_show_versions": "show_versions",
    "cluster._kmeans": "KMeans",
    "cluster._minibatch": "MiniBatchKMeans",
    "cluster._plusplus": "kmeans_plusplus",
    "dask._kmeans": "KMeans",
    "dask._sharded": "ShardedIndex",
    "io._read": "read_vectors",
    "metrics._argmin": "pairwise_distances_argmin pairwise_distances_argmin_min",
    "metrics._pairwise": "pairwise_distances",
    "neighbors._cagra": "CAGRAIndex",
    "neighbors._classification": "KNeighborsClassifier",
    "neighbors._delegate": "Delegate",
    "neighbors._fitted": "FittedRows",
    "neighbors._fitted_graph": "FittedGraph",
    "neighbors._fitted_lists": "FittedLists",
    "neighbors._ivf_flat": "IVFFlatIndex",
    "neighbors._ivf_pq": "IVFPQIndex",
    "neighbors._ragged": "RaggedArray",
    "neighbors._regression": "KNeighborsRegressor",
    "neighbors._transformer": "KNeighborsTransformer",
    "neighbors._unsupervised": "NearestNeighbors",
    "planning": "current_card nearest_centre",
}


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
    model = OPENERS[path.suffix](path)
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


def assert_reports_as_before(thing, path):
    found = {key: np.asarray(value) for key, value in report(thing).items()}
    tolerance = 1e-2 if "codes" in path.name else 1e-5
    for key, values in expected_of(path)["report"].items():
        if found[key].dtype.kind == "f":
            assert_allclose(found[key], values, rtol=tolerance, atol=1e-6, err_msg=key)
        else:
            assert_array_equal(found[key], values, err_msg=key)


def test_every_case_has_a_fixture():
    assert set(CASES) <= {path.stem for path in CASE_PATHS}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("path", CASE_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_anything_else_opens_whole(device, path):
    if path.stem.startswith("dask"):
        pytest.importorskip("distributed")
    if path.stem in SCIKIT_LEARNS and not sklearn.__version__.startswith("1.9."):
        pytest.skip("pickled with scikit-learn 1.9")
    has_kernel = not re.search("sparse|delegated", path.stem)
    with gpuknn.config_context(device=device if has_kernel else "cpu"):
        assert_reports_as_before(OPENERS[path.suffix](path), path)


def test_an_old_folder_of_shards_opens(tmp_path):
    pytest.importorskip("distributed")
    from gpuknn.dask import ShardedIndex
    from tests.helpers.dask_cluster import two_workers

    path = FIXTURES / "format-1-cases" / "dask-sharded.shards"
    with two_workers(tmp_path):
        assert_reports_as_before(ShardedIndex.load(path), path)


def test_every_name_in_an_old_pickle_is_found():
    pytest.importorskip("distributed")
    for module, names in RELEASED.items():
        for name in names.split():
            assert pickle.loads(f"cgpuknn.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize(
    ("opener", "name", "kind"),
    [("pickle", "plans.pickle", "list"), ("joblib", "cagra-fp16.joblib", "CAGRAIndex")],
)
def test_an_old_pickle_opens_in_a_process_that_has_not_imported_gpuknn(opener, name, kind):
    code = f"import sys, {opener}; print(type({opener}.load(open(sys.argv[1], 'rb'))).__name__)"
    child = subprocess.run(
        [sys.executable, "-c", code, FIXTURES / "format-1-cases" / name],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        check=True,
        timeout=120,
    )
    assert child.stdout.decode().strip() == kind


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


@pytest.mark.parametrize(
    "path",
    [
        path
        for path in ALL_PATHS
        if path.suffix == ".gpuknn" and path.with_suffix(".pickle").exists()
    ],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_an_old_file_and_its_pickle_are_saved_again_alike(path, tmp_path):
    if path.stem.startswith("dask"):
        pytest.importorskip("distributed")
    gpuknn.load(path).save(tmp_path / "loaded")
    OPENERS[".pickle"](path.with_suffix(".pickle")).save(tmp_path / "unpickled")
    assert (tmp_path / "loaded").read_bytes() == (tmp_path / "unpickled").read_bytes()
