"""Every example runs to its end. Each takes --size, and checks its own results."""

from __future__ import annotations

import importlib.util
import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

import gpuknn

pytestmark = pytest.mark.usefixtures("calibrates_small_k")

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted(FOLDER.glob("*.py"))
EMBEDDING = ["cluster_sentences.py", "semantic_search.py"]
NEEDS = {"scale_out.py": "distributed", **dict.fromkeys(EMBEDDING, "sentence_transformers")}
SIZES = {"scale_out.py": 1000, "tsne_from_graph.py": 300}


def skip_without_model(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} is not cached, and cannot be downloaded")


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_example_runs(script, tmp_path, monkeypatch, capsys):
    if script.name in NEEDS and not importlib.util.find_spec(NEEDS[script.name]):
        pytest.skip(f"needs {NEEDS[script.name]}")
    if script.name in EMBEDDING:
        skip_without_model(runpy.run_path(str(script))["MODEL"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "--size", str(SIZES.get(script.name, 2000))])
    with ExitStack() as stack:
        if NEEDS.get(script.name) == "distributed":
            from tests.helpers.dask_cluster import quick_workers

            stack.enter_context(quick_workers())
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def embed(texts):
    counts = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=64)
    return counts.transform(texts).toarray().astype(np.float32)


def test_patched_clustering_with_a_stand_in_for_its_model(tmp_path, capsys):
    gpuknn.patch_sklearn(verbose=True)
    try:
        example = runpy.run_path(str(FOLDER / "cluster_sentences.py"))
        example["demonstrate"](embed, 150, str(tmp_path / "topics.png"))
    finally:
        gpuknn.unpatch_sklearn()
    report = capsys.readouterr().err
    assert "HDBSCAN.fit_predict ran" in report and "LocalOutlierFactor.fit ran on the" in report
    assert (tmp_path / "topics.png").stat().st_size


def test_semantic_search_with_a_stand_in_for_its_model(device, capsys):
    example = runpy.run_path(str(FOLDER / "semantic_search.py"))
    entry = next(example["read_entries"]("logging"))
    example["demonstrate"](embed, 1000, [entry.summary])
    printed = capsys.readouterr().out
    assert f"anywhere  1.00  {entry.name}" in printed
    assert len(re.findall(r"in scipy +\S+ +scipy/", printed)) == 2
