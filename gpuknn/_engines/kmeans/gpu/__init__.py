"""k-means on the GPU."""

from . import streamed_partition
from .nearest import find_nearest, find_nearest_in_groups
