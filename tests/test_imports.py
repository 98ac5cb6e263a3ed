"""Imports run one way, use only scikit-learn's public names, and leave CUDA alone."""

import ast
import os
import pickle
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import numpy as np

import gpuknn

ROOT = Path(gpuknn.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))


def imported_names(path):
    """The dotted name of everything that a file imports, inside functions too."""
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{module}.{alias.name}" for alias in node.names)
    return names


def imports_under(folder):
    paths = [path for path in SOURCES if path.is_relative_to(ROOT / folder)]
    assert paths
    return set().union(*map(imported_names, paths))


def within(names, *packages):
    return {name for name in names if f"{name}.".startswith(tuple(f"{p}." for p in packages))}


def public_layer(names):
    """The estimators and functions: whatever is reached without a leading underscore."""
    return {name for name in within(names, "gpuknn") if not name.startswith("gpuknn._")}


def test_algorithms_know_only_the_protocol():
    names = imports_under("_algorithms")
    assert within(names, "gpuknn._backends") == within(names, "gpuknn._backends.protocol")
    assert not public_layer(names)
    assert not within(names, "cupy")


def test_backends_know_neither_algorithms_nor_estimators():
    names = imports_under("_backends")
    assert not within(names, "gpuknn._algorithms")
    assert not public_layer(names)


def test_protocol_depends_on_nothing_in_the_package():
    names = imports_under("_backends/protocol")
    assert within(names, "gpuknn") == within(names, "gpuknn._backends.protocol")


def test_cpu_backend_stands_alone():
    names = imports_under("_backends/cpu")
    allowed = within(names, "gpuknn._backends.cpu", "gpuknn._backends.protocol")
    assert within(names, "gpuknn", "cupy") == allowed


def test_files_are_read_with_nothing_that_runs_code():
    names = imports_under("_persistence") | imports_under("io")
    assert not within(names, "pickle", "joblib", "marshal", "cupy")
    assert not within(imports_under("_persistence"), "importlib")


def test_no_private_part_of_scikit_learn_is_imported():
    names = within(imports_under("."), "sklearn")
    assert names
    assert not {name for name in names if "._" in name.replace(".__version__", "")}


def test_import_construction_clone_and_loading_leave_cupy_alone(device, tmp_path):
    fitted = gpuknn.NearestNeighbors(device=device).fit(np.eye(6))
    fitted.save(tmp_path / "model")
    code = (
        "import pickle, sys, gpuknn, sklearn.base\n"
        "sklearn.base.clone(gpuknn.NearestNeighbors(device='cuda'))\n"
        "model = pickle.load(sys.stdin.buffer)\n"
        "repr(model), sklearn.base.clone(model), pickle.dumps(model)\n"
        "gpuknn.load(sys.argv[1]).save(sys.argv[1])\n"
        "print(sorted({'cupy', 'torch', 'h5py'} & set(sys.modules)))\n"
    )
    child = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model"],
        input=pickle.dumps(fitted),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        check=True,
        timeout=120,
    )
    assert child.stdout.decode().strip() == "[]"
