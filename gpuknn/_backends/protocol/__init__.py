"""The operations that a backend offers to the algorithms, and the terms that they use."""

from .backend import Backend
from .basics import Array, BadValueError, ExactIndex, Metric, Precision
from .clusters import Partition, Seeding, Step
from .graphs import MOST_DEGREE, Compression, Graph, Walk
from .lists import Coder, Codes, Lists, Quantiser, Space

__all__ = [
    "MOST_DEGREE",
    "Array",
    "Backend",
    "BadValueError",
    "Coder",
    "Codes",
    "Compression",
    "ExactIndex",
    "Graph",
    "Lists",
    "Metric",
    "Partition",
    "Precision",
    "Quantiser",
    "Seeding",
    "Space",
    "Step",
    "Walk",
]
