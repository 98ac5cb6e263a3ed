"""k-means on the GPU."""

from . import running_means, streamed_partition
from .nearest import find_nearest, find_nearest_in_groups
