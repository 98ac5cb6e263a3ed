"""The table of element types, as Python and the kernels each read it."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.elements import BFLOAT16, BY_NAME, ELEMENTS, KEPT
from gpuknn._core.base.types import BadValueError
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.validation import working_dtype


def extremes(dtype):
    """Values that take every bit of a type, in a 2-D array."""
    if dtype.kind == "b":
        return np.array([[False, True], [True, True]])
    info = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    return np.array([[info.min, info.max], [1, info.max // 3]], dtype)


def test_every_real_type_of_numpy_has_a_row():
    dtypes = {np.dtype(code) for code in "efd?" + np.typecodes["AllInteger"]}
    assert dtypes | {BFLOAT16} == set(ELEMENTS)


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=lambda element: element.name)
def test_a_type_is_kept_in_one_that_holds_it_and_computed_as_scikit_learn_would(element):
    is_single = element.name in ("float32", "float16", "bfloat16")
    assert element.real == (np.float32 if is_single else np.float64)
    assert element.real == working_dtype(np.empty(0, element.dtype))
    assert element.stored in KEPT
    assert np.can_cast(element.dtype, element.stored)
    if element.dtype.itemsize == 1 or is_single:
        assert element.stored.itemsize == element.dtype.itemsize


@pytest.mark.small
def test_the_kernels_have_the_same_rows(gpu_device):
    assert list(select_backend(gpu_device).runtime.native.Element) == list(BY_NAME)


@pytest.mark.small
@pytest.mark.parametrize("to", KEPT, ids=str)
@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_the_card_converts_as_numpy_does(gpu_device, dtype, to):
    backend, X = select_backend(gpu_device), extremes(dtype)
    if to.itemsize < 4 and not np.can_cast(dtype, to):  # It must hold the values exactly.
        X = np.array([[0, 127], [1, 96]]).astype(dtype)
    converted = backend.asarray(backend.asarray(X, dtype).T, to)
    with np.errstate(over="ignore"):
        assert_array_equal(backend.to_numpy(converted), X.T.astype(to), strict=True)


@pytest.mark.small
def test_the_card_converts_only_to_the_types_of_rows(gpu_device):
    backend = select_backend(gpu_device)
    with pytest.raises(RuntimeError, match="invalid argument"):
        backend.asarray(backend.asarray(np.eye(2), np.float32), np.int32)


@pytest.mark.small
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("dtype", [*KEPT, np.dtype(np.int32)], ids=str)
def test_rows_of_any_size_are_taken_and_put(device, dtype, width):
    backend, X = select_backend(device), np.arange(9 * width).reshape(9, width).astype(dtype)
    array, places = backend.asarray(X, dtype, copy=True)[1:], np.array([7, 0, 4])
    assert_array_equal(backend.to_numpy(backend.take(array, places)), X[1:][places], strict=True)
    backend.put(array, places, X[:3])
    X[1:][places] = X[:3].copy()
    assert_array_equal(backend.to_numpy(array), X[1:], strict=True)


@pytest.mark.small
@pytest.mark.parametrize("width", [1, 8, 21])
def test_booleans_of_any_layout_are_packed_as_numpy_does(device, width):
    backend, X = select_backend(device), np.random.default_rng(0).random((width, 40)) < 0.5
    array = backend.asarray(X, X.dtype)
    for packed, expected in (backend.pack_bits(array), X), (backend.pack_bits(array.T), X.T):
        assert_array_equal(backend.to_numpy(packed), np.packbits(expected, axis=1), strict=True)


@pytest.mark.small
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_values_of_16_bits_are_checked(device, dtype):
    backend, X = select_backend(device), extremes(dtype)
    backend.check_finite(backend.asarray(X, dtype))
    for value in np.inf, -np.inf, np.nan, -np.nan:
        X[1, 0] = value
        with pytest.raises(BadValueError, match="nan" if np.isnan(value) else "infinity"):
            backend.check_finite(backend.asarray(X, dtype))
