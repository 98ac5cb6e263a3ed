# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Distances between given pairs of rows, and rows in a frame, without NumPy's copies."""

from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, sqrt
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

include "../../../_core/device/cpu/_wide.pxi"

cdef enum:
    CACHE_LINE = 64
    LANES = 16  # Sums that are kept apart, so that they can be in vector registers.
    FETCHED_LINES = 16  # The hardware follows a longer row by itself.

ctypedef fused screened:
    float
    double

cdef enum Formula:
    EUCLIDEAN
    SQEUCLIDEAN
    COSINE
    INNER_PRODUCT

FORMULAS = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": SQEUCLIDEAN,
    "cosine": COSINE,
    "inner_product": INNER_PRODUCT,
}

# A smaller sum may have lost terms to underflow.
cdef double SMALLEST_SAFE_SUM = 2.0**-900


def embed_rows(const floating[:, ::1] rows, const floating[::1] centre, double scale,
               double largest, screened[:, ::1] out):
    cdef Py_ssize_t count = rows.shape[0], width = rows.shape[1]
    if centre.shape[0] != width or out.shape[0] != count or out.shape[1] != width + 2:
        raise ValueError("The shapes do not agree.")
    with nogil:
        embed(&rows[0, 0], count, width, &centre[0], scale, largest, &out[0, 0])


cdef wide_void embed(const floating* row, Py_ssize_t count, Py_ssize_t width,
                     const floating* centre, double scale, double largest,
                     screened* out) noexcept nogil:
    cdef Py_ssize_t n_whole = width // LANES, i, part, j
    cdef screened[LANES] sums
    cdef screened norm
    for i in range(count):
        for j in range(width):
            out[j] = <screened>((row[j] - centre[j]) * <floating>scale)
        norm = 0
        if n_whole:
            for j in range(LANES):
                sums[j] = out[j] * out[j]
            for part in range(1, n_whole):
                for j in range(LANES):
                    sums[j] += out[part * LANES + j] * out[part * LANES + j]
            for j in range(4):
                norm += (sums[j] + sums[j + 4]) + (sums[j + 8] + sums[j + 12])
        for j in range(n_whole * LANES, width):
            norm += out[j] * out[j]
        out[width], out[width + 1] = NAN if norm > largest else norm, 1
        row += width
        out += width + 2


def measure_pairs(const double[:, ::1] queries, const floating[:, ::1] rows,
                  const int64_t[::1] query_ids, const int64_t[::1] row_ids, str metric,
                  double[::1] out):
    cdef Py_ssize_t width = rows.shape[1], count = out.shape[0], i
    if queries.shape[1] != width or query_ids.shape[0] != count or row_ids.shape[0] != count:
        raise ValueError("The shapes do not agree.")
    cdef Formula formula = FORMULAS[metric]
    cdef vector[double] scratch = vector[double](2 * width)
    cdef bint any_unsafe = False
    with nogil:
        for i in range(count):
            if not (0 <= query_ids[i] < queries.shape[0] and 0 <= row_ids[i] < rows.shape[0]):
                raise IndexError("A pair is out of range.")
        measure(&queries[0, 0], &rows[0, 0], width, &query_ids[0], &row_ids[0], count, formula,
                scratch.data(), &out[0])
        for i in range(count):
            any_unsafe |= out[i] != out[i]
    return any_unsafe


cdef wide_void measure(const double* queries, const floating* rows, Py_ssize_t width,
                       const int64_t* query_ids, const int64_t* row_ids, Py_ssize_t count,
                       Formula formula, double* terms, double* out) noexcept nogil:
    """A pair's terms are first written out, in vector registers, and then added in order."""
    cdef double* unit_query = terms + width
    cdef const double* query
    cdef const floating* row
    cdef double value
    cdef Py_ssize_t i, line, n_bytes = width * sizeof(floating)
    cdef Py_ssize_t n_lines = min(n_bytes // CACHE_LINE, <Py_ssize_t>FETCHED_LINES)
    for i in range(count):
        if i + 2 < count:
            for line in range(n_lines):
                fetch(<const char*>(rows + row_ids[i + 2] * width) + line * CACHE_LINE)
        query, row = queries + query_ids[i] * width, rows + row_ids[i] * width
        if formula == COSINE:
            if i == 0 or query_ids[i] != query_ids[i - 1]:
                normalise(query, width, unit_query)
            normalise(row, width, terms)
            value = sum_squared_gaps(unit_query, <const double*>terms, width, terms) / 2
            out[i] = 2 if value > 2 else value
        elif formula == INNER_PRODUCT:
            value = 0 - sum_products(query, row, width, terms)  # Negation would give -0.
            out[i] = value if fabs(value) < INFINITY else NAN
        else:
            value = sum_squared_gaps(query, row, width, terms)
            if not (is_safe(value) or are_equal(query, row, width)):
                value = NAN
            out[i] = sqrt(value) if formula == EUCLIDEAN else value


cdef inline bint is_safe(double total) noexcept nogil:
    return SMALLEST_SAFE_SUM <= total < INFINITY


cdef inline bint are_equal(const double* a, const floating* b, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        if a[j] != b[j]:
            return False
    return True


cdef inline void normalise(const floating* x, Py_ssize_t width, double* out) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        out[j] = <double>x[j] * <double>x[j]
    cdef double length = add_up(out, width)
    length = sqrt(length) if is_safe(length) else NAN
    for j in range(width):
        out[j] = x[j] / length


cdef inline double sum_squared_gaps(const double* a, const floating* b, Py_ssize_t width,
                                    double* terms) noexcept nogil:
    cdef Py_ssize_t j
    cdef double even = 0, odd = 0
    if width < 8:  # Too few to be worth writing out. The order is that of `add_up`.
        for j in range(0, width, 2):
            even += (a[j] - b[j]) * (a[j] - b[j])
            if j + 1 < width:
                odd += (a[j + 1] - b[j + 1]) * (a[j + 1] - b[j + 1])
        return even + odd
    for j in range(width):
        terms[j] = (a[j] - b[j]) * (a[j] - b[j])
    return add_up(terms, width)


cdef inline double sum_products(const double* a, const floating* b, Py_ssize_t width,
                                double* terms) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        terms[j] = a[j] * b[j]
    return add_up(terms, width)


cdef inline double add_up(const double* terms, Py_ssize_t count) noexcept nogil:
    """In the order of NumPy's einsum on x86-64, on which a distance's last bits depend."""
    cdef double even = 0, odd = 0
    while count >= 8:
        even = even + terms[6] + terms[4] + terms[2] + terms[0]
        odd = odd + terms[7] + terms[5] + terms[3] + terms[1]
        terms += 8
        count -= 8
    while count >= 2:
        even += terms[0]
        odd += terms[1]
        terms += 2
        count -= 2
    if count:
        even += terms[0]
    return even + odd
