"""Every example runs to its end. Each takes --size, and checks its own results."""

from __future__ import annotations

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

import gpuknn

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted(FOLDER.glob("*.py"))
NEEDS = {"scale_out.py": "distributed", "semantic_search.py": "sentence_transformers"}
SIZES = {"tsne_from_graph.py": 300}


def skip_without_model(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} is not cached, and cannot be downloaded")


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_example_runs(script: Path, tmp_path: Path) -> None:
    if script.name in NEEDS and not importlib.util.find_spec(NEEDS[script.name]):
        pytest.skip(f"needs {NEEDS[script.name]}")
    if script.name == "semantic_search.py":
        skip_without_model(runpy.run_path(str(script))["MODEL"])
    # The example must import the gpuknn under test, which need not be installed.
    search_path = [str(Path(gpuknn.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, script, "--size", str(SIZES.get(script.name, 2000))],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr


def test_semantic_search_with_a_stand_in_for_its_model(device, capsys):
    def embed(texts):
        counts = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=64)
        return counts.transform(texts).toarray().astype(np.float32)

    example = runpy.run_path(str(FOLDER / "semantic_search.py"))
    entry = next(example["read_entries"]("logging"))
    example["demonstrate"](embed, 1000, [entry.summary])
    printed = capsys.readouterr().out
    assert f"anywhere  1.00  {entry.name}" in printed
    assert len(re.findall(r"in scipy +\S+ +scipy/", printed)) == 2
