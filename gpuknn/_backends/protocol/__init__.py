"""The operations that a backend offers to the algorithms, and the terms that they use."""

from .answers import Found, Subset, Voters, Within, check_max_entries
from .backend import Backend
from .basics import Array, BadValueError, ExactIndex, HostRows, Metric, Precision
from .clusters import Partition, Seeding, Step
from .graphs import MAX_DEGREE, Beam, Compression, Graph
from .lists import FAIR_SHARE, Coder, Codes, Lists, Quantiser, Space, min_anchor_size
from .margins import DECLINED, DOUBTFUL, SURE, Attempt, Margin

__all__ = [
    "DECLINED",
    "DOUBTFUL",
    "FAIR_SHARE",
    "MAX_DEGREE",
    "SURE",
    "Array",
    "Attempt",
    "Backend",
    "BadValueError",
    "Beam",
    "Coder",
    "Codes",
    "Compression",
    "ExactIndex",
    "Found",
    "Graph",
    "HostRows",
    "Lists",
    "Margin",
    "Metric",
    "Partition",
    "Precision",
    "Quantiser",
    "Seeding",
    "Space",
    "Step",
    "Subset",
    "Voters",
    "Within",
    "check_max_entries",
    "min_anchor_size",
]
