"""Memory, streams and the extension: the GPU backend's only contact with CuPy and with CUDA.

The rest of the backend gets a `Runtime` from `open_runtime`, and reads only ``shape``, ``strides``,
``dtype`` and ``flags`` of the arrays that it hands out. The emulator in tests/ replaces
`open_runtime` with one whose arrays are NumPy's.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ...base.config import get_setting
from ...base.elements import as_bits
from ...base.memory_limit import readable, within_limit
from ...base.types import Array
from ..card import Card
from ..streams import Turn, torch_stream
from . import staging
from .caches import StreamCaches
from .recording import keep, spoil

if TYPE_CHECKING:
    from ._native import Module

_BYTE = np.dtype(np.uint8)
_OLDEST_CUPY = 13
_FIRST_DRIVERS = {12: 525, 13: 580}
"""Of each major release of CUDA. They run the machine code of all its toolkits."""
_PER_THREAD = 2
"""The handle that stands for another stream in each thread: its own default one."""
_FORKED = (
    "CUDA cannot be used after fork, and this process was forked from one that had used it. Start "
    "processes with the 'spawn' or 'forkserver' method, or use device='cpu'."
)
_started = _forked = False  # whether CUDA has been used: at all, and in a parent process


class UnusableGpuError(RuntimeError):
    """No GPU can be used. ``present`` tells whether there is one all the same."""

    def __init__(self, reason: str, present: bool = True) -> None:
        super().__init__(reason)
        self.present = present


class Runtime:
    """One card, as CuPy sees it."""

    def __init__(self, native: Module, cupy: Any, ordinal: int) -> None:
        self.native = native
        self.ordinal = ordinal
        self._cupy = cupy
        self._of_thread = threading.local()
        self._caches = StreamCaches(self._pool, self._stream_of)
        # With this set, CuPy takes the null stream for the thread's own when it allocates.
        is_default = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
        self._per_thread = (0, _PER_THREAD) if is_default else (_PER_THREAD,)
        with cupy.cuda.Device(ordinal):
            self.card = current_card(native)

    def scope(self, X: object, used: set[Hashable]) -> AbstractContextManager[object]:
        """Make this card current and, if ``X`` is a torch tensor on it, torch's stream.

        ``used`` is the record, which this keeps, of the streams that a model has run on.
        """
        if _forked:
            raise RuntimeError(_FORKED)
        cuda, ordinal = self._cupy.cuda, self.ordinal
        stream = cuda.get_current_stream(ordinal)
        handle = stream.ptr
        torch = sys.modules.get("torch")
        if torch and isinstance(X, torch.Tensor) and X.is_cuda and X.get_device() == ordinal:
            handle = torch_stream(ordinal)
        if handle != stream.ptr or cuda.runtime.getDevice() != ordinal:
            return self._switched(handle, used)
        return self._turn(stream, None, used)

    @contextmanager
    def _switched(self, handle: int, used: set[Hashable]) -> Iterator[None]:
        with self._cupy.cuda.Device(self.ordinal):
            own = self._cupy.cuda.get_current_stream(self.ordinal)
            if own.ptr == handle:
                with self._turn(own, None, used):
                    yield
                return
            try:
                with self._stream_of(handle) as stream, self._turn(stream, own, used):
                    yield
            finally:
                own.use()  # CuPy's ``with`` forgets a stream that was made current in this way.

    def _turn(self, stream: Any, displaced: Any | None, used: set[Hashable]) -> Turn:
        name = stream.ptr
        if name in self._per_thread:
            name = vars(self._of_thread).setdefault("stream_name", object())
        self._caches.use(name)
        if len(used) < 2:  # More would say nothing new.
            used.add(name)
        return Turn(stream, displaced, used)

    def _stream_of(self, handle: int) -> Any:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14, which deprecates the other
            return cuda.Stream.from_external(_Handle(handle))
        return cuda.ExternalStream(handle)

    def _pool(self) -> Any | None:
        """The pool that allocations come from, unless it is another library's."""
        cuda = self._cupy.cuda
        pool = getattr(cuda.get_allocator(), "__self__", None)
        return pool if isinstance(pool, cuda.MemoryPool) else None

    def stream(self) -> int:
        """The handle of the current stream."""
        handle: int = self._cupy.cuda.get_current_stream(self.ordinal).ptr
        return handle

    def status(self) -> tuple[int, memoryview, bytes]:
        """The address and the bytes of this thread's ``Status``, pinned, and as many zeros."""
        try:
            status: tuple[int, memoryview, bytes] = self._of_thread.status
        except AttributeError:
            size = self.native.Status._nbytes
            memory = self._cupy.cuda.alloc_pinned_memory(size)
            flags = np.frombuffer(memory, np.uint8, size)
            status = self._of_thread.status = memory.ptr, flags.data, bytes(size)
        return status

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = _BYTE) -> Array:
        """Allocate from CuPy's pool and within ``memory_limit``, or raise MemoryError."""
        try:
            if get_setting("memory_limit") is None:
                return keep(self._cupy.ndarray(shape, dtype))
            return within_limit(self._cupy.ndarray, shape, dtype)
        except self._cupy.cuda.memory.OutOfMemoryError:
            needed = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
        raise self._shortage(needed)

    def reserve(self, size: int) -> Any:
        """As `empty`, but sooner: bytes with no array, and just their address as ``ptr``."""
        if get_setting("memory_limit") is not None:
            array = self.empty(size)
            return SimpleNamespace(ptr=self.pointer(array), array=array)
        try:
            return keep(self._cupy.cuda.alloc(size), size)
        except self._cupy.cuda.memory.OutOfMemoryError:
            raise self._shortage(size) from None

    def _shortage(self, needed: int) -> MemoryError:
        free = self._cupy.cuda.runtime.memGetInfo()[0]
        return MemoryError(
            f"gpuknn needs {readable(needed)} more on cuda:{self.ordinal}, which has "
            f"{readable(free)} free, or less under a limit on CuPy's memory pool. Free some GPU "
            "memory, pass fewer rows, use float32, or use device='cpu'. With NumPy input, results "
            "go to the host and need not fit on the GPU."
        )

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Allocate pinned host memory, which kernels can read, or raise MemoryError."""
        cuda, count = self._cupy.cuda, math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        try:  # not from CuPy's pool, which rounds sizes up to a power of two and keeps them
            memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0)
        except cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"gpuknn cannot pin {readable(size)} of host memory ({error}). Pass fewer rows, "
                "use float32, or use store_vectors=None."
            ) from None
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def readable_pointer(self, array: Array) -> int:
        """The address at which kernels read an array from `empty` or `host_empty`."""
        return array.ctypes.data if isinstance(array, np.ndarray) else self.pointer(array)

    pointer: Callable[[Array], int] = operator.attrgetter("data.ptr")
    """The address of an array's first element."""

    def is_resident(self, X: Any) -> bool:
        """Whether a NumPy or CuPy array is in this card's memory."""
        return not isinstance(X, np.ndarray) and X.data.device_id == self.ordinal

    def is_plain(self, X: Any) -> bool:
        """Whether ``X`` is like an array from `empty`, in class, place and layout."""
        return (
            type(X) is self._cupy.ndarray
            and (data := X.data).device_id == self.ordinal
            and not data.ptr % X.itemsize
            and X.flags.c_contiguous
        )

    def upload(self, X: Any, dtype: DTypeLike) -> Array:
        """Bring an array from the host as ``dtype``, or from another card as it is."""
        spoil()
        if not isinstance(X, np.ndarray):
            with X.device:
                bits = self._cupy.ascontiguousarray(as_bits(X))
                self._cupy.cuda.get_current_stream().synchronize()
            copy = self._cupy.asarray(bits).view(X.dtype)
            self.native.wait_for(self.stream())  # The other card's pool knows nothing of the copy.
            return copy
        array = self.empty(X.shape, dtype)
        if array.nbytes <= staging.SMALL_BYTES:
            array.set(np.ascontiguousarray(X, dtype))
        else:
            self._transfer(X, array, to_host=False)
        return array

    def _transfer(self, host: np.ndarray, array: Array, *, to_host: bool) -> None:
        """Copy on several threads, after the work on the current stream, and wait."""
        stream = self._cupy.cuda.get_current_stream(self.ordinal)
        if stream.ptr == _PER_THREAD:  # which those threads cannot name
            stream.synchronize()
            stream = self._cupy.cuda.Stream(non_blocking=True)
        list(staging.transfer(self, host, [array], stream.ptr, to_host=to_host))

    def feed(self, X: np.ndarray, dtype: DTypeLike, size: int) -> Iterator[Array]:
        """See `Backend.stream`."""
        spoil()
        side = self._cupy.cuda.Stream(non_blocking=True)
        yield from staging.feed(self, X, np.dtype(dtype), size, side.ptr)

    def pinned_buffer(self, size: int) -> np.ndarray:
        """Borrow pinned bytes from CuPy's pool."""
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def free_bytes(self, enough: float = math.inf) -> int:
        """What `empty` can still give, at most. Of another library's pool, that is not known.

        The driver is slow to answer, so it is not asked if the pool has ``enough`` at hand.
        """
        ask_driver = self._cupy.cuda.runtime.memGetInfo
        if (pool := self._pool()) is None:
            return int(ask_driver()[1])
        allowed, free = (pool.get_limit() or math.inf) - pool.used_bytes(), pool.free_bytes()
        return int(min(allowed, free if free >= enough else free + ask_driver()[0]))

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """Copy a C-contiguous array to the host, and wait for it."""
        spoil()
        out = np.empty(array.shape, array.dtype) if out is None else out
        if array.nbytes <= staging.SMALL_BYTES or self._is_pinned(out):
            array.get(out=out)
        else:  # As a column, since a pinned buffer holds whole rows.
            self._transfer(out.reshape(-1, 1), array.reshape(-1, 1), to_host=True)
        return out

    def _is_pinned(self, array: np.ndarray) -> bool:
        cuda = self._cupy.cuda.runtime
        return bool(cuda.pointerGetAttributes(array.ctypes.data).type == cuda.memoryTypeHost)


