"""Runs the installed scikit-learn's own KMeans and neighbours tests on gpuknn.

    python -m tests.estimators.upstream_suite [--jobs N] [--selection FILE]

Nothing is copied: the test files are read from the installed wheel. There are two passes, each
shared out among some child processes.

1. Select. The tests run on watched subclasses of scikit-learn's own classes. A test counts if it
   passes, uses a public method of a swapped class and touches none of its private attributes.
   gpuknn plays no part here, so it cannot shrink its own denominator.
2. Judge. The selected tests run on gpuknn's classes, with the default ``device="auto"``. A failure,
   an error, a skip, a crash or a timeout all count as not passed.

Names are swapped inside the test modules only. scikit-learn itself is left as it is, so Isomap,
TSNE and the like stay an independent reference, and gpuknn can still delegate to the real classes.
"""

import argparse
import collections
import functools
import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pytest
import scipy
import sklearn
from threadpoolctl import threadpool_limits

SWAPPED = {
    "KMeans": "sklearn.cluster",
    "NearestNeighbors": "sklearn.neighbors",
    "KNeighborsClassifier": "sklearn.neighbors",
    "KNeighborsRegressor": "sklearn.neighbors",
    "KNeighborsTransformer": "sklearn.neighbors",
}
TEST_FILES = (
    "cluster/tests/test_k_means.py",
    "neighbors/tests/test_neighbors.py",
    "neighbors/tests/test_graph.py",
    "neighbors/tests/test_neighbors_pipeline.py",
)
PUBLIC_METHODS = {
    *("fit", "fit_predict", "fit_transform", "predict", "predict_proba", "transform", "score"),
    *("kneighbors", "kneighbors_graph", "radius_neighbors", "radius_neighbors_graph"),
    "get_feature_names_out",
}
TIMEOUT_SECONDS = 900

# What the running test has used: watched attributes when selecting, and backends when judging.
_used = {"public": set(), "private": set(), "backends": set()}


class Verdict(NamedTuple):
    left_out: collections.Counter
    """How many tests were not selected, for each reason."""
    selected: list
    failures: dict
    """Why each selected test that did not pass failed."""
    reached: collections.Counter
    """How many selected tests had ``"cpu"``, and ``"cuda"``, search or cluster."""

    def __str__(self):
        lines = [f"scikit-learn {sklearn.__version__}; left out:"]
        lines += [f"  {count:4d} {reason}" for reason, count in self.left_out.most_common()]
        lines += [f"FAIL {test}: {reason}" for test, reason in self.failures.items()]
        lines.append(
            f"{len(self.selected) - len(self.failures)} of {len(self.selected)} upstream tests "
            f"pass; {self.reached['cuda']} reached a GPU kernel, and {self.reached['cpu']} the CPU "
            "backend's search or clustering"
        )
        return "\n".join(lines)


def upstream_classes():
    return {name: getattr(importlib.import_module(path), name) for name, path in SWAPPED.items()}


def watched(cls):
    """Subclass ``cls`` so that it notes how a test uses it."""

    def __getattribute__(self, name):
        if name in PUBLIC_METHODS:
            _used["public"].add(f"{cls.__name__}.{name}")
        elif name.startswith("_") and not name.startswith("__"):
            caller = sys._getframe(1).f_code.co_filename
            if caller.replace(os.sep, "/").endswith(TEST_FILES):
                _used["private"].add(name)
        return cls.__getattribute__(self, name)

    return type(cls.__name__, (cls,), {"__getattribute__": __getattribute__})


def own_classes():
    """Return gpuknn's classes, and make its backends note each operation that they complete."""
    import gpuknn
    from gpuknn._engines.distances.ops import pairwise
    from gpuknn._engines.exact.ops import knn, rows_within
    from gpuknn._engines.kmeans.ops import make_partition, nearest_centres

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
    classes = {name: getattr(gpuknn, name) for name in SWAPPED}
    for (
        cls
    ) in classes.values():  # They subclass scikit-learn's, whose methods must not do the work.
        for name in PUBLIC_METHODS.intersection(dir(cls)) - {"get_feature_names_out"}:
            assert getattr(cls, name).__module__.startswith("gpuknn."), (cls, name)
    return classes


