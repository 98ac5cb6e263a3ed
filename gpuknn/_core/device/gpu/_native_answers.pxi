# The part of _native.pyx that wraps cuda/api_answers.h.

from libc.stdint cimport uint64_t


cdef extern from "votes/api.h" namespace "gpuknn" nogil:
    ctypedef int Weighting "gpuknn::Weighting"

    cdef struct Choice:
        Strided mask
        const int64_t* numbers
        const bool* among
        int count

    cdef struct TiledRows:
        const int* ids
        int n_positions
        const int* tile_starts
        int n_tiles

    cdef struct RadiusSearch:
        Matrix queries
        double radius
        int self, offset
        int* counts
        void** runs

    cdef struct Runs:
        void** entries
        const int64_t* starts
        const int* chosen
        int count

    cdef struct Voters:
        const int64_t* indices
        int count, k
        Weighting weighting
        const void* values
        bool is_double

    int c_choose_rows "gpuknn::choose_rows"(Choice, bool*, int*, Stream) except +
    void c_mask_tiles "gpuknn::mask_tiles"(TiledRows, const bool*, void*, Stream) except +
    void c_mask_tree "gpuknn::mask_tree"(Matrix, const void*, const bool*, void*, Stream) except +
    void c_screened_within "gpuknn::screened_within"(
        RadiusSearch, Screen, ScreenPlan, int, void*, Stream) except +
    void c_direct_within "gpuknn::direct_within"(
        RadiusSearch, Matrix, Formula, int, void*, Stream) except +
    void c_tree_within "gpuknn::tree_within"(RadiusSearch, Matrix, void*, Metric, Stream) except +
    void c_sort_runs "gpuknn::sort_runs"(Runs, bool, bool, Answers, SelectPlan, Stream) except +
    void c_vote "gpuknn::vote"(Voters, const int*, Items, Output, Stream) except +
    void c_share_votes "gpuknn::share_votes"(Voters, const int*, int, double*, Stream) except +
    void c_average "gpuknn::average"(Voters, Matrix, void*, Stream) except +
    void c_check_weights "gpuknn::check_weights"(Matrix, Status*, Stream) except +
    size_t c_list_distinct_bytes "gpuknn::list_distinct_bytes"(int)
    int c_list_distinct "gpuknn::list_distinct"(
        Strided, uint64_t*, int64_t*, void*, Stream) except +


cdef Strided as_column(view) except *:
    data, count, stride, item_size = view
    return Strided(address(data), count, 1, stride, 0, 0, item_size)


cdef RadiusSearch as_radius_search(view) except *:
    queries, radius, own, offset, counts, runs = view
    return RadiusSearch(as_matrix(queries), radius, kNoSelf if own is None else <int>own, offset,
                        <int*>address(counts), <void**>address(runs))


cdef Voters as_voters(view) except *:
    indices, count, k, weighting, values, is_double = view
    return Voters(<int64_t*>address(indices), count, k, <Weighting><int>weighting, address(values),
                  is_double)


def choose_rows(mask, uintptr_t numbers, uintptr_t among, int count, uintptr_t chosen,
                uintptr_t out, uintptr_t stream):
    cdef Choice choice = Choice(as_column(mask), <int64_t*>numbers, <bool*>among, count)
    with nogil:
        count = c_choose_rows(choice, <bool*>chosen, <int*>out, address(stream))
    return count


def mask_tiles(rows, uintptr_t chosen, uintptr_t mask, uintptr_t stream):
    ids, n_positions, tile_starts, n_tiles = rows
    cdef TiledRows c_rows = TiledRows(<int*>address(ids), n_positions, <int*>address(tile_starts),
                                      n_tiles)
    with nogil:
        c_mask_tiles(c_rows, <bool*>chosen, address(mask), address(stream))


def mask_tree(rows, uintptr_t tree, uintptr_t chosen, uintptr_t copy, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_mask_tree(c_rows, address(tree), <bool*>chosen, address(copy), address(stream))


def screened_within(job, screen, plan, int splits, uintptr_t workspace, uintptr_t stream):
    cdef RadiusSearch c_job = as_radius_search(job)
    cdef Screen c_screen = as_screen(screen)
    cdef ScreenPlan c_plan = as_screen_plan(plan)
    with nogil:
        c_screened_within(c_job, c_screen, c_plan, splits, address(workspace), address(stream))


def direct_within(job, rows, int metric, double p, int splits, uintptr_t workspace,
                  uintptr_t stream):
    cdef RadiusSearch c_job = as_radius_search(job)
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_direct_within(c_job, c_rows, Formula(<Metric>metric, p), splits, address(workspace),
                        address(stream))


def tree_within(job, rows, uintptr_t tree, int metric, uintptr_t stream):
    cdef RadiusSearch c_job = as_radius_search(job)
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_tree_within(c_job, c_rows, address(tree), <Metric>metric, address(stream))


def sort_runs(runs, bool is_double, bool by_row, result, plan, uintptr_t stream):
    entries, starts, chosen, count = runs
    cdef Runs c_runs = Runs(<void**>address(entries), <int64_t*>address(starts),
                            <int*>address(chosen), count)
    cdef Answers c_result = as_answers(result)
    cdef SelectPlan c_plan = as_select_plan(plan)
    with nogil:
        c_sort_runs(c_runs, is_double, by_row, c_result, c_plan, address(stream))


def vote(voters, uintptr_t labels, classes, uintptr_t out, int64_t stride, uintptr_t stream):
    cdef Voters c_voters = as_voters(voters)
    cdef Items table = as_items(classes)
    with nogil:
        c_vote(c_voters, <int*>labels, table, Output(address(out), stride), address(stream))


def share_votes(voters, uintptr_t labels, int n_classes, uintptr_t out, uintptr_t stream):
    cdef Voters c_voters = as_voters(voters)
    with nogil:
        c_share_votes(c_voters, <int*>labels, n_classes, <double*>out, address(stream))


def average(voters, targets, uintptr_t out, uintptr_t stream):
    cdef Voters c_voters = as_voters(voters)
    cdef Matrix c_targets = as_matrix(targets)
    with nogil:
        c_average(c_voters, c_targets, address(out), address(stream))


def check_weights(weights, uintptr_t status, uintptr_t stream):
    cdef Matrix c_weights = as_matrix(weights)
    with nogil:
        c_check_weights(c_weights, <Status*>status, address(stream))


def list_distinct_bytes(int count):
    return c_list_distinct_bytes(count)


def list_distinct(column, uintptr_t values, uintptr_t places, uintptr_t workspace,
                  uintptr_t stream):
    cdef Strided c_column = as_column(column)
    with nogil:
        count = c_list_distinct(c_column, <uint64_t*>values, <int64_t*>places, address(workspace),
                                address(stream))
    return count
