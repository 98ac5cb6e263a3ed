# cython: language_level=3, binding=False, auto_pickle=False
# distutils: language = c++
"""Python's view of cuda/*/api.h, from which build_wrapper.py generates all but this file.

- A pointer or a stream is an int. It keeps no memory alive, and 0 is null.
- An enumerator is its name, a str. The enum itself maps those names to their values.
- An array is a tuple, and text (``const char*`` or an array of char) a str that C++ gives.
- A struct is a class that holds it, converted once. It is made by keyword, with every field that
  has no initialiser in the header, and `_replace` makes a changed copy. A named tuple with the
  same fields, such as a plan, may stand in for it, and is converted each time.
- A function takes its arguments by keyword. A lone one may go by position, as may leading structs
  of a type that no other parameter has. If it takes a stream or a pointer, it releases the GIL.
  ``std::bad_alloc`` becomes MemoryError, and ``std::runtime_error`` RuntimeError.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t)
from libc.string cimport memcpy

from types import MappingProxyType as _MappingProxyType


cdef extern from *:
    """
    namespace gpuknn {}
    using namespace gpuknn;
    template <class T> T gpuknn_defaults() { return T{}; }
    """
    T _defaults "gpuknn_defaults"[T]()

cdef object _KEEP = object()  # stands for an argument that is left out


cdef class _Struct:
    cdef char* _memory(self):
        return NULL

    cdef _set_all(self, values):
        raise NotImplementedError

    def __bytes__(self):
        return self._memory()[:self._nbytes]

    def __repr__(self):
        fields = ", ".join([f"{name}={getattr(self, name)!r}" for name in self._fields])
        return f"{type(self).__name__}({fields})"

    @classmethod
    @cython.binding(True)
    def _frombytes(cls, data):
        """Copy a struct out of memory, such as one that a kernel has written."""
        cdef bytes copy = bytes(data)
        if len(copy) != cls._nbytes:
            raise ValueError(f"{cls.__name__} takes {cls._nbytes} bytes; got {len(copy)}.")
        cdef _Struct result = cls.__new__(cls)
        memcpy(result._memory(), <const char*>copy, len(copy))
        return result

    @classmethod
    @cython.binding(True)
    def _zeros(cls, **fields):
        """Zero the other fields, for a function that only works out a size."""
        return cls._frombytes(bytes(cls._nbytes))._replace(**fields)


cdef _wrong_type(value, wanted, name):
    return TypeError(f"{name} must be {wanted}; got {value!r}.")


cdef _struct(value, cls, name):
    if type(value) is cls:
        return value
    fields = getattr(value, "_fields", None)
    if fields is None or not isinstance(value, tuple):
        raise _wrong_type(value, f"a {cls.__name__}", name)
    if fields == cls._fields:  # several times as fast
        return (<_Struct>cls.__new__(cls))._set_all(value)
    try:
        return cls(**value._asdict())
    except TypeError as error:
        raise TypeError(f"{name} must have the fields of {cls.__name__}: {error}") from None


cdef int64_t _signed(value, size_t size, name) except? -1:
    cdef int overflow
    if not PyIndex_Check(value):
        raise _wrong_type(value, "an integer", name)
    cdef int64_t result = PyLong_AsLongLongAndOverflow(value, &overflow)
    cdef int64_t high = <uint64_t>-1 >> (65 - 8 * size)
    if overflow or not -high - 1 <= result <= high:
        raise OverflowError(f"{name} must be from {-high - 1} to {high}; got {value}.")
    return result


cdef uint64_t _unsigned(value, size_t size, name) except? 1:
    cdef int overflow
    if not PyIndex_Check(value):
        raise _wrong_type(value, "an integer", name)
    cdef int64_t result = PyLong_AsLongLongAndOverflow(value, &overflow)
    cdef uint64_t high = <uint64_t>-1 >> (64 - 8 * size)
    if overflow > 0 and value <= high:
        return value
    if overflow or result < 0 or <uint64_t>result > high:
        raise OverflowError(f"{name} must be from 0 to {high}; got {value}.")
    return result


cdef double _real(value, name) except? -1:
    try:
        return value
    except TypeError:
        raise _wrong_type(value, "a real number", name) from None


cdef bint _bool(value, name) except -1:
    if value is not False and value is not True and value not in (0, 1):  # NumPy has its own
        raise _wrong_type(value, "a bool", name)
    return value


cdef char _char(value, name) except? -1:
    if not (isinstance(value, str) and len(value) == 1 and value.isascii()):
        raise _wrong_type(value, "one ASCII character", name)
    return ord(value)


cdef int64_t _enum(value, dict values, name) except? -1:
    if not isinstance(value, str):
        raise _wrong_type(value, f"one of {list(values)}", name)
    number = values.get(value)
    if number is None:
        raise ValueError(f"{name} must be one of {list(values)}; got {value!r}.")
    return number


cdef dict _inverse(dict values):
    """Of several names for a value, the first."""
    return {value: name for name, value in reversed(values.items())}


cdef tuple _items(value, size_t count, name):
    if not isinstance(value, tuple) or <size_t>len(value) != count:
        raise _wrong_type(value, f"a tuple of {count}", name)
    return tuple(value)


include "api.pxi"
