"""Running code in another thread or process."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def run_python(code):
    command = [sys.executable, "-c", f"import os, numpy as np, gpuknn\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def in_new_process(expression, *, hides_gpu=False, **values):
    """Evaluate ``expression`` on pickles of ``values``, which must load without CuPy or torch."""
    code = (
        "import gpuknn, pickle, sys\n"
        "vars().update(pickle.load(sys.stdin.buffer))\n"
        "assert not {'cupy', 'torch'} & set(sys.modules)\n"
        f"pickle.dump({expression}, sys.stdout.buffer)\n"
    )
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if hides_gpu else {})
    command = [sys.executable, "-c", code]
    return pickle.loads(
        subprocess.check_output(command, input=pickle.dumps(values), env=env, timeout=120)
    )


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
