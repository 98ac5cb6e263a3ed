"""Finds functions by what they do: a semantic search of the documentation of installed packages.

It builds an index of sentence embeddings, tunes it, filters it by package, saves it and loads it.
Install gpuknn's ``semantic-search`` extra. The first run downloads a model of 90 MB.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpuknn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("sklearn", "scipy", "numpy", "asyncio", "email", "logging")
QUESTIONS = (
    "group similar points together",
    "solve a system of linear equations",
    "wait until a task has finished",
)
N_NEIGHBORS = 10
TARGET_RECALL = 0.98

Embed = Callable[[list[str]], np.ndarray]


class Entry(NamedTuple):
    package: str
    name: str
    summary: str


def read_entries(package: str) -> Iterator[Entry]:
    """Yield the first paragraph on each public function and class, without importing them."""
    root = Path(importlib.util.find_spec(package).origin).parent
    for path in sorted(root.rglob("*.py")):
        if "tests" in path.relative_to(root).parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_named = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if is_named and not node.name.startswith("_") and (text := ast.get_docstring(node)):
                name = f"{path.relative_to(root.parent).as_posix()}: {node.name}"
                yield Entry(package, name, " ".join(text.split("\n\n")[0].split()))


def collect(size: int) -> list[Entry]:
    """Return at most `size` entries with distinct summaries, shuffled."""
    entries: dict[str, Entry] = {}
    for package in PACKAGES:
        for entry in islice(read_entries(package), size // len(PACKAGES)):
            entries.setdefault(entry.summary, entry)
    found = list(entries.values())
    return [found[number] for number in np.random.default_rng(0).permutation(len(found))]


def recall(index: gpuknn.CAGRAIndex, X: np.ndarray, queries: np.ndarray) -> float:
    exact, _ = gpuknn.NearestNeighbors(metric="cosine").fit(X).kneighbors(queries, N_NEIGHBORS)
    distances, _ = index.kneighbors(queries)
    return float(np.mean(distances <= exact[:, -1:] + 1e-6))


def demonstrate(embed: Embed, size: int, questions: list[str]) -> None:
    entries = collect(size)
    X, packages = embed([entry.summary for entry in entries]), [entry.package for entry in entries]
    index = gpuknn.CAGRAIndex(N_NEIGHBORS, metric="cosine", random_state=0).fit(X)
    print(f"{len(X)} summaries of {X.shape[1]} dimensions, on {index.device_}")

    # People type a few words, which lie further from the summaries than those do from each other.
    # So tune on queries like theirs: here, the words of the names. Others then test the result.
    names = dict.fromkeys(entry.name.split()[-1].replace("_", " ") for entry in entries)
    for_tuning, for_testing = np.array_split(embed(list(names)[:2000]), 2)
    print(f"built: itopk_size={index.itopk_size_}, recall {recall(index, X, for_testing):.3f}")
    index.tune(for_tuning, TARGET_RECALL)
    tuned = recall(index, X, for_testing)
    print(f"tuned: itopk_size={index.itopk_size_}, recall {tuned:.3f}")
    assert tuned >= TARGET_RECALL - 0.02

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "docstrings.gpuknn")
        index.save(path)
        print(f"saved: {path.stat().st_size / 2**20:.1f} MiB")
        loaded = gpuknn.load(path)
    assert loaded.itopk_size_ == index.itopk_size_
    assert abs(recall(loaded, X, for_testing) - tuned) < 0.005

    in_scipy = np.array(packages) == "scipy"
    for question, query in zip(questions, embed(questions), strict=True):
        print(f"\n{question}")
        for scope, mask in ("anywhere", None), ("in scipy", in_scipy):
            distances, rows = loaded.kneighbors(query[None], 2, filter=mask)
            assert mask is None or mask[rows].all()
            for distance, row in zip(distances[0], rows[0], strict=True):
                _, name, summary = entries[row]
                print(f"  {scope}  {1 - distance:.2f}  {name}\n{'':18}{summary[:80]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=list(QUESTIONS))
    parser.add_argument("--size", type=int, default=30_000, help="the most docstrings to read")
    options = parser.parse_args()
    if options.size < 1000:
        parser.error("--size must be at least 1000")

    from sentence_transformers import SentenceTransformer

    demonstrate(SentenceTransformer(MODEL).encode, options.size, options.questions)


if __name__ == "__main__":
    main()
