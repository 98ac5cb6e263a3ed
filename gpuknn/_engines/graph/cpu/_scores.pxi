# Scores that put rows in the order of their distance from a query.
#
# A pair is summed in the rows' own type, in vector registers. If that sum overflowed, underflowed
# or cancelled, the pair is measured again with care, so data of any offset or scale is ranked.

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define GPUKNN_PREFETCH(address) __builtin_prefetch(address)
    #else
    #define GPUKNN_PREFETCH(address) ((void)(address))
    #endif
    """
    void prefetch "GPUKNN_PREFETCH"(const void* address) noexcept nogil


ctypedef fused real:
    float
    double

cdef enum:
    LANES = 16  # Separate sums, which the compiler can vectorise without reordering any.
    CACHE_LINE = 64
    MAX_FETCHED_LINES = 9  # The hardware follows a longer row by itself.

cdef enum Term:
    PRODUCT
    SQUARED_GAP

cdef enum Measure:
    EUCLIDEAN
    COSINE
    INNER_PRODUCT

cdef dict MEASURES = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": EUCLIDEAN,
    "cosine": COSINE,
    "inner_product": INNER_PRODUCT,
}


cdef inline real term(Term kind, real x, real q) noexcept nogil:
    return x * q if kind == PRODUCT else (x - q) * (x - q)


cdef inline double add_terms(
    Term kind, real factor, const real* x, const real* q, Py_ssize_t width
) noexcept nogil:
    """Sum the terms of ``factor * x`` and ``q``."""
    cdef real[LANES] sums
    cdef real total = 0
    cdef Py_ssize_t lane, _
    for lane in range(LANES):
        sums[lane] = 0
    for _ in range(width // LANES):
        for lane in range(LANES):
            sums[lane] += term(kind, factor * x[lane], q[lane])
        x += LANES
        q += LANES
    for lane in range(width % LANES):
        total += term(kind, factor * x[lane], q[lane])
    for lane in range(LANES // 4):
        total += (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12])
    return total


cdef inline bint is_safe(double total, const real* x) noexcept nogil:
    """Whether a sum in the type of ``x`` neither overflowed nor lost terms to underflow."""
    return (1e-28 if sizeof(real) == sizeof(float) else 1e-270) < fabs(total) < INFINITY


cdef double normalise(double* x, Py_ssize_t width) noexcept nogil:
    """Scale a vector to length 1, unless it is zero or infinite, and return its former length."""
    cdef double largest = 0, length
    cdef Py_ssize_t j
    for j in range(width):
        largest = max(largest, fabs(x[j]))
    if largest == 0 or largest == INFINITY:
        return largest
    for j in range(width):
        x[j] /= largest
    length = sqrt(add_terms[double](PRODUCT, 1, x, x, width))
    for j in range(width):
        x[j] /= length
    return largest * length


@cython.final
cdef class Scorer:
    """Scores the rows of one array against one query at a time."""

    cdef object owner
    cdef const char* data
    cdef Py_ssize_t n_rows, width, row_bytes, fetched_lines
    cdef bint is_double, has_direction
    cdef Measure measure
    cdef vector[double] query, scratch
    cdef vector[float] rounded_query

    def __cinit__(self, vectors, str metric):
        cdef const float[:, ::1] singles
        cdef const double[:, ::1] doubles
        self.is_double = vectors.itemsize == sizeof(double)
        if self.is_double:
            self.owner = doubles = vectors
            self.data = <const char*>&doubles[0, 0]
        else:
            self.owner = singles = vectors
            self.data = <const char*>&singles[0, 0]
        self.n_rows, self.width = vectors.shape
        self.row_bytes = self.width * vectors.itemsize
        self.fetched_lines = min(self.row_bytes // CACHE_LINE + 1, <Py_ssize_t>MAX_FETCHED_LINES)
        self.measure = MEASURES[metric]
        self.query.resize(self.width)
        self.scratch.resize(self.width)
        self.rounded_query.resize(self.width)

    cdef void aim(self, const double* query) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.width):
            self.query[j] = query[j]
        if self.measure != EUCLIDEAN:
            self.has_direction = normalise(self.query.data(), self.width) > 0
        for j in range(self.width):
            self.rounded_query[j] = <float>self.query[j]

    cdef void fetch(self, int row) noexcept nogil:
        cdef Py_ssize_t line
        for line in range(self.fetched_lines):
            prefetch(self.data + row * self.row_bytes + line * CACHE_LINE)

    cdef double score(self, int row) noexcept nogil:
        """Never NaN, which would break the order that the heaps rely on."""
        cdef const char* x = self.data + row * self.row_bytes
        cdef double score
        if self.measure != EUCLIDEAN and not self.has_direction:
            return 0
        if self.is_double:
            score = score_quickly(self, <const double*>x, self.query.data())
        else:
            score = score_quickly(self, <const float*>x, self.rounded_query.data())
        return INFINITY if isnan(score) else score


cdef inline double score_quickly(Scorer scorer, const real* x, const real* q) noexcept nogil:
    cdef double total
    if scorer.measure == EUCLIDEAN:
        total = add_terms(SQUARED_GAP, <real>1, x, q, scorer.width)
        if is_safe(total, x):
            return sqrt(total)  # The square of a float64 distance may be out of range.
    elif scorer.measure == INNER_PRODUCT:
        total = add_terms(PRODUCT, <real>1, x, q, scorer.width)
        if is_safe(total, x):
            return -total
    else:
        total = add_terms(PRODUCT, <real>1, x, x, scorer.width)
        if is_safe(total, x):
            total = add_terms(SQUARED_GAP, <real>(1 / sqrt(total)), x, q, scorer.width)
            # Rounding two unit vectors to float32 blurs a smaller gap.
            if sizeof(real) == sizeof(double) or total > 1e-8:
                return total
    return score_carefully(scorer, x)


cdef double score_carefully(Scorer scorer, const real* row) noexcept nogil:
    cdef double* x = scorer.scratch.data()
    cdef const double* q = scorer.query.data()
    cdef double length, cosine
    cdef Py_ssize_t j
    for j in range(scorer.width):
        x[j] = row[j] - q[j] if scorer.measure == EUCLIDEAN else row[j]
    length = normalise(x, scorer.width)
    if scorer.measure == EUCLIDEAN:
        return length
    if scorer.measure == COSINE:
        return add_terms[double](SQUARED_GAP, 1, x, q, scorer.width) if length else 2
    cosine = add_terms[double](PRODUCT, 1, x, q, scorer.width)
    return -length * cosine if cosine else 0
