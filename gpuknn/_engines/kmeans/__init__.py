"""k-means, and each row's nearest centre."""

from . import cpu, gpu
from .assignment import inertia_of, kept_dtype, labels_of, nearest_rows
from .balanced import balanced_kmeans
from .dataset import Dataset, Outliers
from .lloyd import Clusterable, absolute_tolerance, best_of, count_occupied, run_lloyd
from .minibatch import (
    Learner,
    RunningMeans,
    as_batch,
    best_start,
    learn_from_batches,
    seed_from_sample,
    unrounded,
)
from .ops import Batch, Step, make_partition, nearest_centres
from .seeding import Seeder, plusplus_centres, plusplus_rows, random_centres
