"""Imports run one way, use only scikit-learn's public names, and leave CUDA alone."""

import ast
import functools
import graphlib
import importlib
import os
import pickle
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
import pytest

import gpuknn
from gpuknn._core.device.operation import Operation

ROOT = Path(gpuknn.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))


@functools.cache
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


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SOURCES}
WHOLE = {*MODULES, *map(module_name, ROOT.rglob("*.pyi"))}
ENGINES = sorted(path.parent.name for path in ROOT.glob("_engines/*/__init__.py"))


def imported_modules(module):
    """Those of the package, whether a name is imported from them or they are imported whole."""
    names = within(imported_names(MODULES[module]), "gpuknn")
    return {name if name in WHOLE else name.rpartition(".")[0] for name in names} - {module}


def subject(module):
    """An engine, a part of the core, or a public module."""
    parts = module.split(".")
    return ".".join(parts[: 3 if parts[1:2] in (["_engines"], ["_core"]) else 2])


@pytest.mark.parametrize("unit", [str, subject], ids=["modules", "subjects"])
def test_there_is_no_circle(unit):
    needs = {}
    for module in MODULES:
        others = {unit(other) for other in imported_modules(module)} - {unit(module)}
        needs.setdefault(unit(module), set()).update(others)
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= set(needs)


def test_the_core_knows_no_engine_and_neither_knows_an_estimator():
    below = "gpuknn._core", "gpuknn._version"
    for folder, allowed in ("_core", below), ("_engines", (*below, "gpuknn._engines")):
        names = imports_under(folder)
        assert within(names, "gpuknn") == within(names, *allowed)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_is_used_only_through_its_init(engine):
    package = f"gpuknn._engines.{engine}"
    outside = [path for module, path in MODULES.items() if subject(module) != package]
    names = within(set().union(*map(imported_names, outside)), package)
    used = {name.rpartition(".")[0] for name in names}
    assert used
    assert used <= {package, f"{package}.cpu", f"{package}.gpu", f"{package}.plan"}


def test_only_gpu_code_uses_gpu_code():
    """So algorithms and planners run, and are tested, with no card."""
    for module in within(MODULES, "gpuknn._engines"):
        if "gpu" not in module.split(".") and module != subject(module):
            assert not [name for name in imported_modules(module) if "gpu" in name.split(".")]


def test_every_operation_runs_on_both_devices():
    declaring = [importlib.import_module(name) for name in MODULES if name.endswith(".ops")]
    operations = [op for ops in declaring for op in vars(ops).values() if isinstance(op, Operation)]
    assert operations
    assert not [op.__name__ for op in operations if len(op.implementations) != 2]


def test_files_are_read_with_nothing_that_runs_code():
    names = imports_under("_core/files") | imports_under("io")
    assert not within(names, "pickle", "joblib", "marshal", "cupy")
    assert not within(imports_under("_core/files"), "importlib")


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
