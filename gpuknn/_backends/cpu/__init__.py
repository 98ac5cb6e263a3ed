"""The backend in plain NumPy: the fallback for users, and the reference for the GPU.

``distances`` defines each metric by direct subtraction. ``screens`` estimates it with a matrix
product and bounds the error. ``search`` uses the estimates to discard rows and the definition to
rank the rest, and ``parallel`` spreads that over the cores.
"""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
