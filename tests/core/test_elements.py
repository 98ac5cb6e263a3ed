"""The table of element types, as Python and the kernels each read it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.elements import BY_NAME, ELEMENTS, KEPT
from gpuknn._core.device.select import select_backend


def extremes(dtype):
    """Values that take every bit of a type, in a 2-D array."""
    if dtype.kind == "b":
        return np.array([[False, True], [True, True]])
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([[info.min, info.max], [1, info.max // 3]], dtype)


def test_every_real_type_of_numpy_has_a_row():
    dtypes = {np.dtype(code) for code in "efd?" + np.typecodes["AllInteger"]}
    assert dtypes == set(ELEMENTS)


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=BY_NAME)
def test_a_type_is_computed_in_the_narrowest_float_that_holds_it(element):
    assert element.real == (np.float32 if np.can_cast(element.dtype, np.float32) else np.float64)
    assert element.stored in KEPT


@pytest.mark.small
def test_the_kernels_have_the_same_rows(gpu_device):
    assert list(select_backend(gpu_device).runtime.native.Element) == list(BY_NAME)


@pytest.mark.small
@pytest.mark.parametrize("to", KEPT, ids=str)
@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_the_card_converts_as_numpy_does(gpu_device, dtype, to):
    backend, X = select_backend(gpu_device), extremes(dtype)
    converted = backend.asarray(backend.asarray(X, dtype).T, to)
    with np.errstate(over="ignore"):
        assert_array_equal(backend.to_numpy(converted), X.T.astype(to), strict=True)


@pytest.mark.small
def test_the_card_converts_only_to_the_types_of_rows(gpu_device):
    backend = select_backend(gpu_device)
    with pytest.raises(RuntimeError, match="invalid argument"):
        backend.asarray(backend.asarray(np.eye(2), np.float32), np.int32)
