# cython: language_level=3
# distutils: language = c++
"""Python's view of cuda/api.h: addresses and streams are ints, and structs are named tuples."""

from libc.stdint cimport int64_t, uintptr_t
from libcpp cimport bool


cdef extern from "api.h" namespace "gpuknn" nogil:
    ctypedef void* Stream
    ctypedef int Metric "gpuknn::Metric"
    ctypedef int Normalising "gpuknn::Normalising"
    const int kNoSelf

    cdef struct Card:
        char name[256]
        int major, minor, multiprocessors, shared_memory
        bool wgmma

    cdef struct Normaliser:
        pass

    cdef struct Matrix:
        const void* data
        int width
        bool is_double
        int first, count
        const int* ids
        const Normaliser* normalisers

    cdef struct Strided:
        const void* data
        int64_t rows, width, row_stride, column_stride
        char kind
        int item_size

    cdef struct Status:
        pass

    cdef struct Frame:
        void* centre
        double* scale

    cdef struct Answers:
        void* distances
        int64_t* indices
        int k

    cdef struct SelectPlan:
        int threads, capacity
        bool in_shared

    cdef struct TilePlan:
        bool wgmma
        int blocks, cluster, span, band, stages, stage_steps, query_slots, lead

    cdef struct Formula:
        Metric metric
        double p

    cdef struct Output:
        void* data
        int64_t stride

    cdef struct ProductPlan:
        int batch, chunk
        bool split, repair, reports
        TilePlan tiles

    cdef struct Pairwise:
        Matrix queries, rows, all_rows
        Metric metric
        Output out
        int self

    cdef struct ScreenPlan:
        int sample_tiles, sample_group, rank, folds, list_capacity
        float caution
        bool trusting
        TilePlan sample, scan
        SelectPlan threshold, finish

    cdef struct Screen:
        Matrix rows
        Metric metric
        Frame frame
        void* packed

    cdef struct Ball:
        Matrix middle, reference
        Metric metric
        double ratio

    const char* c_compiled_architectures "gpuknn::compiled_architectures"()
    int c_driver_version "gpuknn::driver_version"() except +
    int c_device_count "gpuknn::device_count"() except +
    Card c_current_card "gpuknn::current_card"() except +

    void c_wait_for "gpuknn::wait_for"(Stream) except +
    void c_check_finite "gpuknn::check_finite"(Matrix, Status*, Stream) except +
    void c_convert "gpuknn::convert"(Strided, void*, bool, Stream) except +
    void c_find_normalisers "gpuknn::find_normalisers"(
        Matrix, Normalising, Normaliser*, Status*, Stream) except +
    void c_scatter_order "gpuknn::scatter_order"(int*, int, int, Stream) except +
    void c_drop_self "gpuknn::drop_self"(Answers, Answers, bool, int, int, Stream) except +

    void c_direct_distances "gpuknn::direct_distances"(
        Matrix, Matrix, Formula, Output, Stream) except +
    size_t c_product_distances_bytes "gpuknn::product_distances_bytes"(int, ProductPlan)
    void c_product_distances "gpuknn::product_distances"(
        Pairwise, ProductPlan, void*, Status*, Stream) except +
    void c_repair_distances "gpuknn::repair_distances"(
        Pairwise, ProductPlan, void*, Stream) except +

    void c_choose_frame "gpuknn::choose_frame"(Matrix, Frame, Stream) except +
    size_t c_packed_rows_bytes "gpuknn::packed_rows_bytes"(int, int)
    void c_pack_rows "gpuknn::pack_rows"(Matrix, Metric, Frame, void*, Stream) except +
    size_t c_screened_search_bytes "gpuknn::screened_search_bytes"(Matrix, ScreenPlan)
    void c_screened_search "gpuknn::screened_search"(
        Screen, Matrix, Answers, ScreenPlan, void*, Status*, Stream) except +
    int c_list_unanswered "gpuknn::list_unanswered"(Matrix, Answers, int*, Stream) except +
    int c_list_within "gpuknn::list_within"(Matrix, Ball, int*, Stream) except +

    size_t c_direct_search_bytes "gpuknn::direct_search_bytes"(Matrix, int, SelectPlan)
    void c_direct_search "gpuknn::direct_search"(
        Matrix, Formula, Matrix, Answers, int, SelectPlan, void*, Stream) except +

    size_t c_tree_bytes "gpuknn::tree_bytes"(Matrix)
    size_t c_build_tree_bytes "gpuknn::build_tree_bytes"(Matrix)
    void c_build_tree "gpuknn::build_tree"(Matrix, void*, void*, Stream) except +
    void c_tree_search "gpuknn::tree_search"(
        Matrix, void*, Metric, Matrix, Answers, SelectPlan, Stream) except +


