"""The operations that a backend offers to the algorithms, and the terms that they use."""

from .answers import Found, Subset, Voters, Within, check_most_entries
from .backend import Backend
from .basics import Array, BadValueError, ExactIndex, HostRows, Metric, Precision
from .clusters import Partition, Seeding, Step
from .graphs import MOST_DEGREE, Compression, Graph, Walk
from .lists import FAIR_SHARE, Coder, Codes, Lists, Quantiser, Space, fewest_to_anchor
from .margins import DECLINED, DOUBTFUL, SURE, Attempt, Margin

__all__ = [
    "DECLINED",
    "DOUBTFUL",
    "FAIR_SHARE",
    "MOST_DEGREE",
    "SURE",
    "Array",
    "Attempt",
    "Backend",
    "BadValueError",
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
    "Walk",
    "Within",
    "check_most_entries",
    "fewest_to_anchor",
]
