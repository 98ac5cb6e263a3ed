"""Declares an operation once, and runs the implementation that a backend has for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from .backend import Backend
from .cpu.backend import CpuBackend
from .gpu.backend import GpuBackend

P = ParamSpec("P")
R = TypeVar("R")


class Operation(Generic[P, R]):
    """A function of a backend, about as wide as a fused kernel. Call it inside `Backend.scope`."""

    def __init__(self, declaration: Callable[Concatenate[Backend, P], R]) -> None:
        functools.update_wrapper(self, declaration)
        self.implementations: dict[type, Callable[..., R]] = {}

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.implementations[type(backend)](backend, *args, **kwargs)

    def on_cpu(
        self, function: Callable[Concatenate[CpuBackend, P], R]
    ) -> Callable[Concatenate[CpuBackend, P], R]:
        """Decorate the reference implementation."""
        return self.implementations.setdefault(CpuBackend, function)

    def on_gpu(
        self, function: Callable[Concatenate[GpuBackend, P], R]
    ) -> Callable[Concatenate[GpuBackend, P], R]:
        """Decorate the implementation that launches kernels."""
        return self.implementations.setdefault(GpuBackend, function)


def operation(declaration: Callable[Concatenate[Backend, P], R]) -> Operation[P, R]:
    """Decorate a function that is only a signature and a contract."""
    return Operation(declaration)
