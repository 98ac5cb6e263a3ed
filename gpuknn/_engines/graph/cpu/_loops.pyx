# cython: language_level=3, wraparound=False, cdivision=True, show_performance_hints=False
# distutils: language = c++
"""The loops over a graph, which NumPy cannot express. They release the GIL, and share no state.

Indexing is bounds-checked, and a row number is checked by `Visited` before it becomes an address.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, fabs, isnan, sqrt
from libcpp.algorithm cimport nth_element, pop_heap, push_heap, sort_heap
from libcpp.utility cimport pair
from libcpp.vector cimport vector

include "_scores.pxi"

ctypedef pair[double, int] Scored

cdef enum:
    MIN_ENTRIES = 128  # Fewer say little of a query's contrast.
    START_PLACE = 21


@cython.final
cdef class Visited:
    """A set of row numbers that remembers their order, and is emptied in time with its size."""

    cdef vector[unsigned int] bits
    cdef vector[int] rows
    cdef Py_ssize_t n_rows

    def __cinit__(self, Py_ssize_t n_rows):
        self.n_rows = n_rows
        self.bits.resize(n_rows // 32 + 1)

    cdef inline int add(self, int row) except -1 nogil:
        if not 0 <= row < self.n_rows:
            raise_out_of_range(row, self.n_rows)
        cdef unsigned int bit = 1u << (row & 31)
        if not self.bits[row >> 5] & bit:
            self.bits[row >> 5] |= bit
            self.rows.push_back(row)
        return 0

    cdef int add_all(self, const int* rows, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(count):
            self.add(rows[i])
        return 0

    cdef void clear(self) noexcept nogil:
        cdef int row
        for row in self.rows:
            self.bits[row >> 5] = 0
        self.rows.clear()


cdef int raise_out_of_range(int row, Py_ssize_t n_rows) except -1 with gil:
    raise IndexError(f"Row {row} is out of range for a graph of {n_rows} rows.")


@cython.final
cdef class Beam:
    """Keeps the best ``min_size`` rows, by (score, row), of those that it is led to.

    With a margin, it keeps up to ``capacity`` while they are within that: see Graph.attempt.
    """

    cdef Scorer scorer
    cdef Visited visited
    cdef size_t min_size, capacity, n_scored, k, head_size
    cdef double share, min_contrast, max_contrast, unit, limit
    cdef double start_score  # That of the entry at START_PLACE, or 0.
    cdef vector[Scored] starts
    cdef const unsigned char* allowed
    cdef vector[Scored] nearest  # The best k allowed rows, in a heap with the worst on top.
    cdef vector[Scored] leading  # Likewise, down to the anchor.
    cdef vector[Scored] head  # Likewise, the best head_size rows, if only those are followed.
    cdef vector[Scored] best  # A heap with the worst on top.
    cdef vector[Scored] unfollowed  # Negated, so a heap with the best on top.

    def __cinit__(self, vectors, str metric, Py_ssize_t capacity):
        if capacity < 1:
            raise ValueError(f"A beam must keep at least one row, not {capacity}.")
        self.scorer = Scorer(vectors, metric)
        self.visited = Visited(self.scorer.n_rows)
        self.min_size = self.capacity = capacity

    cdef void start(self, const double* query) noexcept nogil:
        self.scorer.aim(query)
        self.best.clear()
        self.nearest.clear()
        self.leading.clear()
        self.head.clear()
        self.limit, self.start_score = INFINITY, 0
        self.unfollowed.clear()
        self.visited.clear()
        self.n_scored = 0

    cdef int hide(self, int row) except -1 nogil:
        """Make a row count as scored. This must come straight after `start`."""
        self.visited.add(row)
        self.n_scored = 1
        return 0

    cdef int score_new_rows(self) except -1 nogil:
        cdef const int* rows = self.visited.rows.data()
        cdef size_t i, end = self.visited.rows.size(), ahead = 4
        for i in range(self.n_scored, min(self.n_scored + ahead, end)):
            self.scorer.fetch(rows[i])
        for i in range(self.n_scored, end):
            if i + ahead < end:
                self.scorer.fetch(rows[i + ahead])
            self.offer(Scored(self.scorer.score(rows[i]), rows[i]))
        self.n_scored = end
        return 0

    cdef int score_entries(self) except -1 nogil:
        """As `score_new_rows`, for a search with a margin whose first rows those are."""
        cdef const int* rows = self.visited.rows.data()
        cdef size_t i
        self.starts.clear()
        for i in range(self.n_scored, self.visited.rows.size()):
            self.starts.push_back(Scored(self.scorer.score(rows[i]), rows[i]))
        self.n_scored = self.visited.rows.size()
        nth_element(self.starts.begin(), self.starts.begin() + <int>START_PLACE, self.starts.end())
        self.start_score = self.starts[START_PLACE].first
        for i in range(self.starts.size()):
            self.offer(self.starts[i])
        return 0

    cdef inline int offer(self, Scored item) except -1 nogil:
        if self.has_no_room_for(item) and self.best.front() < item:
            return 0
        push(self.best, item)
        push(self.unfollowed, negated(item))
        if self.head_size:
            push(self.head, item)
            if self.head.size() > self.head_size:
                pop(self.head)
        if self.k and (self.allowed == NULL or self.allowed[item.second]):
            self.lower_limit(item)
        while self.best.size() > self.capacity or (
            self.best.size() > self.min_size and not self.is_wanted(self.best.front())
        ):
            pop(self.best)
        return 0

    cdef inline bint has_no_room_for(self, Scored item) noexcept nogil:
        if self.best.size() < self.min_size:
            return False
        return self.best.size() == self.capacity or not self.is_wanted(item)

    cdef inline bint is_wanted(self, Scored item) noexcept nogil:
        """Whether a row is within the margin, or is one of the k that this is measured from."""
        return item.first < self.limit or self.nearest.size() < self.k or (
            not self.nearest.front() < item
        )

    cdef int lower_limit(self, Scored item) except -1 nogil:
        push(self.nearest, item)
        push(self.leading, item)
        if self.leading.size() > min(max(self.k // 4, <size_t>2) + 1, self.k):
            pop(self.leading)
        if self.nearest.size() > self.k:
            pop(self.nearest)
        if self.nearest.size() < self.k:
            return 0
        cdef double first = self.leading.front().first, kth = self.nearest.front().first, ratio
        cdef double share = self.share
        if 0 < self.start_score < INFINITY and self.scorer.measure != INNER_PRODUCT:
            ratio = kth / self.start_score
            ratio = ratio * ratio if self.scorer.measure == EUCLIDEAN else ratio
            ratio = min(max(ratio, self.min_contrast), self.max_contrast) / self.max_contrast
            share *= ratio * ratio * ratio
        if self.scorer.measure == EUCLIDEAN:
            ratio = first / kth if kth > 0 else 1
            self.limit = kth * sqrt((ratio * ratio + 1 + share) / 2)
        elif self.scorer.measure != INNER_PRODUCT:
            self.limit = (first + kth + share * kth) / 2
        else:
            self.limit = first / 2 + kth / 2 + share * self.unit / 2
        return 0

    cdef inline bint is_outgrown(self) noexcept nogil:
        return self.min_size < self.capacity == self.best.size() < <size_t>self.scorer.n_rows

    cdef int next_to_follow(self) noexcept nogil:
        """Return the best row in hand that has not been returned yet, or -1."""
        if self.unfollowed.empty() or self.best.front() < negated(self.unfollowed.front()):
            return -1
        if self.head_size and self.best.size() == self.capacity:
            if self.head.front() < negated(self.unfollowed.front()):
                return -1
        return -pop(self.unfollowed).second

    cdef void finish(self, int* out, size_t count) noexcept nogil:
        cdef size_t i
        sort_heap(self.best.begin(), self.best.end())
        for i in range(count):
            out[i] = self.best[i].second if i < self.best.size() else -1


cdef inline Scored negated(Scored item) noexcept nogil:
    item.first, item.second = -item.first, -item.second
    return item


cdef inline int push(vector[Scored]& heap, Scored item) except -1 nogil:
    heap.push_back(item)
    push_heap(heap.begin(), heap.end())
    return 0


cdef inline Scored pop(vector[Scored]& heap) noexcept nogil:
    cdef Scored top = heap.front()
    pop_heap(heap.begin(), heap.end())
    heap.pop_back()
    return top


cdef inline int follow(Visited visited, const int[:, ::1] edges, Py_ssize_t row) except -1 nogil:
    return visited.add_all(&edges[row, 0], edges.shape[1]) if edges.shape[1] else 0


def beam_search(
    vectors,
    str metric,
    const int[:, ::1] edges,
    const int[::1] entries,
    const double[:, ::1] queries,
    const int[::1] hidden,
    Py_ssize_t itopk_size,
    Py_ssize_t search_width,
    int[:, ::1] out,
    margin=None,
    const unsigned char[::1] allowed=None,
    int[::1] sizes=None,
    const double[::1] units=None,
    const int[::1] starts=None,
    size_t head_size=0,
):
    cdef Beam beam = beam_for(vectors, metric, itopk_size, queries)
    cdef Py_ssize_t i, n_followed
    cdef size_t n_steps
    cdef int row
    beam.head_size = head_size
    if margin is not None:
        beam.share, beam.k, beam.capacity, beam.min_contrast, beam.max_contrast = margin
        if not 1 <= beam.k <= beam.min_size <= beam.capacity:
            raise ValueError(f"The margin {margin} does not suit a beam of {itopk_size} rows.")
    if allowed is not None:
        if allowed.shape[0] != beam.scorer.n_rows:
            raise ValueError(f"The mask has {allowed.shape[0]} rows, not {beam.scorer.n_rows}.")
        beam.allowed = &allowed[0]
    with nogil:
        for i in range(queries.shape[0]):
            beam.start(&queries[i, 0])
            if units is not None:
                beam.unit = units[i]
            if hidden is not None and hidden[i] != -1:
                beam.hide(hidden[i])
            if starts is not None:
                beam.visited.add(starts[i])
            elif entries.shape[0]:
                beam.visited.add_all(&entries[0], entries.shape[0])
            if beam.k and beam.visited.rows.size() - beam.n_scored >= MIN_ENTRIES:
                beam.score_entries()
            n_followed, n_steps = 1, 0
            while n_followed:
                beam.score_new_rows()
                n_steps += n_followed
                if beam.is_outgrown() and 4 * n_steps > beam.capacity:
                    break
                n_followed = 0
                while n_followed < search_width:
                    row = beam.next_to_follow()
                    if row < 0:
                        break
                    follow(beam.visited, edges, row)
                    n_followed += 1
            if sizes is not None:
                sizes[i] = beam.best.size()
            beam.finish(&out[i, 0], out.shape[1])


def rank(
    vectors,
    str metric,
    const int[:, ::1] candidates,
    const double[:, ::1] queries,
    const int[::1] hidden not None,
    int[:, ::1] out,
):
    cdef Beam beam = beam_for(vectors, metric, out.shape[1], queries)
    cdef Py_ssize_t i
    with nogil:
        for i in range(queries.shape[0]):
            beam.start(&queries[i, 0])
            beam.hide(hidden[i])
            follow(beam.visited, candidates, i)
            beam.score_new_rows()
            beam.finish(&out[i, 0], out.shape[1])


cdef Beam beam_for(vectors, str metric, Py_ssize_t capacity, const double[:, ::1] queries):
    if queries.shape[1] != vectors.shape[1]:
        raise ValueError(f"The queries are {queries.shape[1]} wide, the rows {vectors.shape[1]}.")
    return Beam(vectors, metric, capacity)


def reach(const int[:, ::1] edges, const int[::1] entries, unsigned char[::1] out):
    cdef Visited visited = Visited(edges.shape[0])
    cdef size_t i = 0
    with nogil:
        if entries.shape[0]:
            visited.add_all(&entries[0], entries.shape[0])
        while i < visited.rows.size():
            out[visited.rows[i]] = True
            follow(visited, edges, visited.rows[i])
            i += 1
            if i % 65536 == 0:  # The other loops are cut into short tasks instead.
                with gil:
                    PyErr_CheckSignals()


def count_detours(const int[:, ::1] neighbors, Py_ssize_t first, uint16_t[:, ::1] out):
    cdef Py_ssize_t n_rows = neighbors.shape[0], width = neighbors.shape[1], i, j, via
    cdef vector[uint16_t] places = vector[uint16_t](n_rows)  # Among this row's edges, or 0.
    cdef const int* edges
    cdef const int* onward
    cdef uint16_t* detours
    cdef uint16_t place
    if not out.shape[1] == width < 2**16:
        raise ValueError(f"Cannot count {out.shape[1]} detours in lists of {width}.")
    with nogil:
        for i in range(out.shape[0]):
            edges, detours = checked_edges(neighbors, first + i), &out[i, 0]
            for j in range(width):
                places[edges[j]], detours[j] = <uint16_t>j, 0
            for via in range(width - 1):
                onward = checked_edges(neighbors, edges[via])
                for j in range(width):
                    place = places[onward[j]]
                    if place > via:
                        detours[place] += 1
            for j in range(width):
                places[edges[j]] = 0


cdef inline const int* checked_edges(const int[:, ::1] graph, Py_ssize_t row) except NULL nogil:
    cdef const int* edges = &graph[row, 0]
    cdef unsigned int largest = 0
    cdef Py_ssize_t j
    for j in range(graph.shape[1]):
        largest = max(largest, <unsigned int>edges[j])
    if largest > INT_MAX or largest >= graph.shape[0]:
        raise_out_of_range(<int>largest, graph.shape[0])
    return edges
