"""Compiles CUDA sources with nvcc, incrementally and in parallel. Used by setup.py."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

OLDEST_ARCHITECTURE = 75
OLDEST_TOOLKIT = (12, 4)  # the first whose wgmma multiplies int8 by uint8
SYSTEM_TOOLKITS = Path("/usr/local")

NVCC_FLAGS = (
    "-std=c++17",
    "-O3",  # Never fast-math: the error bounds assume IEEE arithmetic.
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage",
)

_DEFINITION = re.compile(
    r"(?:^constexpr [^=(]* |^(?:struct|class|using) (?:alignas\S+ )?|void\s+(?=\w+_kernel\())(\w+)",
    re.MULTILINE,
)


class BuildError(Exception):
    """A failure whose message is meant for the person running the build."""


@dataclass(frozen=True)
class Targets:
    """The architectures that get machine code, and the one, if any, whose PTX is kept."""

    sass: tuple[str, ...]
    ptx: str | None

    @classmethod
    def parse(cls, text: str, toolkit: tuple[int, ...]) -> Targets:
        """Read a list such as ``"sm_80, 9.0"``. A blank one selects the toolkit's default.

        After the machine code, it may name the PTX to keep, as ``"compute_90"``.
        """
        words, ptx = re.findall(r"[^\s,;]+", text), None
        if len(words) > 1 and words[-1].startswith("compute_"):
            ptx = _architecture(words.pop().removeprefix("compute_")).rstrip("a")
        names = set(map(_architecture, words))
        if not names:
            blackwell = ("100", "120") if toolkit >= (12, 8) else ()
            # compute_80 shares its front-end pass with sm_80, and every later card can compile it.
            return cls(("75", "80", "86", "90a", *blackwell), ptx="80")
        sass = tuple(sorted(names, key=lambda name: (int(name.rstrip("a")), name)))
        # PTX for an "a" target runs on that one architecture, which already has machine code.
        return cls(sass, ptx or (None if sass[0].endswith("a") else sass[0]))

    def __str__(self) -> str:
        ptx = [f"compute_{self.ptx}"] if self.ptx else []
        return " ".join([*(f"sm_{name}" for name in self.sass), *ptx])

    def nvcc_flags(self) -> list[str]:
        """The flags that select these targets and name them to the code."""
        flags = [f"-gencode=arch=compute_{_features(name)},code=sm_{name}" for name in self.sass]
        if self.ptx:
            flags.append(f"-gencode=arch=compute_{self.ptx},code=compute_{self.ptx}")
        return [*flags, f'-DGPUKNN_ARCHITECTURES="{self}"']


def _features(name: str) -> str:
    """The portable kernels use 8.0's instructions and 9.0's dependent launch, and nothing newer.

    So later cards share those two front-end passes.
    """
    return name if name.endswith("a") or int(name) < 80 else "80" if int(name) < 90 else "90"


def _architecture(word: str) -> str:
    """Turn ``"sm_86"`` or ``"8.6"`` into ``"86"``."""
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)(a?)", word.lower())
    if not match or int(match[1] + match[2]) < OLDEST_ARCHITECTURE:
        raise BuildError(
            f"GPUKNN_CUDA_ARCHS: {word!r} is not a supported architecture. Give compute "
            f'capabilities of {OLDEST_ARCHITECTURE / 10} or later, as in "80,90a" or "8.6".'
        )
    name = "".join(match.groups())
    return "90a" if name == "90" else name  # The Hopper kernels need wgmma, which is sm_90a only.


def driver_release() -> int | None:
    """The latest major release of CUDA that this machine's driver runs, if it has one."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    # A toolkit's stub of the driver returns an error.
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def find_nvcc(driver: int | None) -> Nvcc:
    """Return the compiler in ``GPUKNN_NVCC``, or else the first whose code ``driver`` can load."""
    if named := os.environ.get("GPUKNN_NVCC"):  # perhaps to build for another machine
        if not (path := shutil.which(named)):
            raise BuildError(f"GPUKNN_NVCC names {named}, which is not a program.")
        if flaw := (nvcc := Nvcc(Path(path))).flaw(None):
            raise BuildError(f"GPUKNN_NVCC: {flaw}")
        return nvcc
    if driver is not None and driver < OLDEST_TOOLKIT[0]:
        raise BuildError(
            f"This machine's NVIDIA driver runs only CUDA {driver}. Update it to 525 or later, or "
            "set GPUKNN_NO_CUDA=1 to build without GPU support."
        )
    flaws = []
    for nvcc in map(Nvcc, _nvcc_paths()):
        if not (flaw := nvcc.flaw(driver)):
            return nvcc
        flaws.append(flaw)
    remedy = (
        "PyPI has no nvcc for CUDA 12. Update the driver, or install one: `conda install -c "
        "conda-forge cuda-nvcc=12.9`"
        if driver == 12
        else "Install the build requirements in pyproject.toml"
    )
    raise BuildError(
        f"A suitable nvcc was not found. {' '.join([*flaws, remedy])}. Or set CUDA_HOME to a "
        "toolkit, or GPUKNN_NO_CUDA=1 to build without GPU support."
    )