# ---- From tuples to structs ----------------------------------------------------------------------

cdef void* address(uintptr_t value) noexcept nogil:
    return <void*>value


cdef Matrix as_matrix(view) except *:
    data, width, is_double, first, count, ids, normalisers = view
    return Matrix(address(data), width, is_double, first, count, <int*>address(ids),
                  <Normaliser*>address(normalisers))


cdef Frame as_frame(view) except *:
    centre, scale = view
    return Frame(address(centre), <double*>address(scale))


cdef Answers as_answers(view) except *:
    distances, indices, k = view
    return Answers(address(distances), <int64_t*>address(indices), k)


cdef Screen as_screen(view) except *:
    rows, metric, frame, packed = view
    return Screen(as_matrix(rows), <Metric><int>metric, as_frame(frame), address(packed))


cdef Pairwise as_pairwise(part) except *:
    queries, rows, all_rows, metric, out, own = part
    cdef Matrix whole = as_matrix(all_rows)
    return Pairwise(as_matrix(queries), as_matrix(rows), whole, <Metric><int>metric,
                    Output(address(out), whole.count), kNoSelf if own is None else <int>own)


cdef SelectPlan as_select_plan(plan) except *:
    return SelectPlan(plan.threads, plan.capacity, plan.in_shared)


cdef TilePlan as_tile_plan(plan) except *:
    return TilePlan(plan.wgmma, plan.blocks, plan.cluster, plan.span, plan.band, plan.stages,
                    plan.stage_steps, plan.query_slots, plan.lead)


cdef ProductPlan as_product_plan(plan) except *:
    return ProductPlan(plan.batch, plan.chunk, plan.split, plan.repair, plan.reports,
                       as_tile_plan(plan.tiles))


cdef ScreenPlan as_screen_plan(plan) except *:
    return ScreenPlan(plan.sample_tiles, plan.sample_group, plan.rank, plan.folds,
                      plan.list_capacity, plan.caution, plan.trusting,
                      as_tile_plan(plan.sample), as_tile_plan(plan.scan),
                      as_select_plan(plan.threshold), as_select_plan(plan.finish))


# ---- The card ------------------------------------------------------------------------------------

def compiled_architectures():
    return c_compiled_architectures().decode()


def driver_version():
    return c_driver_version()


def device_count():
    return c_device_count()


def current_card():
    """Return (name, (major, minor), multiprocessors, shared memory, wgmma)."""
    cdef Card card = c_current_card()
    return (card.name.decode(), (card.major, card.minor), card.multiprocessors,
            card.shared_memory, card.wgmma)


# ---- Arrays --------------------------------------------------------------------------------------

def wait_for(uintptr_t stream):
    with nogil:
        c_wait_for(address(stream))


def check_finite(matrix, uintptr_t status, uintptr_t stream):
    cdef Matrix c_matrix = as_matrix(matrix)
    with nogil:
        c_check_finite(c_matrix, <Status*>status, address(stream))


def convert(uintptr_t data, shape, strides, dtype, uintptr_t to, bool to_double, uintptr_t stream):
    cdef Strided source = Strided(address(data), shape[0], shape[1], strides[0], strides[1],
                                  ord(dtype.kind), dtype.itemsize)
    with nogil:
        c_convert(source, address(to), to_double, address(stream))


def find_normalisers(matrix, int kind, uintptr_t out, uintptr_t status, uintptr_t stream):
    cdef Matrix c_matrix = as_matrix(matrix)
    with nogil:
        c_find_normalisers(c_matrix, <Normalising>kind, <Normaliser*>out, <Status*>status,
                           address(stream))


def scatter_order(uintptr_t order, int count, int stride, uintptr_t stream):
    with nogil:
        c_scatter_order(<int*>order, count, stride, address(stream))


def drop_self(source, target, bool is_double, int first, int count, uintptr_t stream):
    cdef Answers c_source = as_answers(source), c_target = as_answers(target)
    with nogil:
        c_drop_self(c_source, c_target, is_double, first, count, address(stream))


