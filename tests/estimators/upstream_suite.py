"""Runs the installed scikit-learn's tests of the classes and functions that gpuknn has.

    python -m tests.estimators.upstream_suite

Nothing is copied: the test files are read from the installed wheel, and run in a child process on
gpuknn's classes, with the default ``device="auto"``. A test counts if it uses a swapped function or
a public method of a swapped class, and touches none of their private attributes.

The few that fail or skip run again on scikit-learn's own classes, and only that run can excuse
them: so gpuknn cannot shrink its own denominator. A crash or a timeout fails the whole suite.

Names are swapped inside the test modules only. scikit-learn itself is left as it is, so Isomap,
TSNE and the like stay an independent reference, and gpuknn can still delegate to the real classes.
"""

import collections
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import sklearn
from threadpoolctl import threadpool_limits

SWAPPED = {
    "KMeans": "sklearn.cluster",
    "DBSCAN": "sklearn.cluster",
    "dbscan": "sklearn.cluster",
    "HDBSCAN": "sklearn.cluster",
    "silhouette_samples": "sklearn.metrics",
    "silhouette_score": "sklearn.metrics",
    "NearestNeighbors": "sklearn.neighbors",
    "KNeighborsClassifier": "sklearn.neighbors",
    "KNeighborsRegressor": "sklearn.neighbors",
    "KNeighborsTransformer": "sklearn.neighbors",
    "RadiusNeighborsClassifier": "sklearn.neighbors",
    "RadiusNeighborsRegressor": "sklearn.neighbors",
    "RadiusNeighborsTransformer": "sklearn.neighbors",
    "LocalOutlierFactor": "sklearn.neighbors",
    "kneighbors_graph": "sklearn.neighbors",
    "radius_neighbors_graph": "sklearn.neighbors",
}
TEST_FILES = (
    "cluster/tests/test_k_means.py",
    "cluster/tests/test_dbscan.py",
    "cluster/tests/test_hdbscan.py",
    "metrics/cluster/tests/test_unsupervised.py",
    "neighbors/tests/test_neighbors.py",
    "neighbors/tests/test_graph.py",
    "neighbors/tests/test_lof.py",
    "neighbors/tests/test_neighbors_pipeline.py",
)
PUBLIC_METHODS = {
    *("fit", "fit_predict", "fit_transform", "predict", "predict_proba", "transform", "score"),
    *("kneighbors", "kneighbors_graph", "radius_neighbors", "radius_neighbors_graph"),
    *("decision_function", "score_samples", "dbscan_clustering", "get_feature_names_out"),
}
INHERITED = {"get_feature_names_out", "fit_predict"}
"""Those that may be scikit-learn's own, since they measure nothing themselves."""
COLUMNS = ("tests", "cuda", "cpu", "scikit-learn")
ON_PURPOSE = {"cluster/tests/test_hdbscan.py::test_hdbscan_default_copy_warning"}
"""It wants a warning that the default of ``copy`` will become True, which gpuknn's already is. It
still counts, and is shown, as a failure."""
TIMEOUT_SECONDS = 900

# What the running test has used: the classes' attributes, and gpuknn's backends.
_used = {"public": set(), "private": set(), "backends": set()}


class Verdict(NamedTuple):
    left_out: collections.Counter
    """How many tests were not selected, for each reason."""
    selected: list
    failures: dict
    """Why each selected test that did not pass failed."""
    reached: collections.Counter
    """How many selected tests had ``"cpu"``, ``"cuda"`` and ``"scikit-learn"`` do some work."""
    shares: dict
    """The same for the tests of each swapped name, with all of those under ``"tests"``."""

    def __str__(self):
        lines = [f"scikit-learn {sklearn.__version__}; left out:"]
        lines += [f"  {count:4d} {reason}" for reason, count in self.left_out.most_common()]
        lines += [f"FAIL {test}: {reason}" for test, reason in self.failures.items()]
        lines.append(f"{'':28}" + "".join(f"{column:>14}" for column in COLUMNS))
        for name, counts in self.shares.items():
            lines.append(f"{name:28}" + "".join(f"{counts[column]:14d}" for column in COLUMNS))
        lines.append(
            f"{len(self.selected) - len(self.failures)} of {len(self.selected)} upstream tests "
            f"pass; {self.reached['cuda']} reached a GPU kernel, {self.reached['cpu']} the CPU "
            f"backend's search or clustering, and {self.reached['scikit-learn']} delegated a call"
        )
        return "\n".join(lines)


