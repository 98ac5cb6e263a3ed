"""A save replaces a file all at once, or leaves the old one whole."""

import errno
import os
import signal
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import gpuknn
from tests.helpers.model_files import fitted, rows

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX files and signals")

# Fails once for lack of room, and then stops in the middle of an array until it is killed.
CHILD = """
import os, resource, signal, sys
import numpy as np
import gpuknn

model = gpuknn.NearestNeighbors(device="cpu").fit(np.ones((20_000, 64), np.float32))
model.save(sys.argv[2])  # so that all imports are done
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
try:
    model.save(sys.argv[1])
except OSError as error:
    print(error.errno, error.filename == sys.argv[1], flush=True)
sys.stdin.readline()

signal.signal(signal.SIGXFSZ, lambda *_: (os.write(1, b"writing\\n"), os.read(0, 1)))
model.save(sys.argv[1])
"""


@pytest.fixture
def model():
    return fitted("nearest", rows(9), device="cpu")


@pytest.fixture
def old(tmp_path):
    """A saved model of 48 rows, alone in its folder."""
    (tmp_path / "models").mkdir()
    path = tmp_path / "models" / "old.gpuknn"
    fitted("nearest", device="cpu").save(path)
    return path


def assert_untouched(old):
    assert list(old.parent.iterdir()) == [old]
    assert gpuknn.load(old).n_samples_fit_ == 48


def test_a_full_disk_and_a_kill_leave_the_old_file_whole(old, model, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, old, tmp_path / "other"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            assert child.stdout.readline() == f"{errno.EFBIG} True\n"
            assert_untouched(old)
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "writing\n"
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert gpuknn.load(old).n_samples_fit_ == 48
    (unfinished,) = old.parent.glob(".old.gpuknn.*.tmp")
    with pytest.raises(ValueError, match="is truncated"):
        gpuknn.load(unfinished)
    model.save(old)
    assert gpuknn.load(old).n_samples_fit_ == 9


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", [(zipfile.ZipFile, "writestr"), (os, "fsync"), (os, "replace")])
def test_a_failure_at_any_step_leaves_nothing_behind(old, model, monkeypatch, step, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(*step, fail)
    with pytest.raises(type(error)):
        model.save(old)
    assert_untouched(old)


def test_the_file_is_synced_before_the_rename_and_the_folder_after(old, model, monkeypatch):
    seen = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        seen.append((status.st_ino, status.st_size, gpuknn.load(old).n_samples_fit_))

    monkeypatch.setattr(os, "fsync", fsync)
    model.save(old)
    file, folder = old.stat(), old.parent.stat()
    assert seen == [(file.st_ino, file.st_size, 48), (folder.st_ino, folder.st_size, 9)]


def test_permissions_are_those_that_open_would_leave(old, model):
    (old.parent / "plain").touch()
    assert old.stat().st_mode == (old.parent / "plain").stat().st_mode
    old.chmod(0o640)
    model.save(old)
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


def test_a_read_only_file_is_not_replaced(old, model):
    old.chmod(0o444)
    if os.access(old, os.W_OK):
        pytest.skip("this user may write to any file")
    with pytest.raises(PermissionError):
        model.save(old)
    assert_untouched(old)


def test_a_link_is_followed(old, model, tmp_path):
    (link := tmp_path / "latest").symlink_to(old)
    model.save(link)
    assert link.is_symlink()
    assert gpuknn.load(old).n_samples_fit_ == 9


@pytest.mark.parametrize("name", ["no suffix", "modèle.npz", "x" * 255])
@pytest.mark.parametrize("kind", [str, os.fsencode])
def test_a_relative_name_is_used_as_it_is(model, tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    model.save(kind(name))
    assert os.listdir() == [name]
    assert gpuknn.load(kind(name)).n_samples_fit_ == 9


def test_errors_name_the_callers_path(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    missing = tmp_path / "missing" / "model"
    for path, kind in [
        (missing, FileNotFoundError),
        (tmp_path, IsADirectoryError),
        (pipe, OSError),
    ]:
        with pytest.raises(kind) as caught:
            model.save(path)
        assert caught.value.filename == str(path)
    assert pipe.is_fifo()
    with pytest.raises(FileNotFoundError):
        gpuknn.load(missing)
    with pytest.raises(TypeError, match="must be a path or"):
        model.save(3)


def test_a_large_file_is_synced_as_it_grows(tmp_path, monkeypatch):
    sizes, model = [], gpuknn.NearestNeighbors(device="cpu").fit(np.ones((1 << 16, 8)))
    monkeypatch.setattr("gpuknn._core.files.atomic._MAX_UNSYNCED_BYTES", 1 << 20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    model.save(tmp_path / "model")
    assert np.diff([0, *sizes[:-1]]).max() < 2 << 20
    assert gpuknn.load(tmp_path / "model").n_samples_fit_ == 1 << 16
