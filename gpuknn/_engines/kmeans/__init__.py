"""k-means, and each row's nearest centre."""

from . import cpu, gpu
from .assignment import inertia_of, labels_of, nearest_rows
from .balanced import balanced_kmeans
from .dataset import Dataset, Outliers
from .lloyd import Clusterable, absolute_tolerance, best_of, count_occupied, run_lloyd
from .minibatch import (
    Learner,
    RunningMeans,
    best_start,
    learn_from_batches,
    seed_from_sample,
    unrounded,
)
from .ops import Step, make_partition, nearest_centres
from .seeding import Seeder, plusplus_centres, plusplus_rows, random_centres

__all__ = [
    "Clusterable",
    "Dataset",
    "Learner",
    "Outliers",
    "RunningMeans",
    "Seeder",
    "Step",
    "absolute_tolerance",
    "balanced_kmeans",
    "best_of",
    "best_start",
    "count_occupied",
    "cpu",
    "gpu",
    "inertia_of",
    "labels_of",
    "learn_from_batches",
    "make_partition",
    "nearest_centres",
    "nearest_rows",
    "plusplus_centres",
    "plusplus_rows",
    "random_centres",
    "run_lloyd",
    "seed_from_sample",
    "unrounded",
]
