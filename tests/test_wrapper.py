"""The generator of the Cython wrapper, on headers of its own that need no CUDA."""

import ast
import importlib.util
import subprocess
import sys
import sysconfig
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

from build_cuda import BuildError
from build_wrapper import Wrapper

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is built on Linux only")

ROOT = Path(__file__).parents[1]
HEADERS = {
    "base": """
        using Stream = void*;
        enum class Colour : uint8_t { red = 3, green, blue = 9, crimson = red };
        constexpr int kDefault = INT32_MIN + 1;
        struct Point { int x, y = kDefault; };
        struct Paint { const char* name; Colour colour; };
        constexpr Paint kPaints[] = {{"leaf", Colour::green}, {"sky", Colour::blue}};
        template <class T> T twice(T value) { return 2 * value; }
    """,
    "app": """
        struct Job {
          Point from;
          Colour colour;
          bool on;
          char kind;
          uint8_t small;
          size_t large;
          float share;
          const int* data;
          double pair[2];
          int method() const { return 0; }
        };
        inline Job echo(Job job) { return job; }
        inline int64_t gap(Point from, Point to, int scale = twice(5)) {
          return scale * (int64_t{to.x} - from.x);
        }
        inline bool holds_gil() { return PyGILState_Check(); }
        inline void fill(Job job, int* out, Stream stream) {
          *out = PyGILState_Check() ? -1 : *job.data + static_cast<int>(job.colour);
        }
        inline void fail(bool memory, Stream stream) {
          memory ? throw std::bad_alloc() : throw std::runtime_error("refused");
        }
    """,
}
JOB = {
    "colour": "green",
    "on": True,
    "kind": "f",
    "small": 255,
    "large": 2**64 - 1,
    "share": 0.5,
    "data": 0,
    "pair": (1.0, 2.5),
}
Point = namedtuple("Point", "x y")


