# Scores that put rows in the order of their distance from a query.
#
# A pair is summed in the rows' own type, in vector registers. If that sum overflowed, underflowed
# or cancelled, the pair is measured again with care, so data of any offset or scale is ranked.
# A row of a narrower type is first widened to float32, which holds it exactly.

from libc.stdint cimport int8_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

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
    HAMMING

cdef enum Stored:
    FLOAT64
    FLOAT32
    FLOAT16
    BFLOAT16
    INT8
    UINT8

cdef dict MEASURES = {
    "euclidean": EUCLIDEAN,
    "sqeuclidean": EUCLIDEAN,
    "cosine": COSINE,
    "inner_product": INNER_PRODUCT,
    "bitwise_hamming": HAMMING,
}

cdef dict STORED = {
    "float64": FLOAT64,
    "float32": FLOAT32,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "int8": INT8,
    "uint8": UINT8,
}


cdef inline float as_float(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, sizeof(float))
    return value


cdef inline float from_half(uint32_t bits) noexcept nogil:
    """Widen a finite float16 with no branch. The second term is the smaller just if subnormal."""
    cdef float size = as_float(((bits & 0x7FFFu) << 13) + (112u << 23))
    cdef float small = size + size - as_float(113u << 23)
    return (small if small < size else size) * as_float((bits & 0x8000u) << 16 | 127u << 23)


cdef const float* widened(Stored kind, const char* x, float* out, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    if kind == FLOAT32:
        return <const float*>x
    if kind == FLOAT16:
        for j in range(width):
            out[j] = from_half((<const uint16_t*>x)[j])
    elif kind == BFLOAT16:
        for j in range(width):
            out[j] = as_float(<uint32_t>(<const uint16_t*>x)[j] << 16)
    elif kind == INT8:
        for j in range(width):
            out[j] = (<const int8_t*>x)[j]
    else:
        for j in range(width):
            out[j] = (<const uint8_t*>x)[j]
    return out


cdef inline uint64_t count_ones(uint64_t bits) noexcept nogil:
    bits -= bits >> 1 & 0x5555555555555555ULL
    bits = (bits & 0x3333333333333333ULL) + (bits >> 2 & 0x3333333333333333ULL)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0FULL) * 0x0101010101010101ULL >> 56


cdef inline uint64_t bits_apart(const uint8_t* x, const uint8_t* q, Py_ssize_t size) noexcept nogil:
    cdef uint64_t total = 0, ours, theirs, rest = 0
    cdef Py_ssize_t j
    for j in range(size // 8):
        memcpy(&ours, x + 8 * j, 8)
        memcpy(&theirs, q + 8 * j, 8)
        total += count_ones(ours ^ theirs)
    for j in range(size - size % 8, size):
        rest = rest << 8 | (x[j] ^ q[j])
    return total + count_ones(rest)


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
    cdef bint has_direction
    cdef Stored stored
    cdef Measure measure
    cdef vector[double] query, scratch
    cdef vector[float] rounded_query, row
    cdef vector[uint8_t] query_bytes

    def __cinit__(self, vectors, str metric):
        cdef const uint8_t[:, ::1] raw = vectors.view("uint8")
        self.owner, self.stored = raw, STORED[vectors.dtype.name]
        self.data = <const char*>&raw[0, 0]
        self.n_rows, self.width = vectors.shape
        self.row_bytes = self.width * vectors.itemsize
        self.fetched_lines = min(self.row_bytes // CACHE_LINE + 1, <Py_ssize_t>MAX_FETCHED_LINES)
        self.measure = MEASURES[metric]
        self.query.resize(self.width)
        self.scratch.resize(self.width)
        self.rounded_query.resize(self.width)
        self.row.resize(self.width)
        self.query_bytes.resize(self.width)

    cdef void aim(self, const double* query) noexcept nogil:
        cdef Py_ssize_t j
        if self.measure == HAMMING:
            for j in range(self.width):
                self.query_bytes[j] = <uint8_t>query[j]
            return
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
        cdef const float* singles
        cdef double score
        if self.measure == HAMMING:
            return bits_apart(<const uint8_t*>x, self.query_bytes.data(), self.width)
        if self.measure != EUCLIDEAN and not self.has_direction:
            return 0
        if self.stored == FLOAT64:
            score = score_quickly(self, <const double*>x, self.query.data())
        else:
            singles = widened(self.stored, x, self.row.data(), self.width)
            score = score_quickly(self, singles, self.rounded_query.data())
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
