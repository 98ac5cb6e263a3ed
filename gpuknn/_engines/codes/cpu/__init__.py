"""Quantisers on the CPU."""

from .coder import CpuCoder, joined_codes
from .points import orient, project, residuals