def write_headers(root, headers):
    """Each includes the one before it, whatever the order of their names."""
    include = "<stdexcept>"
    for name, text in headers.items():
        (root / name).mkdir()
        text = f"#pragma once\n#include {include}\nnamespace gpuknn {{{text}}}\n"
        (root / name / "api.h").write_text(text)
        include = f'"{name}/api.h"'


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrapper")
    write_headers(root, HEADERS)
    Wrapper(root).write(root / "api.pxi")
    source, library = root / "_native.cpp", root / "_native.so"
    pyx = ROOT / "gpuknn/_core/device/gpu/_native.pyx"
    cython = sys.executable, "-m", "cython", "--cplus", "--module-name", "toy._native"
    subprocess.run([*cython, "-I", root, pyx, "-o", source], check=True)
    # The stable ABI, as in setup.py, leaves this function out.
    (root / "gil.h").write_text('extern "C" int PyGILState_Check();\n')
    flags = "-std=c++17", "-shared", "-fPIC", "-DPy_LIMITED_API=0x030B0000", "-include", "gil.h"
    includes = f"-I{root}", f"-I{sysconfig.get_path('include')}"
    subprocess.run(["g++", *flags, *includes, source, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("toy._native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def job(native):
    return native.Job(from_=Point(1, 2), **JOB)


def test_a_struct_comes_back_as_it_went(native, job):
    for copy in (native.echo(job), native.Job._frombytes(bytes(job))):
        assert {name: getattr(copy, name) for name in JOB} == JOB
        assert repr(copy.from_) == "Point(x=1, y=2)"
    with pytest.raises(ValueError, match="Point takes 8 bytes; got 7"):
        native.Point._frombytes(bytes(7))


def test_a_struct_never_changes(job):
    changed = job._replace(small=np.int64(7), on=np.False_)
    assert (changed.small, changed.on, changed.large) == (7, False, job.large)
    assert (job.small, job.on) == (255, True)
    with pytest.raises(AttributeError):
        job.small = 1


def test_values_come_from_the_compiler(native, job):
    assert native.Point(x=1).y == native.kDefault == -(2**31) + 1
    assert bytes(native.Point._zeros(x=1)) == np.array([1, 0], np.int32).tobytes()
    assert native.Colour == {"red": 3, "green": 4, "blue": 9, "crimson": 3}
    assert job._replace(colour="crimson").colour == "red"
    assert [(p.name, p.colour) for p in native.kPaints] == [("leaf", "green"), ("sky", "blue")]
    assert native.gap(to=Point(3, 0), from_=Point(1, 0)) == 20
    assert native.gap(to=Point(3, 0), from_=Point(1, 0), scale=-1) == -2


def test_a_named_tuple_is_matched_by_name(job):
    assert job._replace(from_=namedtuple("Turned", "y x")(1, 2)).from_.x == 2
    for names, problem in [("y", "argument x"), ("x y z", "argument 'z'")]:
        wrong = namedtuple("Wrong", names)(*map(len, names.split()))
        with pytest.raises(TypeError, match=f"Job.from_ must have the fields of Point.*{problem}"):
            job._replace(from_=wrong)


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("from_", (1, 2), TypeError),
        ("colour", 4, TypeError),
        ("colour", "pink", ValueError),
        ("on", 2, TypeError),
        ("on", None, TypeError),
        ("kind", "ff", TypeError),
        ("small", 1.0, TypeError),
        ("small", 256, OverflowError),
        ("large", -1, OverflowError),
        ("large", 2**64, OverflowError),
        ("share", "1", TypeError),
        ("data", None, TypeError),
        ("data", -1, OverflowError),
        ("pair", (1.0,), TypeError),
    ],
)
def test_a_wrong_field_is_named(job, name, value, error):
    with pytest.raises(error, match=f"Job.{name} must be"):
        job._replace(**{name: value})


def test_the_ends_of_an_int(native):
    assert [native.Point(x=x).x for x in (-(2**31), -1, 2**31 - 1)] == [-(2**31), -1, 2**31 - 1]
    for x in (-(2**31) - 1, 2**31, 2**70):
        with pytest.raises(OverflowError, match=f"from -2147483648 to 2147483647; got {x}"):
            native.Point(x=x)


def test_wrong_calls_are_refused(native, job):
    point = job.from_
    for call, problem in [
        (lambda: native.Point(1, 2), "positional"),
        (lambda: native.Point(y=2), "argument x"),
        (lambda: native.Point(x=1, z=2), "argument 'z'"),
        (lambda: native.Paint(name="sea", colour="blue"), "Paint.name is text"),
        (lambda: native.gap(point, point), "positional"),
        (lambda: native.gap(from_=point), "argument to"),
        (lambda: native.gap(from_=point, to=point, stride=1), "argument 'stride'"),
        (lambda: native.gap(from_=point, to=job), "to of gap must be a Point"),
        (lambda: native.fill(job, 0, 0), "positional"),
    ]:
        with pytest.raises(TypeError, match=problem):
            call()


def test_a_function_with_pointers_runs_without_the_gil(native, job):
    source, out = np.array([100], np.int32), np.zeros(1, np.int32)
    native.fill(job._replace(data=source.ctypes.data), out=out.ctypes.data, stream=0)
    assert out[0] == 104
    assert native.holds_gil() is True


def test_exceptions_are_translated(native):
    with pytest.raises(MemoryError):
        native.fail(memory=True, stream=0)
    with pytest.raises(RuntimeError, match="refused"):
        native.fail(memory=False, stream=0)


def test_the_stub_has_the_module_s_names(native, tmp_path):
    write_headers(tmp_path, HEADERS)
    Wrapper(tmp_path).write(stub := tmp_path / "_native.pyi")
    names = {line.targets[0].id for line in ast.parse(stub.read_text()).body[-1].body}
    assert names == {name for name in dir(native) if not name.startswith("_")}
    assert "def fill(job: Job | _NamedTuple, *, out: int, stream: int) -> None" in stub.read_text()


@pytest.mark.parametrize(
    "text, problem",
    [
        ("struct A { std::string s; };", "A.s has the type std::string"),
        ("struct A { int i; }; struct B : A { int j; };", "B must have fields, and no base"),
        ("void f(int& i);", "i of f has the type int&"),
        ("void f(int);", "needs a name"),
        ("void f(int i); void f(float x);", "f is declared twice"),
        ("void f(int i", "parse error"),
    ],
)
def test_what_cannot_be_wrapped_fails_the_build(tmp_path, text, problem):
    write_headers(tmp_path, {"subject": text})
    with pytest.raises(BuildError, match=rf"subject/api\.h.*{problem}"):
        Wrapper(tmp_path)
