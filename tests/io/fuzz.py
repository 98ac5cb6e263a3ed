"""Damages files of every format that gpuknn reads, for a bounded time and under a cap on memory.

usage: python -m tests.io.fuzz SECONDS [NAME ...]

Each damaged file must open, or raise an error that names it. A saved model has checksums, so
one that opens must answer as before. Each format runs in a process of its own, and a file that
fails is kept under build/fuzz.
"""

import io
import itertools
import multiprocessing
import random
import resource
import signal
import struct
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import safetensors.numpy

import gpuknn

FOLDER = Path("build", "fuzz")
FIXTURES = Path(__file__).parents[1] / "fixtures"
MORE_MEMORY, MAX_SECONDS = 2 << 30, 20
X = np.arange(240, dtype="f4").reshape(40, 6)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def hdf5(**options):
    def write(file):
        with h5py.File(file, "w") as opened:
            opened.create_dataset("train", data=X, **options)

    return written(write)


def stream(table):
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, 16)
    return sink.getvalue().to_pybytes()


def originals():
    lists = pa.table({"id": range(len(X)), "emb": list(X)})
    columns = pa.table({f"f{i}": column for i, column in enumerate(X.T)})
    fixed = pa.table({"emb": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})
    models = "format-1/nearest", "format-1/ivf-pq", "format-2/cagra", "format-2/kmeans"
    return {
        "plain.npy": written(lambda file: np.save(file, X)),
        "plain.npz": written(lambda file: np.savez(file, X)),
        "deflated.npz": written(lambda file: np.savez_compressed(file, X)),
        "plain.fvecs": np.insert(X.view("i4"), 0, X.shape[1], axis=1).tobytes(),
        "plain.fbin": struct.pack("<II", *X.shape) + X.tobytes(),
        "plain.safetensors": safetensors.numpy.save({"emb": X}),
        "plain.h5": hdf5(),
        "chunked.h5": hdf5(chunks=(8, 6), compression="gzip"),
        "lists.parquet": written(lambda file: pa.parquet.write_table(lists, file, 16)),
        "columns.parquet": written(lambda file: pa.parquet.write_table(columns, file)),
        "fixed.feather": written(lambda file: pa.feather.write_feather(fixed, file)),
        "lists.arrow": stream(lists),
        **{
            f"{name.replace('/', '-')}.gpuknn": (FIXTURES / f"{name}.gpuknn").read_bytes()
            for name in models
        },
    }


def damaged(original, draw):
    """Most of a format's structure is near one of its ends."""
    data = bytearray(original)
    for _ in range(draw.choice([1, 1, 2, 5])):
        near = int(draw.expovariate(1 / 150))
        at = draw.choice([near, -1 - near, draw.randrange(1 << 30)]) % max(len(data), 1)
        size = draw.choice([1, 1, 1, 2, 4, 8])
        kind = draw.randrange(12)
        if kind == 0:
            del data[at:]
        elif kind == 1:
            data[at : at + draw.choice([0, size])] = draw.randbytes(draw.randrange(9))
        elif kind < 6:
            data[at : at + size] = draw.choice([b"\0", b"\x7f", b"\xff", b"9"]) * size
        elif data:
            data[at] ^= 1 << draw.randrange(8)
    return bytes(data)


def read(path):
    if path.suffix != ".gpuknn":
        return np.array(gpuknn.io.read_vectors(path)[:])
    model = gpuknn.load(path, device="cpu")
    query = np.ones((2, model.n_features_in_), "f4")
    return model.transform(query) if hasattr(model, "labels_") else model.kneighbors(query)


def attempts(original, path, seeds):
    """Yield each seed, with what was wrong if anything was."""
    path.write_bytes(original)
    expected = read(path)
    for seed in seeds:
        path.unlink()  # The last result may still map it.
        path.write_bytes(damaged(original, random.Random(f"{path.name} {seed}")))
        try:
            found = read(path)
        except Exception as error:
            is_clear = isinstance(error, ValueError | MemoryError) and path.name in str(error)
            yield seed, None if is_clear else repr(error)
        else:
            is_wrong = path.suffix == ".gpuknn" and not np.array_equal(found, expected)
            yield seed, "a different answer" if is_wrong else None


def fuzz(name, seconds, count):
    original, path, end = originals()[name], FOLDER / name, time.monotonic() + seconds
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MORE_MEMORY,) * 2)
    seen = set()
    for seed, problem in attempts(original, path, itertools.count(count.value)):
        signal.alarm(MAX_SECONDS)
        count.value = seed + 1
        if problem and problem[:24] not in seen:
            seen.add(problem[:24])
            print(f"{path.rename(FOLDER / f'{seed}-{name}')}: {problem:.200}", flush=True)
            path.touch()
        if time.monotonic() > end:
            sys.exit(bool(seen))


def main(seconds, *names):
    FOLDER.mkdir(parents=True, exist_ok=True)
    context, names, failed = multiprocessing.get_context("fork"), names or [*originals()], False
    for name in names:
        count, end = context.Value("q"), time.monotonic() + float(seconds) / len(names)
        while (left := end - time.monotonic()) > 0:
            (process := context.Process(target=fuzz, args=(name, left, count))).start()
            process.join()
            failed |= process.exitcode != 0
            if process.exitcode < 0:
                kept = (FOLDER / name).rename(FOLDER / f"{count.value}-{name}")
                print(f"{kept}: {signal.Signals(-process.exitcode).name}", flush=True)
                count.value += 1
        print(f"{name}: {count.value:,} files", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
