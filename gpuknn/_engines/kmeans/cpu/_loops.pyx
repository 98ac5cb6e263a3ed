# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The passes of k-means that NumPy would make several of. They release the GIL."""

from cython cimport floating
from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcpy

include "../../../_core/device/cpu/_wide.pxi"

cdef enum:
    RUN = 256  # Rows that meet each centre together, in vector registers and the nearest cache.
    TOGETHER = 8  # Rows whose products are under way at once.
    VALUES_AHEAD = 1024

cdef extern from *:
    """
    #if defined(__GNUC__)
    typedef float Few __attribute__((vector_size(32), aligned(4), may_alias));
    #else
    typedef float Few;
    #endif
    enum { FEW = sizeof(Few) / sizeof(float) };
    """
    ctypedef float Few  # A value for each of a few centres, in a vector register.
    const int FEW

FEW_CENTRES, MIN_ROWS = FEW, TOGETHER


def label_rows(const floating[:, ::1] products, const floating[::1] biases,
               const floating[::1] gaps, int32_t[::1] labels):
    cdef Py_ssize_t n_centres = products.shape[0], n_rows = products.shape[1]
    cdef Py_ssize_t gap_step = gaps.shape[0] != 1
    if biases.shape[0] != n_centres or labels.shape[0] != n_rows or len(gaps) not in (1, n_rows):
        raise ValueError("The shapes do not agree.")
    cdef floating[RUN] best, runner_up, nearest
    cdef Py_ssize_t start = 0, count, j
    cdef bint is_clear
    with nogil:
        while start < n_rows:
            count = min(<Py_ssize_t>RUN, n_rows - start)
            rank(&products[0, start], n_rows, count, &biases[0], n_centres,
                 best, runner_up, nearest)
            for j in range(count):
                is_clear = runner_up[j] > best[j] + gaps[(start + j) * gap_step]
                labels[start + j] = <int32_t>nearest[j] if is_clear else -1
            start += RUN


cdef wide_void rank(const floating* products, Py_ssize_t stride, Py_ssize_t count,
                    const floating* biases, Py_ssize_t n_centres, floating* best,
                    floating* runner_up, floating* nearest) noexcept nogil:
    """Centres come in pairs, which halves the stores. Their numbers are floats, like the lanes."""
    cdef floating a, b, a_bias, b_bias, a_number, b_number, low, least
    cdef const floating* first
    cdef const floating* second
    cdef Py_ssize_t centre, j
    for j in range(count):
        best[j], runner_up[j], nearest[j] = INFINITY, INFINITY, 0
    for centre in range(0, n_centres, 2):
        first, a_bias, a_number = products + centre * stride, biases[centre], <floating>centre
        second, b_bias, b_number = first, INFINITY, a_number + 1
        if centre + 1 < n_centres:
            second, b_bias = first + stride, biases[centre + 1]
        for j in range(count):
            a, b, least = first[j] + a_bias, second[j] + b_bias, best[j]
            low = lower(b, a)
            nearest[j] = higher((b_number if b < a else a_number) * (low < least), nearest[j])
            runner_up[j] = lower(lower(higher(a, b), higher(low, least)), runner_up[j])
            best[j] = lower(low, least)


def multiply_few(const float[:, ::1] rows, const float[:, ::1] factors, float[:, ::1] out):
    cdef Py_ssize_t count = rows.shape[0], width = rows.shape[1]
    if factors.shape[0] != width or factors.shape[1] != FEW or out.shape[1] != count:
        raise ValueError("The shapes do not agree.")
    if out.shape[0] > FEW or count < TOGETHER:
        raise ValueError("There are too many centres, or too few rows.")
    with nogil:
        multiply(&rows[0, 0], count, width, &factors[0, 0], out.shape[0], &out[0, 0])


cdef wide_void multiply(const float* rows, Py_ssize_t count, Py_ssize_t width,
                        const float* factors, Py_ssize_t n_centres, float* out) noexcept nogil:
    """The last rows overlap those before them."""
    cdef Few[TOGETHER] sums
    cdef float[TOGETHER * 8] stored
    cdef const Few* columns = <const Few*>factors
    cdef const float* some
    cdef Py_ssize_t start = 0, feature, centre, i
    while start < count:
        start = min(start, count - TOGETHER)
        some = rows + start * width
        if (start + TOGETHER) * width + VALUES_AHEAD < count * width:
            for i in range(0, TOGETHER * width, 16):
                fetch(some + VALUES_AHEAD + i)
        for i in range(TOGETHER):
            sums[i] = columns[0] * some[i * width]
        for feature in range(1, width):
            for i in range(TOGETHER):
                sums[i] += columns[feature] * some[i * width + feature]
        for i in range(TOGETHER):
            (<Few*>stored)[i] = sums[i]
        for centre in range(n_centres):
            for i in range(TOGETHER):
                out[centre * count + start + i] = stored[i * FEW + centre]
        start += TOGETHER


