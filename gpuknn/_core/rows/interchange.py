"""Takes arrays from other libraries without a copy, and hands results back in the same kind."""

from __future__ import annotations

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import sklearn

from ..base import config
from ..base.elements import BFLOAT16, as_bits
from ..base.memory_limit import hand_over
from ..base.types import Sliced
from ..device.streams import borrow, receive, torch_stream

_SMALL_BYTES = 1 << 20
"""So few are uploaded sooner as they are than through pinned memory."""
_DLPACK_CUDA, _DLPACK_MANAGED = _DLPACK_GPUS = 2, 13
_DLPACK_HOST = 1, 0
_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}
_BFLOAT16_TYPESTR = "<V2"  # as torch and ml_dtypes write it; two plain bytes are "|V2"
_USER_DEFINED = 2  # of ``dtype.isbuiltin``


class Origin(NamedTuple):
    """Where an input lives, and so where the answers to it go."""

    library: Literal["numpy", "cupy", "torch", "other"] = "numpy"
    """Other libraries' GPU arrays are answered with CuPy's."""
    gpu: int | None = None
    """The card on which CuPy sees it. With None, it comes and goes as a NumPy array."""
    torch_gpu: int | None = None
    """The card of a tensor, even if only torch can use that."""

    def deliver(self, array: Any) -> Any:
        """Convert a NumPy array or, for an origin on a GPU, a CuPy array."""
        hand_over(array)
        if self.library == "torch":
            return _as_tensor(array, self.torch_gpu)
        if self.gpu is None or (
            not isinstance(array, np.ndarray) and array.data.device_id == self.gpu
        ):
            return array
        return _on_card(array, self.gpu)


HOST = Origin()


@functools.cache
def _cupy() -> Any:
    """CuPy is slow to import, and is needed only for arrays on a GPU."""
    return importlib.import_module("cupy")


@functools.cache
def _why_no_cupy() -> str | None:
    """Other libraries may have been built for an older CUDA, and run where CuPy cannot."""
    try:
        _cupy().cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


def _on_card(array: Any, ordinal: int) -> Any:
    """Return a CuPy array on this card. If it is a copy, any stream may read it."""
    cupy, is_on_host = _cupy(), isinstance(array, np.ndarray)
    if not is_on_host:
        if array.data.device_id == ordinal:
            return array
        cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Device(ordinal):
        if is_on_host and array.nbytes <= _SMALL_BYTES:
            copy = cupy.ndarray(array.shape, array.dtype)
            copy.set(array)
        else:
            copy = cupy.asarray(as_bits(array)).view(array.dtype)
        cupy.cuda.get_current_stream().synchronize()
    return copy


def _as_tensor(array: Any, ordinal: int | None) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return _as_tensor(array.view(np.int16), ordinal).view(torch.bfloat16)
    if isinstance(array, np.ndarray):
        tensor = torch.from_numpy(array)
        return tensor if ordinal is None else tensor.cuda(ordinal)
    assert ordinal is not None
    array, cuda = _on_card(array, ordinal), _cupy().cuda
    if array.size and array.__dlpack_device__()[0] == _DLPACK_CUDA:
        tensor = torch.from_dlpack(array.__dlpack__(stream=-1))
    else:  # This takes longer, but by DLPack torch would refuse managed memory.
        tensor = torch.as_tensor(array, device=torch.device("cuda", ordinal))
    if (ours := cuda.get_current_stream(ordinal)).ptr == torch_stream(ordinal):
        return tensor
    # Once it is freed, the pool would hand that memory out while torch's stream still uses it.
    with cuda.Device(ordinal):
        ours.synchronize()
    copy = tensor.clone()
    torch.cuda.current_stream(ordinal).synchronize()
    return copy


@functools.cache
def _library_of(kind: type) -> str | None:
    """Which library's array a type is, without importing one that the caller does not use."""
    for library, name in _ARRAY_TYPES.items():
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def is_array_type(kind: type) -> bool:
    """Whether this is the array of one of the libraries that are known by name."""
    return _library_of(kind) is not None


