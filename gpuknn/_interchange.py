"""Takes arrays from other libraries without a copy, and hands results back in the same kind."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

_SMALL_BYTES = 1 << 20
"""So few are uploaded sooner as they are than through pinned memory."""
_DLPACK_GPUS = (2, 13)  # CUDA memory, and managed CUDA memory


class Origin(NamedTuple):
    """Where an input lives, and so where the answers to it go."""

    library: Literal["numpy", "cupy", "torch", "other"] = "numpy"
    """Other libraries' GPU arrays are answered with CuPy's."""
    gpu: int | None = None

    def deliver(self, array: Any) -> Any:
        """Convert a NumPy array or, for an origin on a GPU, a CuPy array."""
        if self.gpu is not None and getattr(array.data, "device_id", None) != self.gpu:
            array = _on_card(array, self.gpu)
        if self.library != "torch":
            return array
        torch = sys.modules["torch"]
        return torch.from_numpy(array) if self.gpu is None else torch.from_dlpack(array)


HOST = Origin()


@functools.cache
def _cupy() -> Any:
    """CuPy is slow to import, and is needed only for arrays on a GPU."""
    return importlib.import_module("cupy")


def _on_card(array: Any, ordinal: int) -> Any:
    cupy, is_on_host = _cupy(), isinstance(array, np.ndarray)
    if not is_on_host:
        cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Device(ordinal):
        if not is_on_host or array.nbytes > _SMALL_BYTES:
            return cupy.asarray(array)
        copy = cupy.ndarray(array.shape, array.dtype)
        copy.set(array)
        return copy


@functools.cache
def _library_of(kind: type) -> str | None:
    """Which library's array a type is, without importing one that the caller does not use."""
    for library, name in (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    return None


_origin = functools.cache(Origin)


def origin_of(X: Any) -> Origin:
    kind: type = type(X)
    library = _library_of(kind)
    if library == "numpy":
        return HOST
    if library == "cupy":
        return _origin("cupy", X.data.device_id)
    if library == "torch":
        return _origin("torch", X.get_device() if X.is_cuda else None)
    if hasattr(X, "__dlpack_device__"):
        memory, ordinal = X.__dlpack_device__()
        return _origin("other", ordinal) if memory in _DLPACK_GPUS else HOST
    if hasattr(X, "__cuda_array_interface__"):
        return _origin("other", _cupy().asarray(X).device.id)
    return HOST


def unwrap(X: Any, origin: Origin) -> Any:
    """Return a CuPy view of input on a GPU, and host input as scikit-learn can read it.

    The producer of a GPU array is made to finish before the current stream reads it.
    """
    if origin.library == "cupy":
        return X
    if origin.library == "torch":
        X = X.detach()
        if X.is_floating_point() and X.dtype.itemsize < 4 and str(X.dtype) != "torch.float16":
            X = X.float()  # NumPy has no bfloat16 or 8-bit floats
        if origin.gpu is None:
            return X.cpu().numpy()
    if origin.gpu is None:
        only_dlpack = hasattr(X, "__dlpack__") and not hasattr(X, "__array__")
        return np.from_dlpack(X) if only_dlpack else X

    cupy = _cupy()
    with cupy.cuda.Device(origin.gpu):
        return cupy.from_dlpack(X) if hasattr(X, "__dlpack__") else cupy.asarray(X)


def on_host(value: Any) -> Any:
    """Return another library's array as NumPy's, and anything else as it is."""
    origin = origin_of(value)
    value = unwrap(value, origin)
    return value if origin.gpu is None else value.get()
