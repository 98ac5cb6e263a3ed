# The declarations of cuda/api.h. Functions get the prefix c_, which leaves their names to Python.

from libc.stdint cimport int64_t
from libcpp cimport bool


cdef extern from "distances/api.h":
    pass

cdef extern from "exact/api.h":
    pass

cdef extern from "filters/api.h":
    pass

cdef extern from "kmeans/api.h":
    pass

cdef extern from "core/api.h" namespace "gpuknn" nogil:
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

    cdef struct Items:
        const void* data
        int64_t count
        int item_size

    cdef struct Dropped:
        const int* hidden
        const int64_t* own
        int64_t first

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
        int row_tile, blocks, cluster, span, band, stages, stage_steps, query_slots, lead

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
        const void* mask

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
    void c_scatter_order "gpuknn::scatter_order"(Matrix, int, int*, Stream) except +
    void c_drop_self "gpuknn::drop_self"(Answers, Answers, Matrix, Dropped, Stream) except +
    void c_merge_answers "gpuknn::merge_answers"(
        Answers, Answers, int64_t, Answers, Matrix, Stream) except +
    void c_look_up "gpuknn::look_up"(Items, const int64_t*, int64_t, void*, Stream) except +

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
    int c_list_marked "gpuknn::list_marked"(Matrix, Answers, int64_t, int*, Stream) except +
    int c_list_within "gpuknn::list_within"(Matrix, Ball, int*, Stream) except +

    size_t c_direct_search_bytes "gpuknn::direct_search_bytes"(Matrix, int, SelectPlan)
    void c_direct_search "gpuknn::direct_search"(
        Matrix, Formula, Matrix, Answers, int, SelectPlan, void*, Stream) except +

    size_t c_tree_bytes "gpuknn::tree_bytes"(Matrix)
    size_t c_build_tree_bytes "gpuknn::build_tree_bytes"(Matrix)
    void c_build_tree "gpuknn::build_tree"(Matrix, void*, void*, Stream) except +
    void c_tree_search "gpuknn::tree_search"(
        Matrix, void*, Metric, Matrix, Answers, SelectPlan, Stream) except +

    void* c_record_event "gpuknn::record_event"(Stream) except +
    void c_wait_for_event "gpuknn::wait_for_event"(void*) except +
    void c_gather "gpuknn::gather"(Matrix, void*, Stream) except +
    void c_narrow "gpuknn::narrow"(const int64_t*, int*, int, Stream) except +
    void c_copy_bytes "gpuknn::copy_bytes"(const void*, void*, size_t, Stream) except +
    void c_fill_bytes "gpuknn::fill_bytes"(void*, int, size_t, Stream) except +
    void c_pack_points "gpuknn::pack_points"(Matrix, Metric, Frame, void*, Stream) except +

    cdef struct Nearest:
        Matrix points, centres
        Metric metric
        int64_t* out
        Status* status

    void c_nearest_direct "gpuknn::nearest_direct"(Nearest, void*, Stream) except +
    void c_nearest_grouped "gpuknn::nearest_grouped"(Nearest, int, Stream) except +
    void c_number_through_groups "gpuknn::number_through_groups"(Nearest, int, Stream) except +
    void c_nearest_distances "gpuknn::nearest_distances"(Nearest, void*, Stream) except +
    size_t c_nearest_tensor_bytes "gpuknn::nearest_tensor_bytes"(int, int, int)
    void c_nearest_tensor "gpuknn::nearest_tensor"(
        Nearest, Frame, const void*, TilePlan, bool, void*, Stream) except +

    size_t c_describe_columns_bytes "gpuknn::describe_columns_bytes"(Matrix)
    void c_describe_columns "gpuknn::describe_columns"(
        Matrix, double*, double*, void*, Stream) except +

    cdef struct Clusters:
        Matrix points
        int count
        const double* weights
        double weight_shrink
        const double* shrinks
        const int64_t* nearest
        int* labels
        void* table
        int block_points, all_points

    size_t c_cluster_table_bytes "gpuknn::cluster_table_bytes"(Matrix, int)
    void c_clear_sums "gpuknn::clear_sums"(Clusters, Stream) except +
    void c_update_sums "gpuknn::update_sums"(Clusters, Stream) except +
    void c_move_centres "gpuknn::move_centres"(
        Clusters, bool, const void*, void*, Status*, Stream) except +
    void c_read_sums "gpuknn::read_sums"(Clusters, int, double*, Status*, Stream) except +

    cdef struct Costs:
        void* distances
        bool is_double, squared
        int count
        const double* weights

    cdef struct Seeding:
        Matrix points
        Metric metric
        Costs costs
        int* candidates

    int c_cost_sums_count "gpuknn::cost_sums_count"(int)
    void c_sum_costs "gpuknn::sum_costs"(Costs, double*, Stream) except +
    void c_try_costs "gpuknn::try_costs"(Costs, const void*, int, Output, double*, Stream) except +
    void c_draw_candidates "gpuknn::draw_candidates"(
        Seeding, const double*, int, double*, double*, Stream) except +
    size_t c_mark_candidates_bytes "gpuknn::mark_candidates_bytes"(Matrix)
    void c_mark_candidates "gpuknn::mark_candidates"(
        Seeding, int, Frame, const void*, TilePlan, void*, Stream) except +
    size_t c_choose_candidate_bytes "gpuknn::choose_candidate_bytes"(int, int)
    void c_choose_candidate "gpuknn::choose_candidate"(
        Seeding, const int*, int, void*, void*, Status*, Stream) except +
