"""`patch_sklearn`, ``python -m gpuknn`` and ``%load_ext gpuknn``."""

import copyreg
import importlib
import pickle
import subprocess
import sys
from contextlib import contextmanager

import joblib
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, feature_selection, manifold, metrics, mixture, neighbors
from sklearn.base import clone
from sklearn.datasets import make_blobs
from threadpoolctl import threadpool_limits

import gpuknn
from gpuknn import __main__ as command_line
from gpuknn._core.device.gpu import runtime
from gpuknn._patch import SWAPS

X, Y = make_blobs([70, 25, 25], 4, cluster_std=4, random_state=0)


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    gpuknn.unpatch_sklearn()


@contextmanager
def patched(**options):
    gpuknn.patch_sklearn(**options)
    yield
    gpuknn.unpatch_sklearn()


def state():
    modules = {name: m for name, m in sys.modules.items() if name.startswith("sklearn")}
    names = {(name, key): v for name, m in modules.items() for key, v in vars(m).items()}
    swapped = {place: value for place, value in names.items() if place[1] in SWAPS}
    kinds = [type(each) for each in (metrics.pairwise, *(swap.ours for swap in SWAPS.values()))]
    return swapped, dict(copyreg.dispatch_table), kinds


def test_every_shared_name_is_replaced_and_restored():
    packages = cluster, metrics, neighbors
    shared = [(p, name) for p in packages for name in gpuknn.__all__ if hasattr(p, name)]
    assert len(shared) >= 20
    before = state()
    assert not any(getattr(package, name) is getattr(gpuknn, name) for package, name in shared)
    gpuknn.patch_sklearn(verbose=True)
    with patched():
        assert all(getattr(package, name) is getattr(gpuknn, name) for package, name in shared)
        assert metrics.pairwise.pairwise_distances is gpuknn.pairwise_distances
    assert state() == before


USERS = {
    "Isomap.fit": lambda: manifold.Isomap(n_neighbors=9, eigen_solver="dense").fit(X).dist_matrix_,
    "LocallyLinearEmbedding": lambda: abs(manifold.LocallyLinearEmbedding().fit_transform(X)),
    "trustworthiness": lambda: manifold.trustworthiness(X, X[:, :2]),
    "TSNE": lambda: manifold.TSNE(perplexity=5, max_iter=250).fit_transform(X[:20]),
    "SpectralClustering": lambda: cluster.SpectralClustering(
        3, affinity="nearest_neighbors", random_state=0
    ).fit_predict(X),
    "MeanShift": lambda: cluster.MeanShift(bin_seeding=True).fit(X).cluster_centers_,
    "GaussianMixture": lambda: mixture.GaussianMixture(3, random_state=0).fit(X).means_,
    "mutual_info": lambda: feature_selection.mutual_info_classif(X, Y, random_state=0),
}


@pytest.mark.filterwarnings("ignore:Graph is not fully connected")
@pytest.mark.parametrize("name", USERS)
def test_scikit_learn_uses_ours_and_keeps_its_answers(device, name, capsys):
    with threadpool_limits(1, "openmp"):  # On so few rows, its threads only wait for each other.
        expected = USERS[name]()
        with patched(verbose=True):
            assert_allclose(USERS[name](), expected, atol=1e-7)
    report = capsys.readouterr().err
    assert ("on the CPU, because device is 'cpu'" if device == "cpu" else "on the GPU") in report
    assert name != "SpectralClustering" or (
        "kneighbors_graph ran" in report and "k_means" in report
    )


def test_what_scikit_learn_measures_keeps_its_bits():
    def answers(rows=X[:40].astype(np.float32)):  # noqa: B008
        yield cluster.OPTICS().fit(rows).reachability_
        yield cluster.HDBSCAN(metric="cosine", copy=True).fit(rows).probabilities_
        yield cluster.dbscan(rows, 5)[1]
        yield metrics.silhouette_samples(rows, Y[:40], metric="manhattan")

    expected = list(answers())
    with patched(), gpuknn.config_context(device="cpu"):
        for found, true in zip(answers(), expected, strict=True):
            assert_array_equal(found, true, strict=True)


@pytest.mark.parametrize("is_imported", [True, False])
def test_imbalanced_learn(is_imported, monkeypatch, capsys):
    def resample():
        under = importlib.import_module("imblearn.under_sampling")
        cleaner = under.OneSidedSelection(n_neighbors=neighbors.KNeighborsClassifier(1))
        rows = importlib.import_module("imblearn.over_sampling").SMOTE(random_state=0)
        return cleaner.set_params(random_state=0).fit_resample(*rows.fit_resample(X, Y))[0]

    pytest.importorskip("imblearn")
    expected = resample()
    for name in [name for name in sys.modules if name.startswith("imblearn") and not is_imported]:
        monkeypatch.delitem(sys.modules, name)
    with patched(verbose=True):
        assert_allclose(resample(), expected)
    assert "NearestNeighbors.kneighbors ran" in capsys.readouterr().err
    assert_allclose(resample(), expected)  # It takes scikit-learn's own classifier again.
    assert sys.modules["imblearn.utils._validation"].NearestNeighbors is neighbors.NearestNeighbors


def test_models_cross_the_patch_both_ways():
    theirs = neighbors.KNeighborsClassifier().fit(X, Y)
    pickled = pickle.dumps(theirs)
    with patched():
        ours = neighbors.KNeighborsClassifier().fit(X, Y)
        for model in theirs, pickle.loads(pickled), pickle.loads(pickle.dumps(theirs)), ours:
            assert isinstance(model, neighbors.KNeighborsClassifier)
            assert not isinstance(model, neighbors.NearestNeighbors)
            assert type(clone(model)) is type(model)
            assert_array_equal(model.predict(X), theirs.predict(X))
        assert_array_equal(neighbors.NearestNeighbors().fit(theirs)._fit_X, X)
        pickled = pickle.dumps(ours)
    assert not isinstance(theirs, gpuknn.KNeighborsClassifier)
    assert_array_equal(pickle.loads(pickled).predict(X), theirs.predict(X))


