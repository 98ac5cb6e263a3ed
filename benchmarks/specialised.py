"""What run-time dispatch costs the graph search, against builds for one width each.

usage: specialised.py build | specialised.py measure

`build` needs no GPU. It compiles the same source with GPUKNN_GRAPH_WIDTH into build/specialised.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parent.parent
BUILDS = ROOT / "build" / "specialised"
WIDTHS = {"deep": 96, "embed": 768}


def build() -> None:
    for width in WIDTHS.values():
        command = [
            sys.executable,
            "setup.py",
            "-q",
            "build_ext",
            "--build-lib",
            BUILDS / str(width),
        ]
        settings = {
            "GPUKNN_CUDA_ARCHS": "90a",
            "GPUKNN_NVCC_FLAGS": f"-DGPUKNN_GRAPH_WIDTH={width}",
        }
        subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)


def load(width: int) -> Any:
    (path,) = (BUILDS / str(width)).glob("gpuknn/_core/device/gpu/_native*.so")
    spec = importlib.util.spec_from_file_location(f"width_{width}._native", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def measure() -> None:
    import cupy

    import gpuknn
    import workloads as w
    from gpuknn._core.device.gpu import runtime
    from libraries import array
    from measure import once

    runtime.import_native()  # or the first build to be loaded would take its name
    for name, width in WIDTHS.items():
        x, queries = map(array, w.load(name))
        special = runtime.Runtime(load(width), cupy, cupy.cuda.runtime.getDevice())
        for compression in ("int8", "fp16"):
            index = gpuknn.CAGRAIndex(10, itopk_size=64, compression=compression, random_state=0)
            usual = index.fit(x[:1_000_000])
            twin = pickle.loads(pickle.dumps(usual))
            with mock.patch.object(runtime, "open_runtime", return_value=special):
                alike = (twin.predict(queries).get() == usual.predict(queries).get()).mean()
            assert alike > 0.99, f"only {alike:.2%} of the nearest rows are the same"
            for size in (16, 64):
                pair = [each.set_params(itopk_size=size) for each in (usual, twin)]
                runs = [
                    [once(partial(each.kneighbors, queries))[0] for each in pair] for _ in range(9)
                ]
                ours, best = map(statistics.median, zip(*runs, strict=True))
                case = f"width {width}, {compression}, itopk_size={size}"
                print(
                    f"{case}: {ours:.3f} ms, specialised {best:.3f} ms, cost {ours / best - 1:+.1%}"
                )


if __name__ == "__main__":
    if sys.argv[1:] not in (["build"], ["measure"]):
        sys.exit(__doc__)
    build() if sys.argv[1] == "build" else measure()
