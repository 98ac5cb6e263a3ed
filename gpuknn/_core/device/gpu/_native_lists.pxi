# The part of _native.pyx that wraps cuda/api_lists.h.

from libc.stdint cimport uint8_t, uint32_t



cdef extern from "ivf/api.h" namespace "gpuknn" nogil:
    cdef struct Space:
        Metric metric
        int width, columns
        const double* mean
        double scale
        const int* features
        const float* rotation

    cdef struct Quantiser:
        Space space
        const float* centres
        int n_lists
        float gain
        int parts, part_width, bits
        const void* books

    cdef struct Codes:
        int* labels
        uint8_t* codes
        float* norms
        int64_t count

    cdef struct InvertedLists:
        const int* first_tiles
        const int* tile_starts
        int n_tiles
        int* ids
        uint32_t* words

    cdef struct Margin:
        float share
        bool notes_all
        int* notes

    cdef struct CoarsePlan:
        bool by_product
        ProductPlan product

    cdef struct FoldedSelect:
        SelectPlan select
        int folds

    cdef struct ListPlan:
        int min_probes, max_probes, n_probes, n_candidates, capacity
        FoldedSelect probe, threshold, finish
        bool by_tiles
        int block_tiles, pieces, max_tiles
        CoarsePlan coarse
        int sample_tiles, max_items, code_stages
        bool keeps_sample, books_resident
        TilePlan tiles

    cdef struct ListSearch:
        Quantiser quantiser
        InvertedLists lists
        Matrix vectors, queries
        Answers answers
        const void* mask
        int min_allowed
        Margin margin
        const float* spreads
        float blur

    cdef struct QueryScale:
        pass

    void c_project "gpuknn::project"(
        Space, Matrix, float*, float*, QueryScale*, Status*, Stream) except +
    void c_residual_parts "gpuknn::residual_parts"(
        Quantiser, const float*, const int*, int, float*, Stream) except +
    void c_write_codes "gpuknn::write_codes"(
        Quantiser, Matrix, const float*, const int64_t*, Codes, Stream) except +
    int c_words_per_row "gpuknn::words_per_row"(Quantiser)
    void c_count_labels "gpuknn::count_labels"(Codes, int*, Stream) except +
    void c_place_rows "gpuknn::place_rows"(
        InvertedLists, Codes, int, const int*, int*, Stream) except +
    void c_fill_lists "gpuknn::fill_lists"(
        Quantiser, InvertedLists, const Codes*, int, Stream) except +
    void c_read_lists "gpuknn::read_lists"(
        Quantiser, InvertedLists, const int*, int, Codes, Stream) except +
    void c_measure_spreads "gpuknn::measure_spreads"(
        Quantiser, InvertedLists, int, float*, Stream) except +
    void c_mask_spreads "gpuknn::mask_spreads"(
        InvertedLists, int, const void*, double, const float*, float*, Stream) except +
    size_t c_search_lists_bytes "gpuknn::search_lists_bytes"(Quantiser, Matrix, ListPlan)
    void c_search_lists "gpuknn::search_lists"(
        ListSearch, ListPlan, void*, Status*, Stream) except +


cdef Space as_space(view) except *:
    metric, width, columns, mean, scale, features, rotation = view
    return Space(<Metric><int>metric, width, columns, <double*>address(mean), scale,
                 <int*>address(features), <float*>address(rotation))


cdef Quantiser as_quantiser(view) except *:
    space, centres, n_lists, gain, parts, part_width, bits, books = view
    return Quantiser(as_space(space), <float*>address(centres), n_lists, gain, parts, part_width,
                     bits, address(books))


cdef Codes as_codes(view) except *:
    labels, codes, norms, count = view
    return Codes(<int*>address(labels), <uint8_t*>address(codes), <float*>address(norms), count)


cdef InvertedLists as_lists(view) except *:
    first_tiles, tile_starts, n_tiles, ids, words = view
    return InvertedLists(<int*>address(first_tiles), <int*>address(tile_starts), n_tiles,
                         <int*>address(ids), <uint32_t*>address(words))


cdef Margin as_margin(view) except *:
    share, notes_all, notes = view
    return Margin(share, notes_all, <int*>address(notes))


cdef FoldedSelect as_folded_select(plan) except *:
    return FoldedSelect(as_select_plan(plan.select), plan.folds)


