# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The passes over a hierarchy in which each step needs the one before. They release the GIL.

A hierarchy of n rows has the rows as its nodes up to n - 1. Merge i makes node n + i.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t


def merge_edges(int64_t[::1] left, int64_t[::1] right, int64_t[::1] sizes, int64_t[::1] above):
    """Replace the rows of a tree's edges, lightest first, by the nodes that they merge.

    ``sizes`` start as 1 for each node, and ``above`` as each node's own number.
    """
    cdef int64_t i, n = len(left) + 1
    with nogil:
        for i in range(n - 1):
            left[i] = top_of(above, left[i])
            right[i] = top_of(above, right[i])
            above[left[i]] = above[right[i]] = n + i
            sizes[n + i] = sizes[left[i]] + sizes[right[i]]


cdef inline int64_t top_of(int64_t[::1] above, int64_t node) noexcept nogil:
    while above[node] != node:
        above[node] = above[above[node]]
        node = above[node]
    return node


def condense(
    const int64_t[:, ::1] children,
    const double[::1] heights,
    const int64_t[::1] sizes,
    int64_t min_size,
    int64_t[::1] clusters,
    double[::1] levels,
    int64_t[::1] firsts,
    int64_t[::1] queue,
):
    """Find the clusters, breadth first: the root, and both sides of a split into large nodes.

    Each node gets its cluster, and the level, an inverse height, at which it splits off. A small
    node hands both down. ``firsts`` gets each cluster's highest node. Returns their number.
    """
    cdef int64_t n = len(heights) + 1, n_clusters = 1, taken = 0, queued = 1
    cdef int64_t node, child, side
    cdef bint splits
    cdef double height
    with nogil:
        queue[0] = firsts[0] = 2 * n - 2
        clusters[2 * n - 2], levels[2 * n - 2] = 0, 0
        while taken < queued:
            node = queue[taken]
            taken += 1
            height = heights[node - n]
            splits = min(sizes[children[node - n, 0]], sizes[children[node - n, 1]]) >= min_size
            for side in range(2):
                child = children[node - n, side]
                clusters[child] = n_clusters if splits else clusters[node]
                levels[child] = 1 / height if height > 0 else INFINITY
                if splits:
                    firsts[n_clusters] = child
                    n_clusters += 1
                if sizes[child] >= min_size:
                    queue[queued] = child
                    queued += 1
        for node in range(2 * n - 3, n - 1, -1):
            if sizes[node] < min_size:
                for side in range(2):
                    child = children[node - n, side]
                    clusters[child], levels[child] = clusters[node], levels[node]
    return n_clusters
