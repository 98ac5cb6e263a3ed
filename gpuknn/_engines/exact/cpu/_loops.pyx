# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The passes of an exact search that NumPy would make several of. They release the GIL."""

from cython cimport floating
from libc.math cimport INFINITY, fabsf
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint16_t, uint32_t
from libcpp.algorithm cimport nth_element, sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

include "../../../_core/device/cpu/_wide.pxi"

cdef extern from *:
    """
    #if defined(_MSC_VER)
    #include <intrin.h>
    static inline int lowest_bit(unsigned word) {
        unsigned long place;
        _BitScanForward(&place, word);
        return (int)place;
    }
    #else
    #define lowest_bit __builtin_ctz
    #endif
    """
    int lowest_bit(uint32_t word) noexcept nogil

cdef enum:
    RUN = 32  # Scores that are tested together, in vector registers, for whether any passes.
    N_LANES = 32  # Points that a sweep tests together. Each sets a bit in its lane's own word.
    N_BITS = 32

LANES, WORD_BITS, PANEL_ROWS = N_LANES, N_BITS, N_LANES * N_BITS


def list_minima(const floating[:, ::1] scores, const floating[::1] margins, Py_ssize_t k,
                floating[:, ::1] best):
    cdef Py_ssize_t n_queries = scores.shape[0], width = scores.shape[1]
    cdef Py_ssize_t n_groups = min(best.shape[1] - k, width), longest = 0, count, query, j
    if best.shape[0] != n_queries or margins.shape[0] != n_queries or not 0 < k < best.shape[1]:
        raise ValueError("The shapes do not agree.")
    cdef floating* minima
    cdef floating value, last
    with nogil:
        for query in range(n_queries):
            minima, last, count = &best[query, k], best[query, k - 1], 0
            fold(&scores[query, 0], width, minima, n_groups)
            for j in range(n_groups):
                value = minima[j] + margins[query]
                minima[count] = value
                count += value < last
            for j in range(count, n_groups):
                minima[j] = INFINITY
            longest = max(longest, count)
    return longest


cdef wide_void fold(const floating* scores, Py_ssize_t count, floating* minima,
                    Py_ssize_t n_groups) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n_groups):
        minima[j] = INFINITY
    while count > 0:
        for j in range(min(n_groups, count)):
            minima[j] = scores[j] if scores[j] < minima[j] else minima[j]
        scores += n_groups
        count -= n_groups


def find_passing(const floating[:, ::1] scores, const floating[::1] limits, Py_ssize_t query,
                 uint16_t[::1] queries, int64_t[::1] columns, floating[::1] values):
    cdef Py_ssize_t width = scores.shape[1], room = columns.shape[0], count = 0, n_found, j
    if limits.shape[0] != scores.shape[0] or not 0 <= query <= scores.shape[0] <= 1 << 16:
        raise ValueError("The shapes do not agree.")
    if queries.shape[0] != room or values.shape[0] != room or room < width:
        raise ValueError("There is no room for one query's pairs.")
    with nogil:
        while query < scores.shape[0] and count + width <= room:
            sift(&scores[query, 0], width, limits[query], &columns[count], &n_found)
            for j in range(count, count + n_found):
                queries[j], values[j] = <uint16_t>query, scores[query, columns[j]]
            count += n_found
            query += 1
    return query, count


cdef wide_void sift(const floating* scores, Py_ssize_t width, floating limit, int64_t* found,
                    Py_ssize_t* n_found) noexcept nogil:
    cdef Py_ssize_t start = 0, count = 0, stop, j
    cdef int n_beyond
    while start < width:
        stop, n_beyond = min(start + RUN, width), 0
        if stop - start == RUN:
            for j in range(RUN):
                n_beyond += scores[start + j] > limit
        if n_beyond < RUN:
            for j in range(start, stop):
                found[count] = j
                count += not scores[j] > limit
        start = stop
    n_found[0] = count


def sweep(const float[:, :, :, ::1] panels, Py_ssize_t n_points, const float[:, ::1] queries,
          double power, float limit, int64_t[::1] counts, int64_t[::1] rows):
    cdef Py_ssize_t n_panels = panels.shape[0], width = panels.shape[2], query = 0, count = 0, i
    if panels.shape[1] != N_BITS or panels.shape[3] != N_LANES or queries.shape[1] != width:
        raise ValueError("The shapes do not agree.")
    if counts.shape[0] != queries.shape[0] or not 0 < n_points <= rows.shape[0]:
        raise ValueError("There is no room for one query's pairs.")
    cdef vector[uint32_t] words = vector[uint32_t](n_panels * N_LANES)
    cdef vector[int64_t] places = vector[int64_t](n_panels * N_LANES)
    with nogil:
        while query < queries.shape[0] and count + n_points <= rows.shape[0]:
            for i in range(n_panels):
                mark(&panels[i, 0, 0, 0], width, &queries[query, 0], power, limit,
                     &words[i * N_LANES])
            counts[query] = list_bits(words.data(), words.size(), n_points, places.data(),
                                      &rows[count])
            count += counts[query]
            query += 1
    return query, count


