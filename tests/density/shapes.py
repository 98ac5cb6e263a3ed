"""Rows whose nearest neighbours do not tell how their clusters hang together."""


def blobs(rng, n, width):
    """Uneven clusters, some far apart and some that touch, in a little noise."""
    centres, scales = 4 * rng.normal(size=(7, width)), rng.uniform(0.1, 1, 7)
    which = rng.choice(7, n, p=rng.dirichlet([2] * 7))
    rows = centres[which] + scales[which, None] * rng.normal(size=(n, width))
    rows[: n // 20] = 5 * rng.normal(size=(n // 20, width))
    return rng.permutation(rows)


def clumps(rng, n, width):
    """All of a row's nearest rows are in its own clump."""
    return rng.normal(size=(n // 20, width)).repeat(20, 0) + 1e-3 * rng.normal(size=(n, width))


def copies(rng, n, width):
    return rng.permutation(rng.normal(size=(n // 20, width)).repeat(20, 0))


def grid(rng, n, width):
    """Most distances tie."""
    return rng.integers(max(2, round(n ** (1 / width))), size=(n, width)).astype(float)


def far_apart(rng, n, width):
    """fp16 cannot tell the rows of a cluster apart, and cannot hold one row at all."""
    rows = blobs(rng, n, width) + 3e4 * rng.normal(size=(2, width))[rng.integers(2, size=n)]
    rows[3] *= 1e9
    return rows


SHAPES = [blobs, clumps, copies, grid, far_apart]
