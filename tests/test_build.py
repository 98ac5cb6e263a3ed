"""The build's own logic, with a shell script standing in for nvcc."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

import build_cuda
from build_cuda import NVCC_FLAGS, BuildError, Nvcc, Targets, find_nvcc

ROOT = Path(__file__).parents[1]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="nvcc is used on Linux only")

# Is called with "... -MF DEPFILE -c SOURCE -o OBJECT". A source lists the headers it includes.
FAKE_NVCC = r"""#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, V{version}" && exit
while [ "$1" != -MF ]; do shift; done
echo "$4" >> compiled.log
grep error "$4" && exit 1
printf '%s : %s \\\n  /moved/cuda_runtime.h %s\n' "$6" "$4" "$(cat "$4")" > "$2"
touch "$6"
"""


def fake_nvcc(folder: Path, version: str = "13.0.88") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "nvcc"
    path.write_text(FAKE_NVCC.format(version=version))
    path.chmod(0o755)
    return path


def edit(name: str, text: str = "") -> None:
    """Write a file, dated by the precise clock: the file system's own can lag by a few ms."""
    Path(name).write_text(text)
    os.utime(name, ns=(time.time_ns(),) * 2)


def compiled(*flags: str, version: str = "13.0.88", force: bool = False) -> list[str]:
    """Build a.cu and b.cu, and return those that nvcc was asked to compile."""
    log = Path("compiled.log")
    log.write_text("")
    nvcc = Nvcc(fake_nvcc(Path.cwd(), version))
    objects = nvcc.compile([Path("a.cu"), Path("b.cu")], flags, Path("cache"), jobs=2, force=force)
    assert [path.name for path in objects if path.exists()] == ["a.o", "b.o"]
    return sorted(log.read_text().split())


@pytest.fixture
def built_project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    edit("a.cu", r"my\ header.cuh")
    edit("b.cu")
    edit("my header.cuh")
    assert compiled() == ["a.cu", "b.cu"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "sm_75 sm_80 sm_86 sm_90a sm_100 sm_120 compute_80"),
        (" ,", "sm_75 sm_80 sm_86 sm_90a sm_100 sm_120 compute_80"),
        ("90a", "sm_90a"),
        ("90 9.0 sm_90 SM_90A 9.0a", "sm_90a"),
        ("8.6", "sm_86 compute_86"),
        ("120;sm_75, 10.0", "sm_75 sm_100 sm_120 compute_75"),
        ("90,100", "sm_90a sm_100"),
        ("75,90a,compute_90", "sm_75 sm_90a compute_90"),
    ],
)
def test_architecture_list(text: str, expected: str) -> None:
    assert str(Targets.parse(text, (13, 0))) == expected


def test_default_has_only_what_the_toolkit_knows() -> None:
    assert str(Targets.parse("", (12, 6, 85))) == "sm_75 sm_80 sm_86 sm_90a compute_80"
    assert Targets.parse("", (12, 8, 61)) == Targets.parse("", (13, 0, 88))


@pytest.mark.parametrize("word", ["hopper", "9", "70", "8.6+PTX", "ptx_80", "90b", "8086"])
def test_bad_architecture_is_named(word: str) -> None:
    with pytest.raises(BuildError, match="GPUKNN_CUDA_ARCHS") as caught:
        Targets.parse(f"80,{word}", (13, 0))
    assert repr(word) in str(caught.value)


def test_architecture_flags() -> None:
    assert Targets.parse("80,90,120", (13, 0)).nvcc_flags() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=sm_120",
        "-gencode=arch=compute_80,code=compute_80",
        '-DGPUKNN_ARCHITECTURES="sm_80 sm_90a sm_120 compute_80"',
    ]


def test_cuda_folder_holds_no_python() -> None:
    """An __init__.py there would hide NVIDIA's `cuda` namespace package, and break CuPy."""
    assert not list((ROOT / "cuda").rglob("*.py"))


