"""The manual's snippets and the docstrings' examples are right, and the reference is complete."""

from __future__ import annotations

import ast
import doctest
import importlib
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import gpuknn
from gpuknn._core.rows import interchange as _interchange
from tests.manual.answers import CHECKS, GPU_CHECKS

ROOT = Path(__file__).parents[2]
PACKAGE = Path(gpuknn.__file__).parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("doc/*.md"))]
FENCE = re.compile(r"^(?:<!-- snippet (.*?) -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = {"cupy", "torch"}
NEEDS_GPU = "needs a GPU"
SHOWN = {"X", "distances", "rows", "labels"}


class Snippet(NamedTuple):
    page: Path
    line: int
    note: str | None
    code: str

    def imports(self) -> set[str]:
        nodes = list(ast.walk(ast.parse(self.code)))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
        return {name.partition(".")[0] for name in names}

    def parsed(self) -> ast.Module:
        """Tracebacks then point at the page's own lines."""
        return ast.parse("\n" * self.line + self.code, self.page)

    def run(self, names: dict) -> list:
        """Return the value of each statement that is just an expression, in order."""
        shown, tree = [], self.parsed()
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr):
                node.value = ast.Call(ast.Name("_show", ast.Load()), [node.value], [])
        names["_show"] = shown.append
        exec(compile(ast.fix_missing_locations(tree), self.page, "exec"), names)
        return shown


def snippets(page: Path) -> list[Snippet]:
    text = page.read_text(encoding="utf-8")
    return [
        Snippet(page, text.count("\n", 0, found.start(2)), *found.groups())
        for found in FENCE.finditer(text)
    ]


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


@contextmanager
def cluster(folder: Path):
    """Workers in this process, which start far sooner than those of dask_cluster.py."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(folder),
        ) as workers,
        distributed.Client(workers),
    ):
        yield


SNIPPETS = [snippet for page in PAGES for snippet in snippets(page)]


@pytest.mark.parametrize("page", sorted({s.page for s in SNIPPETS if not s.note}), ids=name_of)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_a_page_runs_from_top_to_bottom(device, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)  # noqa: NPY002 (for the snippets that give no random_state)
    names, runnable = {}, [snippet for snippet in snippets(page) if snippet.note is None]
    checks = CHECKS[name_of(page)]
    assert len(checks) == len(runnable), "each snippet needs its check in tests/manual/answers.py"
    for snippet, check in zip(runnable, checks, strict=True):
        in_cluster = cluster(tmp_path) if "dask" in snippet.imports() else nullcontext()
        with gpuknn.config_context(), in_cluster:
            shown = snippet.run(names)
            check(SimpleNamespace(**names, shown=shown))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "snippet",
    [snippet for snippet in SNIPPETS if snippet.note == NEEDS_GPU],
    ids=lambda snippet: f"{name_of(snippet.page)}:{snippet.line}",
)
def test_a_gpu_snippet_runs_by_itself(snippet):
    for name in snippet.imports() & OPTIONAL:
        module = pytest.importorskip(name)
        if name == "torch" and not module.cuda.is_available():
            pytest.skip("this torch has no CUDA")
    snippet.run(names := {})
    on_host = {name: _interchange.on_host(value) for name, value in names.items() if name in SHOWN}
    GPU_CHECKS[min(snippet.imports() & OPTIONAL)](SimpleNamespace(**on_host))


def test_no_snippet_escapes_without_a_reason():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert len(re.findall(r"``` *py", text)) == len(SNIPPETS)
    for snippet in SNIPPETS:
        snippet.parsed()
        assert snippet.note in (None, NEEDS_GPU) or re.fullmatch(r"not run: .+", snippet.note)


def test_docstring_examples(device):
    """They are in the docstrings of public names, which belong to the modules that export them."""
    modules = gpuknn, gpuknn.cluster, gpuknn.io, gpuknn.metrics, gpuknn.neighbors, gpuknn.planning
    results = [doctest.testmod(module, verbose=False) for module in modules]
    n_examples = sum(path.read_bytes().count(b">>> ") for path in PACKAGE.rglob("*.py"))
    assert sum(result.attempted for result in results) == n_examples
    assert not any(result.failed for result in results)


def test_the_reference_lists_every_public_name():
    pytest.importorskip("distributed")
    public = set(gpuknn.__all__) - {"__version__", "io", "planning"}
    for module in "dask", "io", "planning":
        names = importlib.import_module(f"gpuknn.{module}").__all__
        public |= {f"{module}.{name}" for name in names}
    reference = (ROOT / "doc/api.rst").read_text(encoding="utf-8")
    assert set(re.findall(r"^   ([\w.]+)$", reference, re.MULTILINE)) == public
