"""Makes the data set `sentences`: embeddings of the sentences in public packages' docstrings.

Save it as sentences.npy in the cache folder. It needs gpuknn's ``semantic-search`` extra, and the
first run downloads a model of 90 MB. The sentences are distinct and shuffled, and their rows are
384 wide and float16.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("sklearn", "scipy", "numpy", "matplotlib", "pandas", "torch")
DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
PROSE = re.compile(r"[A-Z][a-z]*( [\w'`(),-]+){3,24}")
BATCH = 2000


def read_sentences(package: str) -> Iterator[str]:
    """Yield the sentences of 4 to 25 words, or none if the package is not installed."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return
    for path in Path(spec.origin).parent.rglob("*.py"):
        try:
            nodes = ast.walk(ast.parse(path.read_bytes()))
        except SyntaxError:
            continue
        for text in (ast.get_docstring(node) for node in nodes if isinstance(node, DOCUMENTED)):
            pieces = re.split(r"[.:]\s|\.$|\n\n|\n\s*(?=[A-Z][a-z])", text or "")
            yield from filter(PROSE.fullmatch, (" ".join(piece.split()) for piece in pieces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", type=int, default=58_500, help="the most sentences to embed")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this CPU time")
    options = parser.parse_args()

    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL)
    # The model ignores case.
    distinct = sorted({text.lower() for name in PACKAGES for text in read_sentences(name)})
    order = np.random.default_rng(0).permutation(len(distinct))[: options.size]
    parts = []
    for start in range(0, len(order), BATCH):
        texts = [distinct[number] for number in order[start : start + BATCH]]
        parts.append(model.encode(texts).astype(np.float16))
        seconds = time.process_time()
        print(f"{start + len(texts):,} of {len(distinct):,} in {seconds:.0f} s", flush=True)
        if seconds > options.seconds:
            break
    options.output.parent.mkdir(parents=True, exist_ok=True)
    np.save(options.output, np.concatenate(parts))


if __name__ == "__main__":
    main()
