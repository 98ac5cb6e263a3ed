"""Running code in another thread or process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def run_python(code):
    command = [sys.executable, "-c", f"import os, numpy as np, gpuknn\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
