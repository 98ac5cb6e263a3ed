"""Reading the files in which collections of vectors are published."""

from ._read import read_vectors

__all__ = ["read_vectors"]
