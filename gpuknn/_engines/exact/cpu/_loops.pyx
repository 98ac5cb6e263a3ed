# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The passes of an exact search that NumPy would make several of. They release the GIL."""

from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint16_t
from libcpp.algorithm cimport nth_element, sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

include "../../../_core/device/cpu/_wide.pxi"

cdef enum:
    RUN = 32  # Scores that are tested together, in vector registers, for whether any passes.


def group_minima(const floating[:, ::1] scores, floating[:, ::1] out):
    cdef Py_ssize_t query
    if out.shape[0] != scores.shape[0] or out.shape[1] == 0:
        raise ValueError("The shapes do not agree.")
    with nogil:
        for query in range(scores.shape[0]):
            fold(&scores[query, 0], scores.shape[1], &out[query, 0], out.shape[1])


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