def is_array(X: Any) -> bool:
    """Whether all the values of ``X`` are in some memory, which can be viewed."""
    protocols = "__dlpack__", "__cuda_array_interface__", "__array_interface__"
    return is_array_type(type(X)) or any(hasattr(X, name) for name in protocols)


def wait_for_card(ordinal: int) -> None:
    """Wait for the work on a card's current stream."""
    with _cupy().cuda.Device(ordinal):
        _cupy().cuda.get_current_stream().synchronize()


_origin = functools.cache(Origin)


def origin_of(X: Any) -> Origin:
    kind: type = type(X)
    library = _library_of(kind)
    # Asked for its device, an Arrow array with a gap may raise.
    if library == "numpy" or kind.__module__.startswith("pyarrow."):
        return HOST
    if library == "cupy":
        return _origin("cupy", X.data.device_id)
    if library == "torch":
        if not X.is_cuda:
            in_kind = not config.is_patched or sklearn.get_config()["array_api_dispatch"]
            return _origin("torch") if in_kind else HOST
        ordinal = X.get_device()
        return _origin("torch", None if _why_no_cupy() else ordinal, ordinal)
    if library == "jax":
        X = X.addressable_data(0)  # Shards are gathered where the first is.
    if hasattr(X, "__dlpack_device__"):
        memory, ordinal = X.__dlpack_device__()
        return _origin("other", ordinal) if memory in _DLPACK_GPUS and not _why_no_cupy() else HOST
    if not hasattr(X, "__cuda_array_interface__"):
        return X.origin if isinstance(X, Sliced) else HOST
    if reason := _why_no_cupy():
        if hasattr(X, "__array__"):
            return HOST
        raise RuntimeError(
            f"A {kind.__name__} on a GPU can only be read with CuPy, which cannot be used here "
            f"({reason}). Copy it to the host."
        )
    cuda, address = _cupy().cuda, X.__cuda_array_interface__["data"][0]
    ordinal = cuda.UnownedMemory(address, 0, X).device_id if address else cuda.runtime.getDevice()
    return _origin("other", ordinal)


def view_of(X: Any, origin: Origin) -> Any:
    """Return a CuPy view of input on a GPU, and host input as scikit-learn can check it.

    The producer of a GPU array is made to finish before the current stream reads it, and the
    backend's scope does not end before that is over. Types of 8 bits or fewer that NumPy lacks
    become float32.
    """
    if origin.gpu is None:
        return _host_view(X)
    if origin.library == "cupy":
        receive(X)
        return X
    if origin.library == "torch":
        return _view_of_tensor(_plain_tensor(X), origin.gpu)
    with _cupy().cuda.Device(origin.gpu):
        return _foreign_view(X)


def unwrap(X: Any, origin: Origin) -> Any:
    """As `view_of`, for what is not rows: bfloat16 too becomes float32."""
    X = view_of(X, origin)
    return X if origin.gpu is None and not isinstance(X, np.ndarray) else _without_bfloat16(X)


def rows_on_host(X: Any) -> Any:
    """Return another library's array as NumPy's, and anything else as it is."""
    origin = origin_of(X)
    if origin.gpu is None or origin.library == "torch":
        return _host_view(X)
    with _cupy().cuda.Device(origin.gpu):
        view = view_of(X, origin)
        return as_bits(view).get().view(view.dtype)


def on_host(value: Any) -> Any:
    """As `rows_on_host`, but bfloat16 becomes float32."""
    value = rows_on_host(value)
    return _without_bfloat16(value) if isinstance(value, np.ndarray) else value