def upstream_classes():
    return {name: getattr(importlib.import_module(path), name) for name, path in SWAPPED.items()}


def watching(cls):
    """Return a ``__getattribute__`` for ``cls`` that notes how a test uses it."""
    original = cls.__getattribute__

    def __getattribute__(self, name):
        if name in PUBLIC_METHODS:
            _used["public"].add(f"{cls.__name__}.{name}")
        elif name.startswith("_") and not name.startswith("__"):
            caller = sys._getframe(1).f_code.co_filename
            if caller.replace(os.sep, "/").endswith(TEST_FILES):
                _used["private"].add(name)
        return original(self, name)

    return __getattribute__


def watched(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        _used["public"].add(function.__name__)
        return function(*args, **kwargs)

    return call


def reference_classes():
    """Watched subclasses, so that Isomap's use of the real ones is not taken for a test's."""
    return {
        name: type(name, (cls,), {"__getattribute__": watching(cls)})
        if isinstance(cls, type)
        else watched(cls)
        for name, cls in upstream_classes().items()
    }


def own_classes():
    """Return gpuknn's classes, and make its backends note each operation that they complete."""
    from gpuknn._core.base import report
    from gpuknn._engines.distances.ops import pairwise
    from gpuknn._engines.exact.ops import knn, rows_within
    from gpuknn._engines.kmeans.ops import make_partition, nearest_centres
    from gpuknn._patch import SWAPS
    from gpuknn.cluster import _dbscan, _linkers
    from gpuknn.metrics import _silhouette

    def noted(operation):
        @functools.wraps(operation)
        def run(backend, *args, **kwargs):
            result = operation(backend, *args, **kwargs)
            _used["backends"].add(backend.name.partition(":")[0])
            return result

        return run

    # Those that search or cluster. On a GPU, none returns without running a kernel.
    for operation in knn, rows_within, nearest_centres, pairwise, make_partition:
        for kind, function in operation.implementations.items():
            operation.implementations[kind] = noted(function)
    for module, name in (
        (_dbscan, "dbscan"),
        (_linkers, "spanning_tree"),
        (_silhouette, "silhouettes"),
    ):
        setattr(module, name, noted(getattr(module, name)))
    report.note_backend = lambda name, reason: _used["backends"].add(name)  # for delegation alone
    classes = {name: SWAPS[name].ours for name in SWAPPED}
    for key, cls in classes.items():
        if not isinstance(cls, type):
            classes[key] = watched(cls)
            continue
        cls.__getattribute__ = watching(cls)
        # They subclass scikit-learn's, whose methods must not do the work.
        for name in PUBLIC_METHODS.intersection(dir(cls)) - INHERITED:
            assert getattr(cls, name).__module__.startswith("gpuknn."), (cls, name)
    return classes


class SwapPlugin:
    """A pytest plugin that swaps the classes, and logs a line of JSON for each test."""

    def __init__(self, classes, selected, log):
        self.classes, self.selected, self.log = classes, selected, log
        self.upstream = upstream_classes()

    def swap(self, value):
        for name, original in self.upstream.items():
            if value is original:
                return self.classes[name]
            if type(value) is original:
                return self.classes[name](**value.get_params(deep=False))
        if type(value) in (list, tuple):
            items = [self.swap(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(items)
        if isinstance(value, types.ModuleType) and value.__name__ in SWAPPED.values():
            view = types.ModuleType(value.__name__)  # for `neighbors.NearestNeighbors`
            vars(view).update({k: self.classes.get(k, v) for k, v in vars(value).items()})
            return view
        return value

    def pytest_collection_modifyitems(self, items):
        # The data is tiny, and on shared cores spinning thread pools cost minutes.
        # OMP_NUM_THREADS would not do: scikit-learn's conftest overrides it.
        threadpool_limits(1)
        if self.selected is not None:
            items[:] = [item for item in items if item.nodeid in self.selected]
        for module in {item.module for item in items}:
            names = vars(module)
            names.update({key: self.swap(value) for key, value in names.items()})
        for item in items:
            if hasattr(item, "callspec"):
                params = item.callspec.params
                params.update({key: self.swap(value) for key, value in params.items()})

    def pytest_runtest_setup(self, item):
        # Some tests draw from shared generators. Reseed them, so that a test sees the same data in
        # both passes whichever tests ran before it.
        np.random.seed(0)  # noqa: NPY002
        if isinstance(getattr(item.module, "rng", None), np.random.RandomState):
            item.module.rng.seed(0)

    def pytest_runtest_logstart(self):
        for names in _used.values():
            names.clear()

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else str(report.longrepr or "")
        record = {"id": report.nodeid, "outcome": report.outcome}
        record["reason"] = " ".join(reason.split())[:200]
        record |= {kind: sorted(names) for kind, names in _used.items()}
        print(json.dumps(record), file=self.log, flush=True)


def child(folder):
    """Run the tests that ``folder`` names on scikit-learn's classes, or else all on gpuknn's."""
    selected = json.loads((folder / "selected.json").read_text())
    classes = own_classes() if selected is None else reference_classes()
    root = Path(sklearn.__file__).parent
    (folder / "pytest.ini").write_text("[pytest]\n")  # shuts out the project's settings
    options = ["-q", "--tb=line", "--disable-warnings", "-p", "no:cacheprovider"]
    options += ["-c", str(folder / "pytest.ini"), f"--rootdir={root}", f"--confcutdir={root}"]
    with open(folder / "log.jsonl", "w") as log:
        plugin = SwapPlugin(classes, selected, log)
        return int(pytest.main(options + [str(root / file) for file in TEST_FILES], [plugin]))


def run_child(selected=None):
    """Return each test's record. Raises if the child ends early."""
    # Upstream skips its float32 cases unless asked, and float32 is what a GPU runs.
    env = {"SKLEARN_RUN_FLOAT32_TESTS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "log.jsonl"), Path(folder, "output.txt")
        Path(folder, "selected.json").write_text(json.dumps(selected))
        # A file, since a pipe stays open for as long as the tests' worker processes live.
        with open(output, "w") as sink:
            command = [sys.executable, "-m", __spec__.name, folder]
            status = subprocess.call(
                command, env=env, stdout=sink, stderr=sink, timeout=TIMEOUT_SECONDS
            )
        records = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
        if status not in (0, 1) or not records:
            ending = output.read_text(errors="replace")[-2000:]
            raise RuntimeError(f"pytest ended with status {status}:\n{ending}")
    return {record["id"]: record for record in records}


def why_left_out(record):
    if record["outcome"] != "passed":
        return f"{record['outcome']} on scikit-learn's own classes"
    if record["private"]:
        return "touch a private attribute"
    if not record["public"]:
        return "use no swapped name"
    return None


def judge():
    records = run_child()
    unpassed = [test for test, record in records.items() if record["outcome"] != "passed"]
    references = run_child(unpassed) if unpassed else {}
    reasons = {
        test: why_left_out(references[test] if test in unpassed else record)
        for test, record in records.items()
    }
    selected = [test for test, reason in reasons.items() if reason is None]
    shares = {name: collections.Counter() for name in SWAPPED}
    for record in map(records.get, selected):
        for name in shares.keys() & {used.partition(".")[0] for used in record["public"]}:
            shares[name].update(["tests", *record["backends"]])
    return Verdict(
        left_out=collections.Counter(filter(None, reasons.values())),
        selected=selected,
        failures={test: records[test]["reason"] for test in unpassed if reasons[test] is None},
        reached=collections.Counter(name for t in selected for name in records[t]["backends"]),
        shares=shares,
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(child(Path(sys.argv[1])))
    print(verdict := judge())
    sys.exit(bool(verdict.failures.keys() - ON_PURPOSE))
