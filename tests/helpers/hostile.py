"""Seeded data built to defeat a low-precision screen.

Each case takes ``(rng, n, width, dtype)`` and returns ``n`` vectors. The first `N_QUERIES` of them
are the queries, and the rest are the rows.
"""

import numpy as np

N_QUERIES = 36
DTYPES = ["float32", "float64"]

# Squares of these overflow, and squares of their inverses underflow.
HUGE = {"float32": 1e30, "float64": 1e200}

# Relative differences this small are still far above the type's own rounding.
FINE = {"float32": 1e-4, "float64": 1e-11}


def ordinary(rng, n, width, dtype):
    return rng.normal(size=(n, width))


def large_offset(rng, n, width, dtype):
    return rng.normal(size=(n, width)) + rng.normal(size=width) / FINE[dtype]


def huge_scale(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype]


def tiny_scale(rng, n, width, dtype):
    return rng.normal(size=(n, width)) / HUGE[dtype]


def large_but_squarable(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype] ** 0.5


def small_but_squarable(rng, n, width, dtype):
    return rng.normal(size=(n, width)) / HUGE[dtype] ** 0.5


def near_overflow(rng, n, width, dtype):
    """The distances fit the type, but the sum of a column does not."""
    return (1 + 0.01 * rng.normal(size=(n, width))) * (float(np.finfo(dtype).max) / 4)


def uneven_features(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * 10 ** rng.uniform(-6, 6, width)


def one_dominant_feature(rng, n, width, dtype):
    """One feature sets the scale, and the others decide the order."""
    data = rng.normal(size=(n, width))
    data[:, 0] = rng.integers(3, size=n) * 1e9
    return data


def uneven_rows(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * 10 ** rng.uniform(-4, 4, (n, 1))


def wildly_uneven_rows(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype] ** rng.uniform(-1, 1, (n, 1))


def outlying_row(rng, n, width, dtype):
    data = rng.normal(size=(n, width))
    data[n // 2] *= HUGE[dtype]
    return data


def outlying_queries(rng, n, width, dtype):
    data = rng.normal(size=(n, width))
    data[:6] *= np.array([[1e2], [1e5], [1e9], [1e-9], [HUGE[dtype]], [1 / HUGE[dtype]]])
    return data


def outliers_near_each_other(rng, n, width, dtype):
    """The rows that a screen cannot represent are the right answer to some queries."""
    data = rng.normal(size=(n, width))
    data[:: n // 7] *= HUGE[dtype]
    data[1] = data[n // 7] * 1.01
    return data


def heavy_tails(rng, n, width, dtype):
    return rng.standard_cauchy(size=(n, width))


def duplicates(rng, n, width, dtype):
    return rng.normal(size=(12, width))[rng.integers(12, size=n)]


def all_rows_equal(rng, n, width, dtype):
    data = np.tile(rng.normal(size=width), (n, 1))
    data[: N_QUERIES // 2] += rng.normal(size=(N_QUERIES // 2, width))
    return data


def mostly_zero(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * (rng.random((n, 1)) < 0.3)


def tight_distant_clusters(rng, n, width, dtype):
    centres = rng.normal(size=(4, width)) / FINE[dtype]
    return centres[rng.integers(4, size=n)] + rng.normal(size=(n, width))


def ever_nearer(rng, n, width, dtype):
    """Each row beats those before it, so a threshold taken from the first rows is useless."""
    data = rng.normal(size=(n, width))
    data[N_QUERIES:] += np.linspace(300, 0, n - N_QUERIES)[:, None]
    return data


def sorted_rows(rng, n, width, dtype):
    """The nearest rows are consecutive, so a sample of whole tiles has all of them or none."""
    data = rng.normal(size=(n, width))
    data[:, 0] *= 100
    data[N_QUERIES:, 0].sort()
    return data


def periodic(rng, n, width, dtype):
    """A sample taken at a stride of a power of two sees only one cluster."""
    return 30 * rng.normal(size=(16, width))[np.arange(n) % 16] + rng.normal(size=(n, width))


def lattice(rng, n, width, dtype):
    return rng.integers(-1, 2, (n, width))


def thin_shell(rng, n, width, dtype):
    """Every row is as far from the queries as any other, to within fp16's resolution."""
    data = rng.normal(size=(n, width))
    data *= (1 + FINE[dtype] * rng.normal(size=(n, 1))) / np.linalg.norm(data, axis=1)[:, None]
    data[:N_QUERIES] *= FINE[dtype]
    return data


def near_copies(rng, n, width, dtype):
    """Groups of rows that round to the same fp16 vector, seen from afar."""
    data = duplicates(rng, n, width, dtype) * (1 + FINE[dtype] * rng.normal(size=(n, width)))
    data[:N_QUERIES] = rng.normal(size=(N_QUERIES, width))
    return data


def rounding_midpoints(rng, n, width, dtype):
    """Values halfway between two fp16 numbers, so that a row's rounding errors add up."""
    data = 1 + 2.0**-11 * (rng.uniform(0.9, 1.1, (n, 1)) + rng.uniform(-0.1, 0.1, (n, width)))
    data[:N_QUERIES] *= rng.choice([0.5, 2], (N_QUERIES, 1))
    data[1::2] = -data[: n - 1 : 2]  # A mean of zero: centring leaves the values where they are.
    return data


def int8_midpoints(rng, n, width, dtype):
    """Values halfway between two int8 steps, so that a row's rounding errors add up."""
    data = rng.integers(1, 3, (n, width)) + rng.choice([0.49, 0.51], (n, 1)) + 30
    data[:, 0] = 127
    data[::3] *= -1
    data[1::3] = 0  # Most of the middle half: centring leaves the values nearly where they are.
    return data


CASES = [
    ordinary,
    large_offset,
    huge_scale,
    tiny_scale,
    large_but_squarable,
    small_but_squarable,
    near_overflow,
    uneven_features,
    one_dominant_feature,
    uneven_rows,
    wildly_uneven_rows,
    outlying_row,
    outlying_queries,
    outliers_near_each_other,
    heavy_tails,
    duplicates,
    all_rows_equal,
    mostly_zero,
    tight_distant_clusters,
    ever_nearer,
    sorted_rows,
    periodic,
    lattice,
    thin_shell,
    near_copies,
    rounding_midpoints,
    int8_midpoints,
]


def make_data(case, n_rows, width, dtype, seed=0):
    data = case(np.random.default_rng(seed), N_QUERIES + n_rows, width, dtype).astype(dtype)
    return data[:N_QUERIES], data[N_QUERIES:]