def _host_view(X: Any) -> Any:
    kind: type = type(X)
    library = _library_of(kind)
    if library == "torch":
        torch, X = sys.modules["torch"], _plain_tensor(X).cpu()
        if X.dtype == torch.bfloat16:
            return X.view(torch.int16).numpy().view(BFLOAT16)
        return X.numpy()
    if library == "jax":
        X = np.asarray(X)
    elif library != "numpy":
        if hasattr(X, "__array__") or not hasattr(X, "__dlpack__"):
            return X
        return np.from_dlpack(_HostCopy(X) if X.__dlpack_device__()[0] in _DLPACK_GPUS else X)
    return X.astype(np.float32) if _is_tiny(X.dtype) else X


class _HostCopy:
    """Asks an array on a GPU for a copy on the host, which NumPy 2.0 cannot do itself."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options | {"dl_device": _DLPACK_HOST})


def _is_tiny(dtype: np.dtype) -> bool:
    """Whether this is one of the real types of ml_dtypes that have 8 bits or fewer."""
    is_foreign = dtype.isbuiltin == _USER_DEFINED and dtype != BFLOAT16
    return is_foreign and np.can_cast(dtype, np.float32)


def _without_bfloat16(X: Any) -> Any:
    """Widen a NumPy or CuPy array, if it is of bfloat16: the upper half of a float32."""
    if X.dtype != BFLOAT16:
        return X
    if isinstance(X, np.ndarray):
        return X.astype(np.float32)
    with X.device:
        bits = X.view(np.uint16).astype(np.uint32)
        bits <<= 16
        _cupy().cuda.get_current_stream().synchronize()  # There may be no scope to keep the view.
    return bits.view(np.float32)


def _plain_tensor(X: Any) -> Any:
    """Return a tensor whose memory holds its values, in a type that NumPy has or bfloat16."""
    torch = sys.modules["torch"]
    if X.layout != torch.strided:
        raise TypeError(
            f"Tensors with layout {X.layout} are not supported. Pass tensor.to_dense(), or a SciPy "
            "sparse matrix."
        )
    X = X.detach().resolve_conj().resolve_neg()
    return X.float() if X.is_floating_point() and X.dtype.itemsize < 2 else X


def _view_of_tensor(X: Any, ordinal: int) -> Any:
    torch, cupy = sys.modules["torch"], _cupy()
    # ``X.__dlpack__`` refuses a card that is not torch's current one, and a per-thread stream.
    if X.dtype == torch.bfloat16:
        view = cupy.from_dlpack(torch.to_dlpack(X.view(torch.int16))).view(BFLOAT16)
    else:
        view = cupy.from_dlpack(torch.to_dlpack(X))
    if torch_stream(ordinal) != cupy.cuda.get_current_stream(ordinal).ptr:
        torch.cuda.current_stream(ordinal).synchronize()
        borrow(view)
    return view


def _foreign_view(X: Any) -> Any:
    """View an array on the current card, from a library whose streams are unknown."""
    cupy = _cupy()
    kind: type = type(X)
    if _library_of(kind) == "jax":
        X = _exportable(X)
    if _library_of(kind) == "jax" and X.dtype == BFLOAT16 and cupy.__version__.startswith("13."):
        view = cupy.from_dlpack(as_bits(X)).view(BFLOAT16)  # For JAX, that is a copy.
    elif hasattr(X, "__dlpack__"):
        view = cupy.from_dlpack(X)
    else:
        interface = X.__cuda_array_interface__
        if is_bfloat16 := interface["typestr"] == _BFLOAT16_TYPESTR:
            interface = {**interface, "typestr": "<u2"}
        view = cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=X))
        view = view.view(BFLOAT16) if is_bfloat16 else view
    borrow(view)
    return view


def _exportable(X: Any) -> Any:
    """Return a JAX array on one device, in a type that CuPy takes."""
    if _is_tiny(X.dtype):
        X = X.astype(np.float32)
    if len(X.sharding.device_set) == 1:
        return X
    return sys.modules["jax"].device_put(X, X.addressable_shards[0].device)