cdef wide_void mark(const float* panel, Py_ssize_t width, const float* query, double power,
                    float limit, uint32_t* words) noexcept nogil:
    if power == 1:
        mark_by(panel, width, query, 1, limit, words)
    elif power == 2:
        mark_by(panel, width, query, 2, limit, words)
    else:
        mark_by(panel, width, query, 0, limit, words)


cdef inline void mark_by(const float* panel, Py_ssize_t width, const float* query, int power,
                         float limit, uint32_t* words) noexcept nogil:
    """The ``power`` is a constant where this is inlined. Zero stands for the largest gap."""
    cdef float[N_LANES] totals
    cdef uint32_t[N_LANES] marks
    cdef float gap
    cdef Py_ssize_t bit, feature, j
    for j in range(N_LANES):
        marks[j] = 0
    for bit in range(N_BITS):
        for j in range(N_LANES):
            gap = panel[j] - query[0]
            totals[j] = gap * gap if power == 2 else fabsf(gap)
        panel += N_LANES
        for feature in range(1, width):
            for j in range(N_LANES):
                gap = panel[j] - query[feature]
                gap = gap * gap if power == 2 else fabsf(gap)
                totals[j] = totals[j] + gap if power else (gap if gap > totals[j] else totals[j])
            panel += N_LANES
        for j in range(N_LANES):
            marks[j] |= (<uint32_t>1 << bit) & -<uint32_t>(totals[j] <= limit)
    for j in range(N_LANES):
        words[j] = marks[j]


cdef Py_ssize_t list_bits(const uint32_t* words, Py_ssize_t n_words, Py_ssize_t n_bits,
                          int64_t* places, int64_t* found) noexcept nogil:
    """Empty words are first passed over without a branch, which would often be mispredicted."""
    cdef Py_ssize_t n_places = 0, count = 0, i
    cdef int64_t bit
    cdef uint32_t word
    for i in range(n_words):
        places[n_places] = i
        n_places += words[i] != 0
    for i in range(n_places):
        word = words[places[i]]
        while word:
            bit = places[i] * N_BITS + lowest_bit(word)
            if bit >= n_bits:
                return count
            found[count] = bit
            count += 1
            word &= word - 1
    return count


def sort_pairs(uint16_t[::1] queries, int64_t[::1] rows, floating[::1] values, Py_ssize_t k):
    cdef Py_ssize_t count = queries.shape[0], n_kept = 0, start = 0, stop, query, i
    if rows.shape[0] != count or values.shape[0] != count or k < 0:
        raise ValueError("The shapes do not agree.")
    cdef vector[Py_ssize_t] ends
    cdef vector[pair[floating, int64_t]] grouped
    cdef pair[floating, int64_t]* entries
    cdef uint16_t last = 0
    with nogil:
        for i in range(count):
            last = max(last, queries[i])
        ends.resize(last + 2)
        grouped.resize(count)
        entries = grouped.data()
        for i in range(count):
            ends[queries[i] + 1] += 1
        for query in range(last):
            ends[query + 1] += ends[query]
        for i in range(count):
            if values[i] != values[i]:
                raise ValueError("NaN has no place in the order.")
            entries[ends[queries[i]]] = pair[floating, int64_t](values[i], rows[i])
            ends[queries[i]] += 1
        for query in range(last + 1):
            stop = start + min(k, ends[query] - start)
            nth_element(entries + start, entries + stop, entries + ends[query])
            sort(entries + start, entries + stop)
            for i in range(start, stop):
                queries[n_kept] = <uint16_t>query
                rows[n_kept], values[n_kept] = entries[i].second, entries[i].first
                n_kept += 1
            start = ends[query]
    return n_kept


def multiply_bytes(const int8_t[:, ::1] rows, const int16_t[::1] query, double[::1] out):
    if query.shape[0] != rows.shape[1] or out.shape[0] != rows.shape[0]:
        raise ValueError("The shapes do not agree.")
    with nogil:
        multiply(&rows[0, 0], rows.shape[0], rows.shape[1], &query[0], &out[0])


cdef wide_void multiply(const int8_t* rows, Py_ssize_t n_rows, Py_ssize_t width,
                        const int16_t* query, double* out) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef int32_t total
    for i in range(n_rows):
        total = 0
        for j in range(width):
            total += <int16_t>rows[j] * query[j]
        out[i] = total
        rows += width
