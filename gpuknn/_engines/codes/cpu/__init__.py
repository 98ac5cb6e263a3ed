"""Quantisers on the CPU."""

from .coder import CpuCoder, joined_codes
from .codewords import Codewords
from .points import orient, project, residuals

__all__ = ["Codewords", "CpuCoder", "joined_codes", "orient", "project", "residuals"]
