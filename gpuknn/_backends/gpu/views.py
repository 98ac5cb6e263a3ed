"""The structs of cuda/api.h as tuples. They hold addresses, and keep no memory alive."""

from __future__ import annotations

from typing import NamedTuple

METRIC_CODES = {
    name: code for code, name in enumerate(["euclidean", "sqeuclidean", "cosine", "inner_product"])
}


class Matrix(NamedTuple):
    data: int
    width: int
    is_double: bool
    first: int
    size: int
    ids: int = 0
    inverse_norms: int = 0


class Answers(NamedTuple):
    distances: int
    indices: int
    k: int


class Frame(NamedTuple):
    centre: int
    scale: int


class Screen(NamedTuple):
    rows: Matrix
    metric: int
    frame: Frame
    packed: int
