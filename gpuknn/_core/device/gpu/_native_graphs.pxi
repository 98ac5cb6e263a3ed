# The part of _native.pyx that wraps cuda/api_graphs.h.

cdef extern from "graph/api.h" namespace "gpuknn" nogil:
    ctypedef int CopyKind "gpuknn::CopyKind"

    cdef struct Edges:
        int* data
        int count, degree

    cdef struct WalkedCopy:
        CopyKind kind
        Quantiser quantiser
        char* data

    cdef struct BeamPlan:
        int itopk_size, n_candidates, search_width, blocks, threads, visited_bits, finish_threads
        int min_allowed, capacity, max_width, widening
        CoarsePlan coarse

    cdef struct GraphSearch:
        WalkedCopy copy
        Edges edges
        const int* entries
        Matrix entry_points, vectors, queries
        const int* hidden
        const bool* allowed
        Answers answers
        Margin margin

    void c_put_lines "gpuknn::put_lines"(Edges, const int*, Edges, Stream) except +
    void c_keep_neighbors "gpuknn::keep_neighbors"(
        Edges, const int*, const int64_t*, int, Stream) except +
    void c_splice_lines "gpuknn::splice_lines"(Edges, const int*, Edges, int, Stream) except +
    int c_mark_reachable "gpuknn::mark_reachable"(Edges, int, int*, int*, Stream) except +
    size_t c_descend_bytes "gpuknn::descend_bytes"(Edges)
    void c_descend "gpuknn::descend"(Matrix, Metric, Edges, Edges, void*, Stream) except +
    size_t c_prune_graph_bytes "gpuknn::prune_graph_bytes"(Edges, int)
    void c_prune_graph "gpuknn::prune_graph"(Edges, Edges, void*, Stream) except +
    void c_extend_graph "gpuknn::extend_graph"(
        Matrix, Metric, Edges, Edges, Edges, void*, Stream) except +
    int c_copy_row_bytes "gpuknn::copy_row_bytes"(WalkedCopy)
    void c_write_copy "gpuknn::write_copy"(WalkedCopy, Matrix, const float*, Codes, Stream) except +
    size_t c_search_graph_bytes "gpuknn::search_graph_bytes"(GraphSearch, BeamPlan)
    void c_search_graph "gpuknn::search_graph"(
        GraphSearch, BeamPlan, void*, Status*, Stream) except +


cdef Edges as_edges(view) except *:
    data, count, degree = view
    return Edges(<int*>address(data), count, degree)


cdef WalkedCopy as_copy(view) except *:
    kind, quantiser, data = view
    return WalkedCopy(<CopyKind><int>kind, as_quantiser(quantiser), <char*>address(data))


def put_lines(target, uintptr_t rows, values, uintptr_t stream):
    cdef Edges c_target = as_edges(target), c_values = as_edges(values)
    with nogil:
        c_put_lines(c_target, <int*>rows, c_values, address(stream))


def keep_neighbors(target, uintptr_t rows, uintptr_t found, int count, uintptr_t stream):
    cdef Edges c_target = as_edges(target)
    with nogil:
        c_keep_neighbors(c_target, <int*>rows, <int64_t*>found, count, address(stream))


def splice_lines(target, uintptr_t members, lines, int n_kept, uintptr_t stream):
    cdef Edges c_target = as_edges(target), c_lines = as_edges(lines)
    with nogil:
        c_splice_lines(c_target, <int*>members, c_lines, n_kept, address(stream))


def mark_reachable(edges, int n_entries, uintptr_t queue, uintptr_t reached, uintptr_t stream):
    cdef Edges c_edges = as_edges(edges)
    with nogil:
        count = c_mark_reachable(c_edges, n_entries, <int*>queue, <int*>reached, address(stream))
    return count


def descend_bytes(source):
    return c_descend_bytes(as_edges(source))


def descend(vectors, int metric, source, target, uintptr_t workspace, uintptr_t stream):
    cdef Matrix c_vectors = as_matrix(vectors)
    cdef Edges c_source = as_edges(source), c_target = as_edges(target)
    with nogil:
        c_descend(c_vectors, <Metric>metric, c_source, c_target, address(workspace),
                  address(stream))


def prune_graph_bytes(target, int n_old):
    return c_prune_graph_bytes(as_edges(target), n_old)


def prune_graph(source, target, uintptr_t workspace, uintptr_t stream):
    cdef Edges c_source = as_edges(source), c_target = as_edges(target)
    with nogil:
        c_prune_graph(c_source, c_target, address(workspace), address(stream))


def extend_graph(vectors, int metric, old, source, target, uintptr_t workspace, uintptr_t stream):
    cdef Matrix c_vectors = as_matrix(vectors)
    cdef Edges c_old = as_edges(old), c_source = as_edges(source), c_target = as_edges(target)
    with nogil:
        c_extend_graph(c_vectors, <Metric>metric, c_old, c_source, c_target, address(workspace),
                       address(stream))


def copy_row_bytes(copy):
    return c_copy_row_bytes(as_copy(copy))


def write_copy(copy, rows, uintptr_t points, codes, uintptr_t stream):
    cdef WalkedCopy c_copy = as_copy(copy)
    cdef Matrix c_rows = as_matrix(rows)
    cdef Codes c_codes = as_codes(codes)
    with nogil:
        c_write_copy(c_copy, c_rows, <float*>points, c_codes, address(stream))


cdef class CompiledBeamPlan:
    """A BeamPlan as its struct."""

    cdef BeamPlan c

    def __init__(self, plan):
        cdef BeamPlan* c = &self.c
        c.itopk_size, c.n_candidates = plan.itopk_size, plan.n_candidates
        c.search_width, c.blocks, c.threads = plan.search_width, plan.blocks, plan.threads
        c.visited_bits, c.finish_threads = plan.visited_bits, plan.finish_threads
        c.min_allowed, c.capacity = plan.min_allowed, plan.capacity
        c.max_width, c.widening = plan.max_width, plan.widening
        if plan.coarse is not None:
            c.coarse = CoarsePlan(True, as_product_plan(plan.coarse))

    def workspace_bytes(self, space, int n_entries, int n_queries):
        cdef GraphSearch job
        job.copy.quantiser.space = as_space(space)
        job.entry_points.count, job.queries.count = n_entries, n_queries
        return c_search_graph_bytes(job, self.c)


cdef class GraphSearcher:
    """The part of a GraphSearch that stays the same. It holds addresses, and keeps no memory."""

    cdef GraphSearch c

    def __init__(self, copy, edges, uintptr_t entries, entry_points, vectors):
        self.c.copy, self.c.edges, self.c.entries = as_copy(copy), as_edges(edges), <int*>entries
        self.c.entry_points, self.c.vectors = as_matrix(entry_points), as_matrix(vectors)

    def search(self, queries, uintptr_t hidden, uintptr_t allowed, answers, margin,
               CompiledBeamPlan plan not None, uintptr_t workspace, uintptr_t status,
               uintptr_t stream):
        cdef GraphSearch job = self.c
        job.queries, job.hidden, job.answers = as_matrix(queries), <int*>hidden, as_answers(answers)
        job.allowed, job.margin = <bool*>allowed, as_margin(margin)
        with nogil:
            c_search_graph(job, plan.c, address(workspace), <Status*>status, address(stream))
