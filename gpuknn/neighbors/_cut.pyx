# cython: language_level=3, wraparound=False
"""Cuts an array into many. A slice made in Python takes three times as long, which for short
results is more than their search."""

from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t


cdef extern from "numpy/ndarrayobject.h":
    ctypedef struct PyArrayObject
    ctypedef struct PyArray_Descr
    ctypedef Py_ssize_t npy_intp
    PyTypeObject PyArray_Type
    int NPY_ARRAY_WRITEABLE

    int _import_array() except -1
    bint PyArray_Check(object)
    char* PyArray_BYTES(PyArrayObject*)
    # These two take over a reference: to the type, and to the base.
    object PyArray_NewFromDescr(PyTypeObject*, PyArray_Descr*, int, const npy_intp*,
                                const npy_intp*, void*, int, PyObject*)
    int PyArray_SetBaseObject(PyArrayObject*, object) except -1


_import_array()


def cut(values, const int64_t[::1] starts, object[::1] out):
    if not (PyArray_Check(values) and values.ndim == 1 and values.flags.c_contiguous):
        raise ValueError("Only a contiguous 1-D NumPy array can be cut.")
    dtype = values.dtype
    cdef npy_intp i, size, length = len(values), itemsize = values.itemsize
    cdef int flags = NPY_ARRAY_WRITEABLE if values.flags.writeable else 0
    cdef char* data = PyArray_BYTES(<PyArrayObject*>values)
    for i in range(out.shape[0]):
        if not 0 <= starts[i] <= starts[i + 1] <= length:
            raise IndexError(f"{starts[i]}:{starts[i + 1]} is not a part of {length} values.")
        size = starts[i + 1] - starts[i]
        Py_INCREF(dtype)
        view = PyArray_NewFromDescr(&PyArray_Type, <PyArray_Descr*>dtype, 1, &size, NULL,
                                    data + starts[i] * itemsize, flags, NULL)
        Py_INCREF(values)
        PyArray_SetBaseObject(<PyArrayObject*>view, values)
        out[i] = view
