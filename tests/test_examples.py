"""Every example runs to its end. Each takes --size, and checks its own results."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpuknn

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
SIZES = {"tsne_from_graph.py": 300}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_example_runs(script: Path, tmp_path: Path) -> None:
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
