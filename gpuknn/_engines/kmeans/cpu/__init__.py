"""k-means on the CPU."""

from . import nearest, partition
from .labels import frame_runs, label_runs
from .running_means import merged_means
