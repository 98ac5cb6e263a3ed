"""The header of NumPy's .npy format, read with no trust in the sizes that it declares."""

from __future__ import annotations

import io
import math
import tokenize
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..base.elements import BFLOAT16

_BFLOAT16 = b"{'descr': '<V2',"
"""How numpy.save describes it. Two plain bytes are ``|V2``, but NumPy reads both as that."""
_MAX_HEADER_BYTES = 16384  # NumPy itself refuses headers over 10,000 bytes.
_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# Version 3 differs only in how the names of a record's fields are encoded.
_READERS[3, 0] = npy.read_array_header_2_0


class NpyHeader(NamedTuple):
    """What a header declares, and the byte at which the values start."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int

    @property
    def file_size(self) -> int:
        """The bytes of the header and the values together."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def read_npy_header(file: IO[bytes]) -> NpyHeader:
    """Read from the start of a file, perhaps past the header. A ValueError gives the cause."""
    head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    if not head.getvalue().startswith(npy.MAGIC_PREFIX):
        raise ValueError("it does not begin as a .npy file does")
    try:
        if (version := npy.read_magic(head)) not in _READERS:
            raise ValueError(f"unknown version {version}")
        shape, fortran_order, dtype = _READERS[version](head)
    except (ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"its .npy header is damaged ({error})") from None
    except (RecursionError, MemoryError, OverflowError):
        raise ValueError("its .npy header is damaged (it is nested too deeply)") from None
    # An empty array may declare any other sizes, which the size of its file does not bound.
    spanned = math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1)
    if not all(type(size) is int and size >= 0 for size in shape) or spanned >= 2**63:
        raise ValueError(f"its .npy header declares the impossible shape {shape}")
    if dtype == "V2" and _BFLOAT16 in head.getvalue()[: head.tell()]:
        dtype = BFLOAT16
    return NpyHeader(shape, fortran_order, dtype, head.tell())