cdef class CompiledListPlan:
    """A ListPlan as its struct. Converting it takes a tenth of the time of a small search."""

    cdef ListPlan c

    def __init__(self, plan):
        cdef ListPlan* c = &self.c
        c.n_probes, c.n_candidates, c.capacity = plan.n_probes, plan.n_candidates, plan.capacity
        c.min_probes, c.max_probes = plan.min_probes, plan.max_probes
        c.probe, c.threshold = as_folded_select(plan.probe), as_folded_select(plan.threshold)
        c.finish, c.by_tiles = as_folded_select(plan.finish), plan.by_tiles
        scan = plan.scan
        if c.by_tiles:
            c.coarse = CoarsePlan(True, as_product_plan(scan.coarse))
            c.tiles = as_tile_plan(scan.tiles)
            c.sample_tiles, c.keeps_sample = scan.sample
            c.code_stages, c.books_resident = scan.code_stages, scan.books_resident
            c.max_items = scan.max_items
        else:
            c.block_tiles, c.pieces, c.max_tiles = scan

    def workspace_bytes(self, quantiser, queries):
        return c_search_lists_bytes(as_quantiser(quantiser), as_matrix(queries), self.c)


cdef class ListSearcher:
    """The part of a ListSearch that stays the same. It holds addresses, and keeps no memory."""

    cdef ListSearch c

    def __init__(self, quantiser, lists, vectors):
        self.c.quantiser, self.c.lists = as_quantiser(quantiser), as_lists(lists)
        if vectors is not None:
            self.c.vectors = as_matrix(vectors)

    def search(self, queries, answers, uintptr_t mask, int min_allowed, margin,
               uintptr_t spreads, float blur, CompiledListPlan plan not None, uintptr_t workspace,
               uintptr_t status, uintptr_t stream):
        cdef ListSearch job = self.c
        job.queries, job.answers = as_matrix(queries), as_answers(answers)
        job.mask, job.min_allowed = address(mask), min_allowed
        job.margin, job.spreads, job.blur = as_margin(margin), <float*>spreads, blur
        with nogil:
            c_search_lists(job, plan.c, address(workspace), <Status*>status, address(stream))


def project(space, rows, uintptr_t points, uintptr_t scratch, uintptr_t status, uintptr_t stream):
    cdef Space c_space = as_space(space)
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_project(c_space, c_rows, <float*>points, <float*>scratch, NULL, <Status*>status,
                  address(stream))


def residual_parts(quantiser, uintptr_t points, uintptr_t labels, int count, uintptr_t parts,
                   uintptr_t stream):
    cdef Quantiser c_quantiser = as_quantiser(quantiser)
    with nogil:
        c_residual_parts(c_quantiser, <float*>points, <int*>labels, count, <float*>parts,
                         address(stream))


def write_codes(quantiser, rows, uintptr_t points, uintptr_t nearest, out, uintptr_t stream):
    cdef Quantiser c_quantiser = as_quantiser(quantiser)
    cdef Matrix c_rows = as_matrix(rows)
    cdef Codes c_out = as_codes(out)
    with nogil:
        c_write_codes(c_quantiser, c_rows, <float*>points, <int64_t*>nearest, c_out,
                      address(stream))


def words_per_row(quantiser):
    return c_words_per_row(as_quantiser(quantiser))


def count_labels(batch, uintptr_t sizes, uintptr_t stream):
    cdef Codes c_batch = as_codes(batch)
    with nogil:
        c_count_labels(c_batch, <int*>sizes, address(stream))


def place_rows(lists, batch, int first, uintptr_t sizes, uintptr_t cursors, uintptr_t stream):
    cdef InvertedLists c_lists = as_lists(lists)
    cdef Codes c_batch = as_codes(batch)
    with nogil:
        c_place_rows(c_lists, c_batch, first, <int*>sizes, <int*>cursors, address(stream))


def fill_lists(quantiser, lists, uintptr_t batches, int n_batches, uintptr_t stream):
    cdef Quantiser c_quantiser = as_quantiser(quantiser)
    cdef InvertedLists c_lists = as_lists(lists)
    with nogil:
        c_fill_lists(c_quantiser, c_lists, <Codes*>batches, n_batches, address(stream))


def read_lists(quantiser, lists, uintptr_t places, int first, out, uintptr_t stream):
    cdef Quantiser c_quantiser = as_quantiser(quantiser)
    cdef InvertedLists c_lists = as_lists(lists)
    cdef Codes c_out = as_codes(out)
    with nogil:
        c_read_lists(c_quantiser, c_lists, <int*>places, first, c_out, address(stream))


def measure_spreads(quantiser, lists, int fewest, uintptr_t spreads, uintptr_t stream):
    cdef Quantiser c_quantiser = as_quantiser(quantiser)
    cdef InvertedLists c_lists = as_lists(lists)
    with nogil:
        c_measure_spreads(c_quantiser, c_lists, fewest, <float*>spreads, address(stream))


def mask_spreads(lists, int n_lists, uintptr_t mask, double share, uintptr_t spreads,
                 uintptr_t out, uintptr_t stream):
    cdef InvertedLists c_lists = as_lists(lists)
    with nogil:
        c_mask_spreads(c_lists, n_lists, address(mask), share, <float*>spreads, <float*>out,
                       address(stream))