def _nvcc_paths() -> list[Path]:
    """In NVIDIA's Python packages, in ``CUDA_HOME``, on ``PATH``, and where installers put it."""
    folders = [Path(entry, "nvidia", "cu13", "bin") for entry in sys.path]
    if home := os.environ.get("CUDA_HOME"):
        folders.append(Path(home, "bin"))
    folders += map(Path, os.get_exec_path())
    folders += sorted(SYSTEM_TOOLKITS.glob("cuda*/bin"), reverse=True)
    found = (shutil.which("nvcc", path=folder) for folder in folders)
    return list({Path(path).resolve(): Path(path) for path in found if path}.values())


class Nvcc:
    """One CUDA toolkit's compiler."""

    def __init__(self, path: Path) -> None:
        self.path = path
        match = re.search(r"V(\d+)\.(\d+)\.(\d+)", self._run("--version"))
        self.version = tuple(map(int, match.groups())) if match else (0,)

    def flaw(self, driver: int | None) -> str | None:
        """Why this cannot build for a driver of that major release of CUDA, if it cannot."""
        if self.version < OLDEST_TOOLKIT:
            oldest = ".".join(map(str, OLDEST_TOOLKIT))
            return f"{self.path} is too old: gpuknn needs CUDA {oldest} or later."
        if driver is not None and self.version[0] > driver:
            return f"{self.path} is CUDA {self.version[0]}, and the driver runs only CUDA {driver}."
        return None

    def compression_flags(self) -> list[str]:
        """Drivers before 550 cannot unpack the denser format, which CUDA 13 never meets."""
        return ["--compress-mode=size"] if self.version[0] >= 13 else []

    def library_dirs(self) -> list[str]:
        """The folders of this toolkit that hold the static CUDA runtime."""
        # The nvcc on PATH may be a wrapper script, so ask it where its toolkit is.
        settings = self._run("--dryrun", "-E", "-x", "cu", os.devnull)
        return [
            str(library.parent.resolve())
            for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE)
            for pattern in ("lib*", "targets/*/lib")
            for library in Path(top).glob(f"{pattern}/libcudart_static.a")
        ]

    def compile(
        self,
        sources: Sequence[Path],
        flags: Sequence[str],
        cache: Path,
        *,
        jobs: int,
        force: bool = False,
    ) -> list[Path]:
        """Bring the object file of each source, a relative path, up to date, and return them all.

        Each combination of compiler version and flags has its own folder under `cache`, so going
        back to an earlier one compiles nothing.
        """
        folder = cache / hashlib.sha256(repr((self.version, *flags)).encode()).hexdigest()[:12]
        objects = {source: folder / source.with_suffix(".o") for source in sources}
        stale = [source for source in sources if force or is_stale(objects[source])]
        if stale:
            # nvcc's own threads, one per architecture, fill the cores that whole files leave idle.
            threads = min(jobs, max(2, jobs // len(stale)))
            flags = [*flags, f"--threads={threads}"]
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(lambda path: self._compile_one(path, objects[path], flags), stale))
        return list(objects.values())

    def _compile_one(self, source: Path, target: Path, flags: Sequence[str]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        partial, depfile = target.with_suffix(".partial"), target.with_suffix(".d")
        start = time.time()
        warnings = self._run(*flags, "-MMD", "-MF", depfile, "-c", source, "-o", partial)
        os.utime(partial, (start, start))  # An edit made while nvcc ran leaves the object stale.
        partial.replace(target)
        print(f"{warnings}compiled {source} in {time.time() - start:.0f} s", flush=True)

    def _run(self, *arguments: str | Path) -> str:
        command = [str(part) for part in (self.path, *arguments)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise BuildError(f"nvcc failed:\n{shlex.join(command)}\n{done.stdout}")
        return done.stdout


def merge(sources: Sequence[Path], folder: Path, count: int) -> list[Path]:
    """Join the sources into `count` files, so that their headers are compiled only so many times.

    A constant, type or kernel that several of them define gets a suffix in each. Functions keep
    their names, so two private ones with the same name and parameters do not compile.
    """
    texts = [source.read_text() for source in sources]
    names = [set(_DEFINITION.findall(text)) for text in texts]
    uses = Counter(name for own in names for name in own)
    parts = []
    for number, (source, text, own) in enumerate(zip(sources, texts, names, strict=True)):
        for name in own:
            if uses[name] > 1:
                text = re.sub(rf"(?<!::)\b{name}\b", f"{name}_{number}", text)
        parts.append(f'#line 1 "{source}"\n{text}')
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part_{number}.cu" for number in range(count)]
    for number, path in enumerate(paths):
        text = "".join(parts[len(parts) * number // count : len(parts) * (number + 1) // count])
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return paths


def is_stale(target: Path) -> bool:
    """Whether an object file is missing, or older than a project file named in its depfile.

    Absolute paths are ignored. They are the toolkit's headers, which pip installs in a new place
    for every build, and the toolkit's version is part of the object's path already.
    """
    try:
        built = target.stat().st_mtime_ns
        rule = target.with_suffix(".d").read_text().replace("\\\n", " ")
        inputs = [path for path in shlex.split(rule.partition(":")[2]) if not os.path.isabs(path)]
        return any(os.stat(path).st_mtime_ns > built for path in inputs)
    except FileNotFoundError:
        return True
