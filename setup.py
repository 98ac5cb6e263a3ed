"""Builds gpuknn's extensions: the CPU's loops, and the wrapper of every kernel under cuda/.

doc/install.md describes the GPUKNN_* environment variables read here.
"""

from __future__ import annotations

import copy
import os
import shlex
import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))  # Build front ends leave it off the path.

from build_cuda import NVCC_FLAGS, BuildError, Nvcc, Targets, driver_release, find_nvcc, merge
from build_wrapper import Wrapper

CUDA_SOURCES = Path("cuda")
WRAPPER = Path("gpuknn", "_core", "device", "gpu")
OBJECT_CACHE = Path("build", "nvcc")  # Not build_temp, which editable installs throw away.
LIMITED_API = ("Py_LIMITED_API", "0x030B0000")
# For .ci/run with no GPU, where the kernels and their wrapper must build but will never run.
CHECKS_ONLY = os.environ.get("GPUKNN_CHECK_BUILD") == "1"
# Many Pythons are configured with -O2, which may leave the loops scalar, as would keeping
# floating-point traps in order. Fusing a product with a sum would make bits depend on the compiler.
CPU_FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-trapping-math", "-ffp-contract=off"]


def cpu_extension(source: Path) -> Extension:
    """Some loops that NumPy cannot express, beside the code that uses them."""
    return Extension(
        ".".join(source.with_suffix("").parts),
        sources=[str(source)],
        depends=[*map(str, Path("gpuknn").rglob("*.pxi"))],
        language="c++",
        include_dirs=[numpy.get_include()],
        define_macros=[LIMITED_API, ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        py_limited_api=True,
        extra_compile_args=[] if sys.platform == "win32" else CPU_FLAGS,
    )


CPU_EXTENSIONS = [
    cpu_extension(path) for path in sorted(Path("gpuknn").rglob("*.pyx")) if path.parent != WRAPPER
]

GPU_NATIVE = Extension(
    "gpuknn._core.device.gpu._native",
    sources=[str(WRAPPER / "_native.pyx")],
    depends=[*map(str, CUDA_SOURCES.glob("*/api.h")), "gpuknn/_core/base/elements.h"],
    language="c++",
    include_dirs=[str(CUDA_SOURCES)],
    define_macros=[LIMITED_API],
    py_limited_api=True,
    # The headers need not use every type that the wrapper can convert.
    extra_compile_args=[
        "-O0" if CHECKS_ONLY else "-O2",
        *("-std=c++17", "-g0", "-fvisibility=hidden", "-Wno-unused-function"),
    ],
    libraries=["cudart_static", "dl", "pthread", "rt"],
    # Keeps our copy of the CUDA runtime apart from those of CuPy and torch.
    extra_link_args=["-Wl,--exclude-libs,ALL"],
)


class BuildExtensions(build_ext):
    """Generates the wrapper and runs Cython and nvcc. setuptools compiles the C++, and links."""

    def build_extension(self, ext: Extension) -> None:
        from Cython.Build import cythonize

        if ext.name == GPU_NATIVE.name:
            self._generate_wrapper()
        (module,) = cythonize(
            ext,
            build_dir=self.build_temp,
            include_path=[self.build_temp],
            force=self.force,
            language_level=3,
        )
        ext = copy.copy(ext)  # The original lists the files that belong in the sdist.
        ext.sources = module.sources
        if ext.name == GPU_NATIVE.name:
            self._add_kernels(ext)
        super().build_extension(ext)

    def _generate_wrapper(self) -> None:
        try:
            wrapper = Wrapper(CUDA_SOURCES)
        except BuildError as error:
            raise CompileError(str(error)) from None
        wrapper.write(Path(self.build_temp, "api.pxi"))
        wrapper.write(WRAPPER / "_native.pyi")

    def _add_kernels(self, ext: Extension) -> None:
        try:
            nvcc = find_nvcc(driver_release())
            ext.extra_objects = self._compile_kernels(nvcc)
            ext.library_dirs = nvcc.library_dirs()
        except BuildError as error:
            raise CompileError(str(error)) from None
        ext.depends = [*ext.depends, *ext.extra_objects, self._record(ext.extra_objects)]

    def _compile_kernels(self, nvcc: Nvcc) -> list[str]:
        targets = Targets.parse(os.environ.get("GPUKNN_CUDA_ARCHS", ""), nvcc.version)
        extra_flags = shlex.split(os.environ.get("GPUKNN_NVCC_FLAGS", ""))
        print(f"building kernels for {targets} with {nvcc.path}", flush=True)
        sources = sorted(CUDA_SOURCES.rglob("*.cu"))
        if CHECKS_ONLY:
            sources = merge(sources, Path("build", "merged"), 2)
            extra_flags += ["--Ofast-compile=max", "-O0", "--compress-mode=none", "-Xptxas=-w"]
        flags = [*NVCC_FLAGS, *nvcc.compression_flags(), f"-I{CUDA_SOURCES}", *targets.nvcc_flags()]
        objects = nvcc.compile(
            sources,
            [*flags, *extra_flags],
            OBJECT_CACHE,
            jobs=self.parallel or len(os.sched_getaffinity(0)),
            force=bool(self.force),
        )
        return [str(path) for path in objects]

    def _record(self, objects: list[str]) -> str:
        """Return a file that changes with the list of objects, so that a new list is linked."""
        path, text = Path(self.build_temp, "objects.txt"), "\n".join(objects)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return str(path)


with_cuda = sys.platform == "linux" and os.environ.get("GPUKNN_NO_CUDA", "") in ("", "0")

setup(
    ext_modules=[*CPU_EXTENSIONS, GPU_NATIVE] if with_cuda else CPU_EXTENSIONS,
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
