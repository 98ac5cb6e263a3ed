"""Data and checks for the tests of k-means."""

from numpy.testing import assert_array_equal


def blobs(rng, n_rows=400, width=5, n_groups=6, dtype="float64"):
    """Groups that overlap, so that Lloyd's algorithm takes several steps."""
    means = 2 * rng.normal(size=(n_groups, width))
    return (means[rng.integers(n_groups, size=n_rows)] + rng.normal(size=(n_rows, width))).astype(
        dtype
    )


def assert_same_fit(model, other, message=""):
    assert_array_equal(model.labels_, other.labels_, message)
    assert_array_equal(model.cluster_centers_, other.cluster_centers_, message, strict=True)
    assert (model.inertia_, model.n_iter_) == (other.inertia_, other.n_iter_), message
