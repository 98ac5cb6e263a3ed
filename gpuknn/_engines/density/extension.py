"""The compiled loops."""

from ..._core.device.cpu.extension import Missing

__all__ = ["native"]

try:
    from . import _loops as native
except ImportError as error:
    native = Missing(error)  # type: ignore[assignment]
