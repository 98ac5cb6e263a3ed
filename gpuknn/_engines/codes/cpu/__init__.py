"""Quantisers on the CPU."""

from .coder import CpuCoder, joined_codes
from .points import orient, project, residuals

__all__ = ["CpuCoder", "joined_codes", "orient", "project", "residuals"]