# ---- Distance matrices ---------------------------------------------------------------------------

def direct_distances(queries, rows, int metric, double p, uintptr_t out, int64_t stride,
                     uintptr_t stream):
    cdef Matrix c_queries = as_matrix(queries), c_rows = as_matrix(rows)
    cdef Output c_out = Output(address(out), stride)
    with nogil:
        c_direct_distances(c_queries, c_rows, Formula(<Metric>metric, p), c_out, address(stream))


def product_distances_bytes(int width, plan):
    return c_product_distances_bytes(width, as_product_plan(plan))


def product_distances(part, plan, uintptr_t workspace, uintptr_t status, uintptr_t stream):
    cdef Pairwise job = as_pairwise(part)
    cdef ProductPlan c_plan = as_product_plan(plan)
    with nogil:
        c_product_distances(job, c_plan, address(workspace), <Status*>status, address(stream))


def repair_distances(part, plan, uintptr_t workspace, uintptr_t stream):
    cdef Pairwise job = as_pairwise(part)
    cdef ProductPlan c_plan = as_product_plan(plan)
    with nogil:
        c_repair_distances(job, c_plan, address(workspace), address(stream))


# ---- Screened search -----------------------------------------------------------------------------

def packed_rows_bytes(int count, int width):
    return c_packed_rows_bytes(count, width)


def build_screen(screen, uintptr_t stream):
    """Fill in the frame and the packed rows."""
    cdef Screen c_screen = as_screen(screen)
    with nogil:
        c_choose_frame(c_screen.rows, c_screen.frame, address(stream))
        c_pack_rows(c_screen.rows, c_screen.metric, c_screen.frame, c_screen.packed,
                    address(stream))


def screened_search_bytes(queries, plan):
    return c_screened_search_bytes(as_matrix(queries), as_screen_plan(plan))


def screened_search(screen, queries, answers, plan, uintptr_t workspace, uintptr_t status,
                    uintptr_t stream):
    cdef Screen c_screen = as_screen(screen)
    cdef Matrix c_queries = as_matrix(queries)
    cdef Answers c_answers = as_answers(answers)
    cdef ScreenPlan c_plan = as_screen_plan(plan)
    with nogil:
        c_screened_search(c_screen, c_queries, c_answers, c_plan, address(workspace),
                          <Status*>status, address(stream))


def list_unanswered(queries, answers, uintptr_t out, uintptr_t stream):
    cdef Matrix c_queries = as_matrix(queries)
    cdef Answers c_answers = as_answers(answers)
    with nogil:
        count = c_list_unanswered(c_queries, c_answers, <int*>out, address(stream))
    return count


def list_within(rows, middle, reference, int metric, double ratio, uintptr_t out, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    cdef Ball ball = Ball(as_matrix(middle), as_matrix(reference), <Metric>metric, ratio)
    with nogil:
        count = c_list_within(c_rows, ball, <int*>out, address(stream))
    return count


# ---- Direct search -------------------------------------------------------------------------------

def direct_search_bytes(queries, plan):
    return c_direct_search_bytes(as_matrix(queries), plan.chunk, as_select_plan(plan.select))


def direct_search(rows, int metric, double p, queries, answers, plan, uintptr_t workspace,
                  uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows), c_queries = as_matrix(queries)
    cdef Answers c_answers = as_answers(answers)
    cdef SelectPlan select = as_select_plan(plan.select)
    cdef int chunk = plan.chunk
    with nogil:
        c_direct_search(c_rows, Formula(<Metric>metric, p), c_queries, c_answers, chunk, select,
                        address(workspace), address(stream))


# ---- Tree search ---------------------------------------------------------------------------------

def tree_bytes(rows):
    return c_tree_bytes(as_matrix(rows))


def build_tree_bytes(rows):
    return c_build_tree_bytes(as_matrix(rows))


def build_tree(rows, uintptr_t tree, uintptr_t workspace, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_build_tree(c_rows, address(tree), address(workspace), address(stream))


def tree_search(rows, uintptr_t tree, int metric, queries, answers, plan, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows), c_queries = as_matrix(queries)
    cdef Answers c_answers = as_answers(answers)
    cdef SelectPlan select = as_select_plan(plan.select)
    with nogil:
        c_tree_search(c_rows, address(tree), <Metric>metric, c_queries, c_answers, select,
                      address(stream))
