"""The progress bar, on a pseudo-terminal and with a clock that gains a second at each reading."""

import io
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, suppress

import numpy as np
import pytest

import gpuknn
from gpuknn._core.base import progress as _progress
from gpuknn._core.base.progress import Stage, track
from gpuknn._core.rows import pacing

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

termios = pytest.importorskip("termios")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(_progress, "_clock", itertools.count().__next__)


@pytest.fixture
def X(rng):
    return rng.standard_normal((1200, 8), np.float32)


@contextmanager
def terminal():
    """Make stderr a terminal. The list gains what was written to it, once the block has ended."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    chunks, written = [], []

    def read():
        with suppress(OSError):  # Linux's way to say that the other end is closed
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        with open(theirs, "w", encoding="utf-8") as stream, redirect_stderr(stream):
            yield written
    finally:
        reader.join()
        os.close(ours)
        written.append(b"".join(chunks).decode())


def shown_by(call):
    with terminal() as written:
        call()
    return written[0]


def assert_one_bar_came_and_went(text):
    assert "\n" not in text and "\x1b" not in text  # A second bar would move the cursor.
    assert len(re.findall(r"\r +\r", text)) == 1
    assert re.search(r"\r +\r$", text)


def test_the_bar_waits_for_two_seconds_of_the_outermost_stage(monkeypatch):
    def work(*times):
        now = [100.0]
        monkeypatch.setattr(_progress, "_clock", lambda: now[0])
        with Stage("call"):
            for now[0] in times:
                with Stage("part", 4) as part:
                    part.advance()

    assert shown_by(lambda: [work(101, 101.99), work(101, 101.99)]) == ""
    text = shown_by(lambda: work(101, 102, 102.05, 165))
    assert re.findall(r"call: part \| +\| 0/4 \[(.*?)\]", text) == ["00:02", "01:05"]
    assert_one_bar_came_and_went(text)


def test_time_is_forecast_only_for_a_stage_that_runs_to_its_end():
    assert "3/10 [00:03<00:07]" in shown_by(lambda: list(track(range(10), "work")))
    assert "3/10 [00:03]" in shown_by(lambda: list(track(range(10), "work", may_end_early=True)))


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        (gpuknn.KMeans(8, n_init=3), ["run 1/3: seeding", "run 3/3: iterating"]),
        (gpuknn.KMeans(8, balanced=True), ["seeding", "balancing"]),
        (gpuknn.MiniBatchKMeans(8, n_init=2), ["start 2/2: seeding", "mini-batches"]),
        (gpuknn.IVFPQIndex(), ["training lists", "training codebooks", "calibrating"]),
        (gpuknn.CAGRAIndex(), ["finding neighbours", "pruning", "connecting", "calibrating"]),
    ],
    ids=["lloyd", "balanced", "minibatch", "lists", "graph"],
)
def test_a_fit_names_its_stages_in_one_bar(device, X, model, stages):
    text = shown_by(lambda: model.set_params(random_state=0).fit(X))
    places = [text.index(f"{type(model).__name__}.fit: {stage}") for stage in stages]
    assert places == sorted(places)
    assert_one_bar_came_and_went(text)


def test_queries_and_updates_count_their_rows(device, X, monkeypatch):
    nearest, kmeans = gpuknn.NearestNeighbors().fit(X), gpuknn.KMeans(3, random_state=0).fit(X)
    voter = gpuknn.KNeighborsRegressor().fit(X, X[:, 0])
    index = gpuknn.IVFFlatIndex(n_probes=4, random_state=0).fit(X)
    monkeypatch.setattr(pacing, "_GPU_SECONDS", 0)
    for name in "_CPU_PRODUCT_WORK", "_CPU_PRODUCT_QUERIES", "_CPU_INDEX_QUERIES":
        monkeypatch.setattr(pacing, name, 16)
    Q = X[:80]
    for stage, call in [
        ("searching", lambda: nearest.kneighbors(Q)),
        ("searching", lambda: nearest.kneighbors(Q, filter=X[:, 0] > 0)),
        ("searching", lambda: nearest.radius_neighbors(Q)),
        ("searching", lambda: index.kneighbors(Q)),
        ("searching", lambda: gpuknn.pairwise_distances_argmin(Q, X)),
        ("predicting", lambda: voter.predict(Q)),
        ("predicting", lambda: gpuknn.RadiusNeighborsRegressor().fit(X, X[:, 0]).predict(Q)),
        ("LocalOutlierFactor.fit: searching", lambda: gpuknn.LocalOutlierFactor().fit(Q)),
        ("labelling", lambda: kmeans.predict(Q)),
        ("scoring", lambda: kmeans.score(Q)),
    ]:
        text = shown_by(call)
        assert re.search(rf"{stage} \|[^|]+\| 64/80 ", text)
        assert_one_bar_came_and_went(text)
    assert "IVFFlatIndex.add: encoding" in shown_by(lambda: index.add(X[:400] + 0.1))
    assert "IVFFlatIndex.tune: calibrating" in shown_by(lambda: index.tune(Q, 0.1))


def test_one_long_operation_on_the_cpu_shows_how_far_it_is(rng):
    X = rng.random((3000, 2))
    text = shown_by(lambda: gpuknn.pairwise_distances(X, device="cpu"))
    shares = [int(share) for share in re.findall(r"measuring \|[^|]+\| (\d+)%", text)]
    assert shares == sorted(shares) and shares[0] < shares[-1] == 100


def test_files_count_their_bytes(rng, tmp_path):
    model = gpuknn.NearestNeighbors(device="cpu").fit(rng.random((1 << 16, 8)))
    path = tmp_path / "model"
    assert re.search(r"saving MiB \|[^|]+\| 4/4", shown_by(lambda: model.save(path)))
    assert re.search(r"loading MiB \|[^|]+\| 4/4", shown_by(lambda: gpuknn.load(path)))


def test_no_bar_in_a_log_a_worker_or_against_the_setting(X, capfd, monkeypatch):
    def fit():
        gpuknn.KMeans(8, random_state=0, device="cpu").fit(X)

    fit()
    assert capfd.readouterr() == ("", "")
    closed = io.StringIO()
    closed.close()
    for stream in None, closed, object():
        with redirect_stderr(stream):
            fit()
    with gpuknn.config_context(progress=False):
        assert shown_by(fit) == ""
    assert shown_by(fit)
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    assert shown_by(fit) == ""


def test_a_notebook_is_no_terminal_but_has_a_bar():
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with redirect_stderr(stream):
        list(track(range(5), "work"))
    assert "5/5" in stream.getvalue()


@pytest.mark.parametrize("kind", [gpuknn.KMeans, gpuknn.MiniBatchKMeans])
def test_verbose_lines_take_the_place_of_the_bar(X, kind, capsys):
    model = kind(8, n_init=2, verbose=1, random_state=0, device="cpu")
    assert shown_by(lambda: model.fit_transform(X)) == ""
    assert "inertia" in capsys.readouterr().out


def test_an_error_clears_the_bar_while_its_traceback_is_held(X):
    def init(rows, count, random_state):
        if next(runs) == 2:
            raise ZeroDivisionError
        return rows[:count]

    runs, model = itertools.count(), gpuknn.KMeans(8, init=init, n_init=4, device="cpu")
    with terminal() as written, pytest.raises(ZeroDivisionError) as caught:
        model.fit(X)
    assert caught.traceback
    assert_one_bar_came_and_went(written[0])
    assert shown_by(lambda: list(track(range(5), "next"))).startswith("\rnext |")


def test_each_thread_has_its_own_stages_and_setting():
    def other(progress):
        with gpuknn.config_context(progress=progress):
            list(track(range(5), f"other {progress}"))

    with terminal() as written, Stage("main"), ThreadPoolExecutor(1) as pool:
        list(pool.map(other, [False, True]))
    assert "other True |" in written[0]
    assert "main" not in written[0] and "False" not in written[0]


def test_short_work_does_not_import_tqdm():
    code = (
        "import sys, numpy, gpuknn\n"
        "gpuknn._core.base.progress._clock = float\n"
        "gpuknn._core.base.progress._is_watched = lambda: True\n"
        "gpuknn.IVFFlatIndex(device='cpu').fit(numpy.eye(40)).kneighbors()\n"
        "sys.exit('tqdm.auto' in sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