class SwapPlugin:
    """A pytest plugin that swaps the classes, and logs a line of JSON for each test of a shard."""

    def __init__(self, classes, selected, shard, log):
        self.classes, self.selected, self.shard, self.log = classes, selected, shard, log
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
        # Some tests are made from sets, whose order differs between processes.
        mine = set(sorted(item.nodeid for item in items)[self.shard])
        items[:] = [item for item in items if item.nodeid in mine]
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
    """Run one shard of a pass, as the job in ``folder`` says."""
    job = json.loads((folder / "job.json").read_text())
    if job["selected"] is None:
        classes, selected = {name: watched(cls) for name, cls in upstream_classes().items()}, None
    else:
        classes, selected = own_classes(), set(job["selected"])
    root = Path(sklearn.__file__).parent
    (folder / "pytest.ini").write_text("[pytest]\n")  # shuts out the project's settings
    options = ["-q", "--tb=line", "--disable-warnings", "-p", "no:cacheprovider"]
    options += ["-c", str(folder / "pytest.ini"), f"--rootdir={root}", f"--confcutdir={root}"]
    with open(folder / "log.jsonl", "w") as log:
        plugin = SwapPlugin(classes, selected, slice(job["shard"], None, job["jobs"]), log)
        return int(pytest.main(options + [str(root / file) for file in TEST_FILES], [plugin]))


def child_environment():
    paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
    # Upstream skips its float32 cases unless asked, and float32 is what a GPU runs.
    env = {"SKLEARN_RUN_FLOAT32_TESTS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}


def run_pass(selected, jobs):
    """Return each test's record. Without ``selected``, all run on scikit-learn's classes.

    Raises if a child ends early.
    """

    def run_shard(shard):
        with tempfile.TemporaryDirectory() as folder:
            job = {"selected": selected, "shard": shard, "jobs": jobs}
            Path(folder, "job.json").write_text(json.dumps(job))
            # A file, since a pipe stays open for as long as the tests' worker processes live.
            with open(Path(folder, "output.txt"), "w") as sink:
                status = subprocess.run(
                    [sys.executable, "-m", __spec__.name, "--child", folder],
                    env=child_environment(),
                    stdout=sink,
                    stderr=sink,
                    timeout=TIMEOUT_SECONDS,
                ).returncode
            log = Path(folder, "log.jsonl")
            lines = log.read_text().splitlines() if log.exists() else []
            if status not in (0, 1) or not lines:
                output = Path(folder, "output.txt").read_text(errors="replace")
                raise RuntimeError(f"pytest ended with status {status}:\n{output[-2000:]}")
            return [json.loads(line) for line in lines]

    with ThreadPoolExecutor(jobs) as pool:
        return {r["id"]: r for records in pool.map(run_shard, range(jobs)) for r in records}


def why_left_out(record):
    if record["outcome"] != "passed":
        return f"{record['outcome']} on scikit-learn's own classes"
    if record["private"]:
        return "touch a private attribute"
    if not record["public"]:
        return "use no swapped class"
    return None


def select(cache, jobs):
    """Return the records of the select pass, from the file ``cache`` if that is still valid."""
    key = [sklearn.__version__, scipy.__version__, np.__version__]
    key.append(hashlib.sha256(Path(__file__).read_bytes()).hexdigest())
    key += sorted(f"{k}={v}" for k, v in child_environment().items() if k.startswith("SKLEARN_"))
    if cache and cache.exists() and (stored := json.loads(cache.read_text()))["key"] == key:
        return stored["records"]
    records = run_pass(None, jobs)
    if cache:
        cache.write_text(json.dumps({"key": key, "records": records}))
    return records


def judge(cache=None, jobs=None):
    """Run both passes. Each process spends seconds on imports, so small machines use only one."""
    jobs = jobs or min(8, max(1, joblib.cpu_count() // 2))
    reasons = {test: why_left_out(record) for test, record in select(cache, jobs).items()}
    selected = sorted(test for test, reason in reasons.items() if reason is None)
    if not selected:
        raise RuntimeError("No upstream test was selected.")
    records = run_pass(selected, jobs)
    failures = {test: "not run" for test in selected if test not in records}
    failures |= {test: r["reason"] for test, r in records.items() if r["outcome"] != "passed"}
    reached = collections.Counter(name for r in records.values() for name in r["backends"])
    left_out = collections.Counter(filter(None, reasons.values()))
    return Verdict(left_out, selected, failures, reached)


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--jobs", type=int, help="processes for each pass")
    parser.add_argument("--selection", type=Path, help="keep and reuse the select pass here")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(args.child)
    started = time.monotonic()
    verdict = judge(args.selection, args.jobs)
    print(f"{verdict}\nin {time.monotonic() - started:.0f} s")
    return int(bool(verdict.failures))


if __name__ == "__main__":
    sys.exit(main())