@linux_only
class TestChoiceOfToolkit:
    @pytest.fixture(autouse=True)
    def bare_machine(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
        monkeypatch.setattr(build_cuda, "SYSTEM_TOOLKITS", tmp_path / "local")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.delenv("GPUKNN_NVCC", raising=False)

    @pytest.mark.parametrize("driver", [None, 13])
    def test_search_order(self, tmp_path: Path, driver: int | None) -> None:
        with pytest.raises(BuildError, match="GPUKNN_NO_CUDA"):
            find_nvcc(driver)
        for folder in ("local/cuda-13.0/bin", "path", "home/bin", "site/nvidia/cu13/bin"):
            preferred = fake_nvcc(tmp_path / folder)
            assert find_nvcc(driver).path == preferred

    def test_driver_gets_only_code_that_it_can_load(self, tmp_path: Path) -> None:
        fake_nvcc(tmp_path / "site/nvidia/cu13/bin")
        fake_nvcc(tmp_path / "home/bin", "12.0.140")
        with pytest.raises(BuildError, match=r"runs only CUDA 12.*too old.*conda install"):
            find_nvcc(12)
        suitable = fake_nvcc(tmp_path / "local/cuda/bin", "12.5.82")
        assert find_nvcc(12).path == suitable
        with pytest.raises(BuildError, match="Update it to 525"):
            find_nvcc(11)

    def test_named_compiler_is_taken_whatever_the_driver(
        self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        fake_nvcc(tmp_path / "path", "12.9.41")
        monkeypatch.setenv("GPUKNN_NVCC", str(tmp_path / "named" / "nvcc"))
        with pytest.raises(BuildError, match="not a program"):
            find_nvcc(12)
        named = fake_nvcc(tmp_path / "named")
        assert find_nvcc(12).path == named
        fake_nvcc(tmp_path / "named", "11.8.89")
        with pytest.raises(BuildError, match=r"CUDA 12\.4 or later"):
            find_nvcc(12)

    def test_cuda_12_is_packed_for_its_oldest_drivers(self, tmp_path: Path) -> None:
        for version, is_dense in ("12.9.86", False), ("13.0.88", True):
            flags = [*NVCC_FLAGS, *Nvcc(fake_nvcc(tmp_path, version)).compression_flags()]
            assert any("compress-mode" in flag for flag in flags) == is_dense


def test_only_an_extra_installs_gpu_packages() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["optional-dependencies"] | {"base": project["dependencies"]}
    with_cupy = {name for name, needs in groups.items() if "cupy" in str(needs)}
    assert with_cupy == {"cuda12", "cuda13"}
    assert not re.search("cuda|nvidia", str(project["dependencies"]))


@linux_only
@pytest.mark.usefixtures("built_project")
class TestRebuild:
    def test_nothing_changed(self) -> None:
        assert compiled() == []
        assert compiled(force=True) == ["a.cu", "b.cu"]

    def test_source_changed(self) -> None:
        edit("b.cu")
        assert compiled() == ["b.cu"]

    def test_header_changed_or_removed(self) -> None:
        edit("my header.cuh")
        assert compiled() == ["a.cu"]
        os.remove("my header.cuh")
        assert compiled() == ["a.cu"]

    def test_each_configuration_keeps_its_objects(self) -> None:
        assert compiled("-lineinfo") == ["a.cu", "b.cu"]
        assert compiled(version="13.1.0") == ["a.cu", "b.cu"]
        assert compiled() == []

    def test_failure_shows_the_diagnostic_and_leaves_no_object(self) -> None:
        edit("b.cu", "error: expected a semicolon")
        with pytest.raises(BuildError, match="expected a semicolon"):
            compiled()
        assert not list(Path("cache").rglob("b.o"))


def test_unbuilt_sources_import_and_say_what_they_lack(tmp_path: Path) -> None:
    binaries = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(ROOT / "gpuknn", tmp_path / "gpuknn", ignore=binaries)
    # An editable install's finder would supply the clone's extensions, so -S leaves it out.
    code = (
        f"import sys; sys.path += {sys.path!r}\n"
        "import gpuknn, numpy\n"
        "X = numpy.arange(60.0).reshape(20, 3)\n"
        "print(gpuknn.KMeans(2))\n"
        "gpuknn.NearestNeighbors().fit(X).kneighbors(X)\n"
    )
    command = [sys.executable, "-S", "-c", code]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert child.stdout == "KMeans(n_clusters=2)\n"
    assert child.stderr.splitlines()[-1].startswith("RuntimeError: This needs gpuknn's CPU ext")
