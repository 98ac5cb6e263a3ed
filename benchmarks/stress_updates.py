"""stress.py's `updates`: threads that search, replace, remove and save one index at once.

A ledger counts each row's writes as they begin and as they end. So a reader knows which versions
it may see: from the last that had ended before its call, to the last that had begun after it.
"""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import gpuknn
import workloads as w
from checks import Cases, require
from stress_threads import together
from subjects import N_LABELS, SEARCHERS, Searcher, host, keys, make_rows, numbers_of

WIDTH = 64
N_ROWS = w.scaled(20_000, 2000)
N_KEPT = N_ROWS * 9 // 10
"""The rows before this are replaced, and the others removed."""
BATCHES = (1, N_ROWS // 200, N_ROWS // 30, N_ROWS // 12) * 2
"""Of each writer. Some wait in the tail, some are taken in, and in all a quarter get dropped."""
N_VERSIONS = len(BATCHES) + 1
CODE_ERROR = 45
"""What codes may add to a distance. Two versions of a row are about 300 apart."""


@cache
def versions() -> np.ndarray:
    return make_rows(N_VERSIONS * N_ROWS, WIDTH).reshape(N_VERSIONS, N_ROWS, WIDTH)


class Ledger:
    """Each row's version, which is `N_VERSIONS` for a removed one."""

    def __init__(self) -> None:
        self.begun, self.ended = np.zeros((2, N_ROWS), int)

    def write(self, numbers: np.ndarray, version: Any, call: Callable[[], object]) -> None:
        self.begun[numbers] = version
        call()
        self.ended[numbers] = version

    def watch(self, call: Callable[[], Any]) -> tuple[Any, np.ndarray]:
        """Return the result, and whether the call may have seen each version of each row."""
        low, result, version = self.ended.copy(), call(), np.arange(N_VERSIONS + 1)[:, None]
        return result, (low <= version) & (version <= self.begun)


class Service:
    """An index, and what its threads do."""

    def __init__(self, searcher: Searcher, path: Path) -> None:
        self.searcher, self.path, self.ledger = searcher, path, Ledger()
        self.index = searcher.fitted(versions()[0], cupy)
        self.queries = make_rows(512, WIDTH, seed=1)
        self.tolerance = 1e-2 if searcher.has_vectors else CODE_ERROR
        self.written = threading.Event(), threading.Event()

    def replace(self, writer: int) -> int:
        """Each of the two writers has its own rows. The first gives them on the GPU."""
        rng, own = np.random.default_rng(writer), np.arange(writer, N_KEPT, 2)
        try:
            for size in BATCHES:
                numbers = rng.choice(own, size, replace=False)
                version = self.ledger.ended[numbers] + 1
                rows = self.searcher.given(versions()[version, numbers], np if writer else cupy)
                self.ledger.write(numbers, version, partial(self.index.add, rows, **keys(numbers)))
                time.sleep(0.05)  # Small calls are prepared only while nothing changes.
        finally:
            self.written[writer].set()
        return len(BATCHES)

    def meanwhile(self, step: Callable[[int], object], pause: float = 0.002) -> int:
        """Repeat a step until the writers have finished, and return how often."""
        count = 0
        while count < 2 or not all(event.is_set() for event in self.written):
            step(count)
            count += 1
            time.sleep(pause)
        return count

    def remove(self, turn: int) -> None:
        numbers = np.arange(N_KEPT, N_ROWS)[20 * turn : 20 * turn + 20]
        self.ledger.write(numbers, N_VERSIONS, partial(self.index.remove, keys(numbers)["ids"]))

    def refuse(self, turn: int) -> None:
        """The other threads would see it if any row of a refused batch were taken."""
        rows, numbers = np.zeros((50, WIDTH), np.float32), np.arange(50)
        rows[-1], numbers[-1], word = (np.nan, 49, "NaN") if turn % 2 else (0, 0, "id")
        try:
            self.index.add(rows, **keys(numbers))
        except ValueError as error:
            require(word in str(error), f"the error does not say what is wrong: {error}")
        else:
            require(False, f"a batch with a bad {word} was taken")

    def search(self, queries: Any, **chosen: Any) -> np.ndarray:
        found, may_see = self.ledger.watch(partial(self.index.kneighbors, queries, **chosen))
        distances, numbers = host(found[0]), numbers_of(host(found[1]))
        require((np.diff(np.sort(numbers)) > 0).all(), "an answer has an id twice")
        require((np.diff(distances) >= 0).all(), "an answer is out of order")
        true = np.linalg.norm(versions()[:, numbers] - host(queries)[:, None], axis=3)
        error = np.where(may_see[:-1, numbers], abs(true - distances), np.inf).min(0).max()
        require(error <= self.tolerance, f"a distance is {error:g} from any current version's")
        return numbers

    def search_one(self, turn: int) -> None:
        self.search(self.queries[turn % len(self.queries)][None])

    def search_many(self, turn: int) -> None:
        queries = cupy.asarray(np.roll(self.queries, turn, axis=0)[:64])
        labels = (turn + np.arange(len(queries)) % 2) % N_LABELS
        seen = self.search(queries)
        rest = self.search(queries, exclude=keys(seen)["ids"])
        require((rest[:, :, None] != seen[:, None]).all(), "an excluded id was returned")
        found = keys(self.search(queries, labels=labels))["labels"]
        require((found == labels[:, None]).all(), "a row with another label was returned")

    def save(self, _: int) -> None:
        may_see = self.ledger.watch(partial(self.index.save, self.path))[1]
        self.audit(gpuknn.load(self.path), may_see)

    def audit(self, index: Any, may_see: np.ndarray) -> float:
        """Check every id and vector, and return the share of some rows that find themselves."""
        ids = host(index.ids_)
        numbers = numbers_of(ids := ids[ids >= 0])
        counts = np.bincount(numbers, minlength=N_ROWS)
        require(counts.max() == 1, "an id is held twice")
        require(may_see[-1, counts == 0].all(), "an id was lost")
        vectors = index.get_vectors(ids).astype(np.float32)
        errors = np.full(len(ids), np.inf)
        for rows, marks in zip(versions(), may_see[:-1, numbers], strict=True):
            gaps = np.linalg.norm(rows[numbers[marks]] - vectors[marks], axis=1)
            errors[marks] = np.minimum(errors[marks], gaps)
        wrong = (errors > self.tolerance).sum()
        require(not wrong, f"{wrong} vectors are no current version, by up to {errors.max():g}")
        sample = slice(None, None, len(ids) // 300)
        found = index.kneighbors(vectors[sample], return_distance=False)
        share = float((found == ids[sample, None]).any(1).mean())
        least = 1 if self.searcher.is_exact else 0.95
        require(share >= least, f"only {share:.3f} of the rows find themselves")
        return share


def update_at_once(searcher: Searcher) -> str:
    with tempfile.TemporaryDirectory() as folder:
        service = Service(searcher, Path(folder, "index.gpuknn"))
        tasks: list[tuple[str, Callable[[], int]]] = [
            *(("replace", partial(service.replace, writer)) for writer in (0, 1)),
            ("remove", partial(service.meanwhile, service.remove, 0.1)),
            ("refuse", partial(service.meanwhile, service.refuse, 0.05)),
            *[("one query", partial(service.meanwhile, service.search_one))] * 2,
            ("batches", partial(service.meanwhile, service.search_many)),
            ("save", partial(service.meanwhile, service.save, 0.02)),
        ]
        counts = together([task for _, task in tasks])
        service.save(0)
        require([*Path(folder).iterdir()] == [service.path], "a temporary file was left")
    share = service.audit(*service.ledger.watch(lambda: service.index))
    done = ", ".join(f"{name} {count}" for (name, _), count in zip(tasks, counts, strict=True))
    return f"{done}; {share:.3f} find themselves"


def updates() -> Cases:
    for name, searcher in SEARCHERS.items():
        yield name, partial(update_at_once, searcher)
