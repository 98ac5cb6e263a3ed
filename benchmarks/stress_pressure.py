"""stress.py's `pressure`: on a nearly full card, a call does its usual work or is refused.

A refusal is a MemoryError that says what to do, and leaves the estimator as it was.
"""

from __future__ import annotations

import copy
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

import gpuknn
import workloads as w
from checks import Cases, require
from indexes import MIB
from subjects import (
    JOBS,
    SEARCHERS,
    Answers,
    Searcher,
    answers,
    host,
    keys,
    make_job,
    make_rows,
    require_same,
)

WIDTH = 128
N_ROWS = w.scaled(100_000, 600)
FREE_MIB = (160, 32, 4)
AMPLE_MIB = 4096
ADVICE = re.compile(r"Free some|[Pp]ass fewer|[Uu]se |Raise the limit|would fit")
MIN_OVERLAP = 0.8
"""Of an approximate index's answers with its usual ones. Less memory may build another index."""

Calls = dict[str, Callable[[Any], Any]]
"""Each takes an estimator, and returns an estimator or an array."""


@cache
def rows(seed: int) -> np.ndarray:
    return make_rows(N_ROWS, WIDTH, seed)


@contextmanager
def leaving(free_mib: int) -> Iterator[None]:
    """Take the rest of the card. The driver rounds sizes up, and so may refuse the first tries."""
    runtime = cupy.cuda.runtime
    runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    pointer, size = 0, runtime.memGetInfo()[0] - free_mib * MIB
    while size > 0 and not pointer:
        try:
            pointer = runtime.malloc(size)
        except runtime.CUDARuntimeError:
            size -= 2 * MIB
    try:
        yield
    finally:
        runtime.free(pointer)


def require_usual(found: Answers, usual: Answers, is_exact: bool) -> None:
    for name, expected in usual.items():
        got, least = found[name], 1 if name == "ids_" else 0.999
        require(got.shape == expected.shape, f"{name} has the shape {got.shape}")
        if name == "distances" and not is_exact:
            continue
        if expected.dtype.kind == "f":
            same = np.isclose(got, expected, 1e-4, 2e-4)
        elif expected.ndim == 1:
            same = got == expected
        else:
            same = (got[:5000, :, None] == expected[:5000, None]).any(1)
            least = 1 if is_exact else MIN_OVERLAP
        require(same.mean() >= least, f"only {same.mean():.4f} of {name} is as usual")


def squeeze(model: Any, calls: Calls, is_exact: bool, totals: Counter[str]) -> str:
    """Make each call on a copy of the model, which shares its memory."""
    queries = cupy.asarray(rows(2)[:200])
    before = answers(model, queries)

    def outcome(result: Any) -> Answers:
        return answers(result, queries) if hasattr(result, "fit") else {"result": host(result)}

    def attempt(call: Callable[[Any], Any], usual: Answers, free_mib: int) -> str:
        twin, refusal = copy.copy(model), None
        with leaving(free_mib):
            try:
                result = call(twin)
            except MemoryError as error:
                if not ADVICE.search(refusal := str(error)):
                    raise AssertionError("the error does not say what to do") from error
        if refusal is None:
            require_usual(outcome(result), usual, is_exact)
            return "done"
        require_same(answers(twin, queries), before, "in a refused call")
        return "refused"

    counts, errors = {free_mib: Counter[str]() for free_mib in FREE_MIB}, []
    for name, call in calls.items():
        when = "with ample memory"
        try:
            usual = outcome(call(copy.copy(model)))
            for free_mib, count in counts.items():
                when = f"with {free_mib} MiB free"
                count[attempt(call, usual, free_mib)] += 1
        except Exception as error:
            error.add_note(f"in {name}, {when}")
            errors.append(error)
    totals.update(sum(counts.values(), Counter()))
    if errors:
        raise ExceptionGroup("calls failed", errors)
    require_same(answers(model, queries), before, "through calls on its copies")
    refused = (f"{count['refused']} with {free_mib} MiB" for free_mib, count in counts.items())
    return f"of {len(calls)} calls, refused {', '.join(refused)}"


def squeeze_searcher(searcher: Searcher, totals: Counter[str]) -> str:
    index, Q = searcher.fitted(rows(0), cupy, 64), rows(2)[: w.scaled(2000, 100)]
    third, every = np.arange(0, N_ROWS, 3), keys(np.arange(N_ROWS) + 5)
    few, many, other = (searcher.given(rows(1)[:n], cupy) for n in (100, len(third), N_ROWS))
    on_host, queries = searcher.given(rows(1)), cupy.asarray(Q)
    seen = index.kneighbors(queries)[1]

    def reload(model: Any) -> Any:
        model.save(file := io.BytesIO())
        return gpuknn.load(io.BytesIO(file.getvalue())).kneighbors(Q)[1]

    calls: Calls = {
        "a search": lambda m: m.kneighbors(queries)[1],
        "single queries": lambda m: np.vstack([m.kneighbors(q[None])[1] for q in Q[:20]]),
        "labels": lambda m: m.kneighbors(queries, labels=np.arange(len(Q)) % 3)[1],
        "exclusions": lambda m: m.kneighbors(queries, exclude=seen)[1],
        "replacing a few": lambda m: m.add(few, **keys(third[:100])),
        "replacing a third": lambda m: m.add(many, **keys(third)),
        "removing a third": lambda m: m.remove(keys(third)["ids"]),
        "a fit": lambda m: m.fit(other, **every),
        "a fit from the host": lambda m: m.fit(on_host, **every),
    }
    if searcher.dtype != "float32" or not searcher.has_vectors:  # Larger files take too long.
        calls["a file"] = reload
    if not searcher.params:
        calls["the graph"] = lambda m: m.kneighbors()[1]
    return squeeze(index, calls, searcher.is_exact, totals)


def squeeze_job(name: str, totals: Counter[str]) -> str:
    X = cupy.asarray(on_host := rows(1)[: N_ROWS // 2])
    calls: Calls = {"a fit": lambda m: m.fit(X), "a fit from the host": lambda m: m.fit(on_host)}
    if name == "KMeans":
        calls["predict"] = lambda m: m.predict(X)
        calls["silhouettes"] = lambda m: gpuknn.silhouette_samples(X, m.predict(X))
    model = make_job(name, WIDTH).fit(cupy.asarray(rows(0)[: N_ROWS // 5]))
    return squeeze(model, calls, True, totals)


def require_both(totals: Counter[str]) -> str:
    line = f"{totals['done']} calls done, {totals['refused']} refused"
    require(totals["done"] and totals["refused"], f"the pressure shows nothing: {line}")
    return line


def pressure() -> Cases:
    totals = Counter[str]()
    with leaving(AMPLE_MIB):  # Taking a whole card is too slow to repeat for each call.
        for name, searcher in SEARCHERS.items():
            yield name, partial(squeeze_searcher, searcher, totals)
        for name in JOBS:
            yield name, partial(squeeze_job, name, totals)
    yield "in all", partial(require_both, totals)
