"""Takes arrays from other libraries without a copy, and hands results back in the same kind."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

_DLPACK_GPUS = (2, 13)  # CUDA memory, and managed CUDA memory


class Origin(NamedTuple):
    """Where an input lives, and so where the answers to it go."""

    library: Literal["numpy", "cupy", "torch"] = "numpy"
    gpu: int | None = None

    def deliver(self, array: Any) -> Any:
        """Convert a NumPy array or, for an origin on a GPU, a CuPy array."""
        if self.gpu is not None and getattr(array.device, "id", None) != self.gpu:
            cupy = importlib.import_module("cupy")
            cupy.cuda.get_current_stream().synchronize()
            with cupy.cuda.Device(self.gpu):
                array = cupy.asarray(array)
        if self.library != "torch":
            return array
        torch = sys.modules["torch"]
        return torch.from_numpy(array) if self.gpu is None else torch.from_dlpack(array)


HOST = Origin()


def _is_instance(X: object, module: str, name: str) -> bool:
    """``isinstance``, without importing a library that the caller does not use."""
    return isinstance(X, getattr(sys.modules.get(module), name, ()))


def origin_of(X: Any) -> Origin:
    if isinstance(X, np.ndarray):
        return HOST
    if _is_instance(X, "cupy", "ndarray"):
        return Origin("cupy", X.device.id)
    if _is_instance(X, "torch", "Tensor"):
        return Origin("torch", X.get_device() if X.is_cuda else None)
    if hasattr(X, "__dlpack_device__"):
        kind, ordinal = X.__dlpack_device__()
        return Origin("cupy", ordinal) if kind in _DLPACK_GPUS else HOST
    if hasattr(X, "__cuda_array_interface__"):
        return Origin("cupy", importlib.import_module("cupy").asarray(X).device.id)
    return HOST


def unwrap(X: Any, origin: Origin) -> Any:
    """Return a CuPy view of input on a GPU, and host input as scikit-learn can read it.

    The producer of a GPU array is made to finish before the current stream reads it.
    """
    if origin.library == "torch":
        X = X.detach()
        if X.is_floating_point() and X.dtype.itemsize < 4 and str(X.dtype) != "torch.float16":
            X = X.float()  # NumPy has no bfloat16 or 8-bit floats
        if origin.gpu is None:
            return X.cpu().numpy()
    if origin.gpu is None:
        only_dlpack = hasattr(X, "__dlpack__") and not hasattr(X, "__array__")
        return np.from_dlpack(X) if only_dlpack else X
    if _is_instance(X, "cupy", "ndarray"):
        return X
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(origin.gpu):
        return cupy.from_dlpack(X) if hasattr(X, "__dlpack__") else cupy.asarray(X)