class _Handle:
    """A foreign stream, by the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def current_card(native: Module) -> Card:
    """Describe the current card to the planner."""
    card = native.current_card()
    capability = card.major, card.minor
    return Card(card.name, capability, card.multiprocessors, card.shared_memory, card.wgmma)


def open_runtime(ordinal: int | None) -> Runtime:
    """Return the runtime of a card (by default the current one), or raise `UnusableGpuError`."""
    global _started
    if _forked:
        raise RuntimeError(_FORKED)
    native, cupy, count = _libraries()
    _started = True
    if ordinal is None:
        ordinal = cupy.cuda.runtime.getDevice()
    if ordinal >= count:
        raise UnusableGpuError(f"there is no cuda:{ordinal}; {count} GPU(s) are visible")
    try:
        return _runtime(native, cupy, ordinal)
    except RuntimeError as error:
        raise UnusableGpuError(
            f"cuda:{ordinal} cannot run this build ({error}), which has code for "
            f"{native.compiled_architectures()}"
        ) from None


_runtime = functools.cache(Runtime)


def import_native() -> Module:
    """Return the extension, or raise `UnusableGpuError`. This makes no CUDA call."""
    try:
        return cast("Module", importlib.import_module("._native", __package__))
    except ImportError as error:
        reason = f"gpuknn was built without its CUDA extension ({error})"
        raise UnusableGpuError(reason, present=os.path.exists("/dev/nvidiactl")) from None


@functools.cache
def _libraries() -> tuple[Module, Any, int]:
    """The extension, CuPy and the number of cards. CuPy is slow to import, so it comes last."""
    native = import_native()
    driver = native.driver_version()
    if driver == 0:
        raise UnusableGpuError("no NVIDIA driver is installed", present=False)
    try:
        count = native.device_count()
    except RuntimeError as error:
        if "cudaErrorNoDevice" in str(error):
            raise UnusableGpuError("no GPU is visible", present=False) from None
        if "cudaErrorInsufficientDriver" in str(error):
            hint = _driver_hint(driver // 1000, native.toolkit_version() // 1000)
        else:
            hint = "if this process was forked from one that used CUDA, use the 'spawn' method"
        raise UnusableGpuError(f"CUDA did not start ({error}): {hint}") from None
    return native, _import_cupy(driver // 1000), count


def _driver_hint(driver: int, toolkit: int) -> str:
    """What to do about a driver that is too old, given the two major releases of CUDA."""
    hint = (
        f"the driver runs CUDA {driver}, and this build is of CUDA {toolkit}, which needs driver "
        f"{_FIRST_DRIVERS.get(toolkit, 'of that release')} or later. Update the driver"
    )
    if driver in _FIRST_DRIVERS and driver < toolkit:
        hint += f", or install gpuknn from a wheel or a toolkit of CUDA {driver}"
    return hint


def _import_cupy(driver: int) -> Any:
    """Return whichever CuPy is installed, or say how to get one for this major release of CUDA."""
    try:
        cupy = importlib.import_module("cupy")
        if int(cupy.__version__.partition(".")[0]) >= _OLDEST_CUPY:
            cupy.cuda.runtime.getDevice()
            return cupy
        problem = f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}"
    except (ImportError, RuntimeError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "CuPy is not installed" if is_absent else f"CuPy cannot be used ({error})"
    command = f"pip install 'gpuknn[cuda{min(driver, max(_FIRST_DRIVERS))}]'"
    if installed := cupy_packages():  # All have the same files, so one must not overlay another.
        command = f"pip uninstall -y {' '.join(installed)} && {command}"
    raise UnusableGpuError(f"{problem}. Run `{command}`")


def cupy_packages() -> list[str]:
    """The distributions that provide CuPy here. There should be at most one."""
    return sorted(set(metadata.packages_distributions().get("cupy", ())))


def is_forked() -> bool:
    """Whether a parent process has used CUDA, so that this one cannot."""
    return _forked


def _after_fork() -> None:
    global _forked
    _forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