def label_each_row(const float[:, ::1] products, const float[::1] biases, const float[::1] gaps,
                   int32_t[::1] labels):
    cdef Py_ssize_t n_rows = products.shape[0], n_centres = products.shape[1]
    cdef Py_ssize_t gap_step = gaps.shape[0] != 1
    if biases.shape[0] != n_centres or labels.shape[0] != n_rows or len(gaps) not in (1, n_rows):
        raise ValueError("The shapes do not agree.")
    if not 1 < n_centres <= 1 << 14:
        raise ValueError("There are too few centres, or too many.")
    with nogil:
        label_each(&products[0, 0], n_rows, <int32_t>n_centres, &biases[0], &gaps[0], gap_step,
                   &labels[0])


cdef wide_void label_each(const float* products, Py_ssize_t n_rows, int32_t n_centres,
                          const float* biases, const float* gaps, Py_ssize_t gap_step,
                          int32_t* labels) noexcept nogil:
    """Each close centre adds its number and ``n_centres`` to a tally, which shows a lone one."""
    cdef float limit
    cdef int32_t tally, centre
    cdef Py_ssize_t i
    for i in range(n_rows):
        limit, tally = lowest_sum(products, biases, n_centres) + gaps[i * gap_step], 0
        for centre in range(n_centres):
            tally += 0 if products[centre] + biases[centre] > limit else n_centres + centre
        labels[i] = tally - n_centres if n_centres <= tally < 2 * n_centres else -1
        products += n_centres


cdef inline float lowest_sum(const float* a, const float* b, Py_ssize_t count) noexcept nogil:
    """Compilers vectorise a minimum of integers only, so these are ordered as the floats are."""
    cdef int32_t key = 0, least = INT32_MAX
    cdef float value = 0
    cdef Py_ssize_t j
    for j in range(count):
        value = a[j] + b[j]
        memcpy(&key, &value, sizeof(float))
        key = key ^ <int32_t>INT32_MAX if key < 0 else key
        least = key if key < least else least
    key = least ^ <int32_t>INT32_MAX if least < 0 else least
    memcpy(&value, &key, sizeof(float))
    return value


cdef inline floating lower(floating a, floating b) noexcept nogil:
    return a if a < b else b


cdef inline floating higher(floating a, floating b) noexcept nogil:
    return a if a > b else b


def clip_savings(floating[:, ::1] products, const floating[::1] biases, const floating[::1] slack):
    cdef Py_ssize_t candidate
    if biases.shape[0] != products.shape[0] or slack.shape[0] != products.shape[1]:
        raise ValueError("The shapes do not agree.")
    with nogil:
        for candidate in range(products.shape[0]):
            clip(&products[candidate, 0], biases[candidate], &slack[0], slack.shape[0])


cdef wide_void clip(floating* values, floating bias, const floating* slack,
                    Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        values[j] = higher(<floating>0, values[j] - bias + slack[j])


def add_up_rows(const floating[:, ::1] rows, const int64_t[::1] ids, const double[::1] origin,
                const double[::1] weights, const int64_t[:, ::1] groups, double[:, :, ::1] totals):
    cdef Py_ssize_t width = rows.shape[1], count = ids.shape[0], i, place
    if weights.shape[0] != count or groups.shape[0] != count or origin.shape[0] != width:
        raise ValueError("The shapes do not agree.")
    if totals.shape[1] != 2 or totals.shape[2] != width:
        raise ValueError("The shapes do not agree.")
    with nogil:
        for i in range(count):
            for place in range(groups.shape[1]):
                if not (0 <= ids[i] < rows.shape[0] and 0 <= groups[i, place] < totals.shape[0]):
                    raise IndexError("A row or a group is out of range.")
                add_row(&rows[ids[i], 0], &origin[0], weights[i], width,
                        &totals[groups[i, place], 0, 0])


cdef wide_void add_row(const floating* row, const double* origin, double weight, Py_ssize_t width,
                       double* sums) noexcept nogil:
    cdef Py_ssize_t j
    cdef double term
    for j in range(width):
        term = weight * (row[j] - origin[j])
        sums[j] += term
        sums[width + j] += fabs(term)