def test_what_has_no_kernel_still_reaches_the_original(capsys):
    def calls(rows=scipy.sparse.csr_array(X)):  # noqa: B008
        yield cluster.KMeans(3, random_state=0).fit(rows).cluster_centers_
        yield cluster.MiniBatchKMeans(3, random_state=0).partial_fit(rows).cluster_centers_
        yield cluster.kmeans_plusplus(rows, 3, random_state=0)[0]
        yield neighbors.LocalOutlierFactor(metric="cosine").fit(rows).negative_outlier_factor_
        yield cluster.DBSCAN(5).fit_predict(rows)
        yield metrics.silhouette_score(rows, Y)
        yield metrics.pairwise_distances(rows, metric="cosine")
        yield metrics.pairwise_distances_argmin(rows, rows[:3], metric="cosine")

    expected = list(calls())
    with patched(verbose=True):
        for found, true in zip(calls(), expected, strict=True):
            assert_allclose(found, true)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == len(expected)
    ending = " ran in scikit-learn, because there is no kernel for sparse input"
    assert all(line.startswith(f"gpuknn: {__name__}:") and ending in line for line in lines)


@pytest.mark.small
def test_a_line_is_reported_once_and_only_if_asked(device, capsys):
    with patched():
        model = neighbors.KNeighborsRegressor().fit(X, Y)
    assert not capsys.readouterr().err
    with patched(verbose=True):
        for _ in range(3):
            model.fit(X, Y).score(X, Y)
    place = "on the CPU, because device is 'cpu'" if device == "cpu" else "on the GPU (cuda:0)"
    lines = [line.split(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == [f"KNeighborsRegressor.{name} ran {place}" for name in ("fit", "score")]


def test_a_forked_process_fits_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(runtime, "_forked", True)
    with patched(verbose=True):
        assert cluster.KMeans(3).fit(X).device_ == "cpu"
    assert "because CUDA cannot be used after fork" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="after fork"):
        gpuknn.KMeans(3).fit(X)


def test_a_tensor_on_the_host_is_answered_as_scikit_learn_would():
    torch = pytest.importorskip("torch")
    with patched():
        assert type(cluster.KMeans(3).fit_predict(torch.from_numpy(X))) is np.ndarray
    assert type(gpuknn.KMeans(3).fit_predict(torch.from_numpy(X))) is torch.Tensor


def test_a_worker_is_patched_for_a_task():
    def searcher():
        return type(manifold.Isomap(n_neighbors=9).fit(X).nbrs_)

    with patched():
        kinds = joblib.Parallel(2, backend="loky")([joblib.delayed(searcher)()])
    assert kinds == [gpuknn.NearestNeighbors]


def is_patched():
    return cluster.KMeans is gpuknn.KMeans


def test_a_task_leaves_its_worker_as_it_was():
    """This process plays the worker, since a real one's next task could go to another."""
    batch = joblib.parallel.BatchedCalls([joblib.delayed(is_patched)()], "sequential")
    with patched():
        task = pickle.dumps(batch)
        assert pickle.loads(task)() == [True] and is_patched()
    assert pickle.loads(task)() == [True] and not is_patched()
    assert pickle.loads(pickle.dumps(batch))() == [False]


SCRIPT = """
import pickle, sys
from sklearn.cluster import KMeans
from sibling import ROWS

class Mine:
    pass

pickle.dumps(Mine())
print(__name__, sys.argv[1:], type(KMeans(1).fit(ROWS)).__module__[:6])
sys.exit(3)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sibling.py").write_text("ROWS = [[0], [1]]")
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def test_the_command_runs_a_script(script):
    command = [sys.executable, "-m", "gpuknn", "-v", script, "-m", "--help", "--", "-v"]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stdout) == (3, "__main__ ['-m', '--help', '--', '-v'] gpuknn\n")
    assert "gpuknn: script.py:10: KMeans.fit ran on the " in child.stderr


def test_the_command_runs_a_module(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", ["gpuknn", "-m", "script", "-v", "--", "x"])
    with pytest.raises(SystemExit, match="3"):
        command_line.main()
    assert capsys.readouterr() == ("__main__ ['-v', '--', 'x'] gpuknn\n", "")


@pytest.mark.parametrize(
    "arguments, words",
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["no.py"], "no such"),
        (["--check", "x.py"], "takes no"),
    ],
)
def test_the_command_needs_something_to_run(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpuknn", *arguments])
    with pytest.raises(SystemExit, match="2"):
        command_line.main()
    assert words in capsys.readouterr().err


def test_the_command_runs_the_check_unpatched(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpuknn", "--check"])
    monkeypatch.setattr("gpuknn._check.main", lambda: 7 + is_patched())
    assert command_line.main() == 7


def test_the_ipython_extension(tmp_path, monkeypatch):
    ipython = pytest.importorskip("IPython")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    shell = ipython.InteractiveShell(ipython_dir=str(tmp_path), config=config)
    for magic in "load_ext", "unload_ext", "reload_ext":
        cell = f"%{magic} gpuknn\nfrom sklearn.cluster import KMeans"
        shell.run_cell(cell).raise_error()
        assert (shell.user_ns["KMeans"] is gpuknn.KMeans) == (magic != "unload_ext")
