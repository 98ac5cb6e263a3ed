# cython: language_level=3
# distutils: language = c++
"""Python's view of cuda/api.h: addresses and streams are ints, and structs are named tuples."""

from libc.stdint cimport int64_t, uintptr_t
from libcpp cimport bool
from libcpp.vector cimport vector


# ---- From tuples to structs ----------------------------------------------------------------------

cdef void* address(uintptr_t value) noexcept nogil:
    return <void*>value


cdef Matrix as_matrix(view) except *:
    data, width, is_double, first, count, ids, normalisers = view
    return Matrix(address(data), width, is_double, first, count, <int*>address(ids),
                  <Normaliser*>address(normalisers))


cdef Strided as_strided(uintptr_t data, shape, strides, dtype) except *:
    return Strided(address(data), shape[0], shape[1], strides[0], strides[1], ord(dtype.kind),
                   dtype.itemsize)


cdef Frame as_frame(view) except *:
    centre, scale = view
    return Frame(address(centre), <double*>address(scale))


cdef Answers as_answers(view) except *:
    distances, indices, k = view
    return Answers(address(distances), <int64_t*>address(indices), k)


cdef Screen as_screen(view) except *:
    rows, metric, frame, packed, mask = view
    return Screen(as_matrix(rows), <Metric><int>metric, as_frame(frame), address(packed),
                  address(mask))


cdef Items as_items(view) except *:
    data, count, item_size = view
    return Items(address(data), count, item_size)


cdef Pairwise as_pairwise(part) except *:
    queries, rows, all_rows, metric, out, own = part
    cdef Matrix whole = as_matrix(all_rows)
    return Pairwise(as_matrix(queries), as_matrix(rows), whole, <Metric><int>metric,
                    Output(address(out), whole.count), kNoSelf if own is None else <int>own)


cdef SelectPlan as_select_plan(plan) except *:
    return SelectPlan(plan.threads, plan.capacity, plan.in_shared)


cdef TilePlan as_tile_plan(plan) except *:
    return TilePlan(plan.wgmma, plan.row_tile, plan.blocks, plan.cluster, plan.span, plan.band,
                    plan.stages, plan.stage_steps, plan.query_slots, plan.lead)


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


def record_event(uintptr_t stream):
    return <uintptr_t>c_record_event(address(stream))


def wait_for_event(uintptr_t event):
    with nogil:
        c_wait_for_event(address(event))


def gather(rows, uintptr_t out, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_gather(c_rows, address(out), address(stream))


def narrow(uintptr_t source, uintptr_t target, int count, uintptr_t stream):
    with nogil:
        c_narrow(<int64_t*>source, <int*>target, count, address(stream))


def copy_bytes(uintptr_t source, uintptr_t target, size_t size, uintptr_t stream):
    with nogil:
        c_copy_bytes(address(source), address(target), size, address(stream))


def fill_bytes(uintptr_t memory, int value, size_t size, uintptr_t stream):
    with nogil:
        c_fill_bytes(address(memory), value, size, address(stream))


def check_finite(matrix, uintptr_t status, uintptr_t stream):
    cdef Matrix c_matrix = as_matrix(matrix)
    with nogil:
        c_check_finite(c_matrix, <Status*>status, address(stream))


def convert(uintptr_t data, shape, strides, dtype, uintptr_t to, bool to_double, uintptr_t stream):
    cdef Strided source = as_strided(data, shape, strides, dtype)
    with nogil:
        c_convert(source, address(to), to_double, address(stream))


def find_normalisers(matrix, int kind, uintptr_t out, uintptr_t status, uintptr_t stream):
    cdef Matrix c_matrix = as_matrix(matrix)
    with nogil:
        c_find_normalisers(c_matrix, <Normalising>kind, <Normaliser*>out, <Status*>status,
                           address(stream))


def scatter_order(rows, int stride, uintptr_t order, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_scatter_order(c_rows, stride, <int*>order, address(stream))


def look_up(table, uintptr_t places, int64_t count, uintptr_t out, uintptr_t stream):
    cdef Items c_table = as_items(table)
    with nogil:
        c_look_up(c_table, <int64_t*>places, count, address(out), address(stream))


def drop_self(source, target, queries, dropped, uintptr_t stream):
    hidden, own, first = dropped
    cdef Dropped c_dropped = Dropped(<int*>address(hidden), <int64_t*>address(own), first)
    cdef Matrix c_queries = as_matrix(queries)
    cdef Answers c_source = as_answers(source), c_target = as_answers(target)
    with nogil:
        c_drop_self(c_source, c_target, c_queries, c_dropped, address(stream))


def merge_answers(first, second, int64_t offset, target, queries, uintptr_t stream):
    cdef Matrix c_queries = as_matrix(queries)
    cdef Answers a = as_answers(first), b = as_answers(second), c_target = as_answers(target)
    with nogil:
        c_merge_answers(a, b, offset, c_target, c_queries, address(stream))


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


def choose_frame(rows, frame, uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    cdef Frame c_frame = as_frame(frame)
    with nogil:
        c_choose_frame(c_rows, c_frame, address(stream))


def pack_rows(screen, uintptr_t stream):
    cdef Screen c = as_screen(screen)
    with nogil:
        c_pack_rows(c.rows, c.metric, c.frame, c.packed, address(stream))


def pack_points(screen, uintptr_t stream):
    cdef Screen c = as_screen(screen)
    with nogil:
        c_pack_points(c.rows, c.metric, c.frame, c.packed, address(stream))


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


def list_marked(queries, answers, int64_t mark, uintptr_t out, uintptr_t stream):
    cdef Matrix c_queries = as_matrix(queries)
    cdef Answers c_answers = as_answers(answers)
    with nogil:
        count = c_list_marked(c_queries, c_answers, mark, <int*>out, address(stream))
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


# ---- The nearest centre --------------------------------------------------------------------------

cdef Nearest as_nearest(view) except *:
    points, centres, metric, out, status = view
    return Nearest(as_matrix(points), as_matrix(centres), <Metric><int>metric,
                   <int64_t*>address(out), <Status*>address(status))


def nearest_direct(job, uintptr_t distances, uintptr_t stream):
    cdef Nearest c_job = as_nearest(job)
    with nogil:
        c_nearest_direct(c_job, address(distances), address(stream))


def nearest_grouped(job, int groups, uintptr_t stream):
    cdef Nearest c_job = as_nearest(job)
    with nogil:
        c_nearest_grouped(c_job, groups, address(stream))


def number_through_groups(job, int groups, uintptr_t stream):
    cdef Nearest c_job = as_nearest(job)
    with nogil:
        c_number_through_groups(c_job, groups, address(stream))


def nearest_distances(job, uintptr_t out, uintptr_t stream):
    cdef Nearest c_job = as_nearest(job)
    with nogil:
        c_nearest_distances(c_job, address(out), address(stream))


def nearest_tensor_bytes(int points, int centres, int width):
    return c_nearest_tensor_bytes(points, centres, width)


def nearest_tensor(job, frame, uintptr_t packed, plan, bool trusting, uintptr_t workspace,
                   uintptr_t stream):
    cdef Nearest c_job = as_nearest(job)
    cdef Frame c_frame = as_frame(frame)
    cdef TilePlan tiles = as_tile_plan(plan)
    with nogil:
        c_nearest_tensor(c_job, c_frame, address(packed), tiles, trusting, address(workspace),
                         address(stream))


# ---- Cluster sums --------------------------------------------------------------------------------

cdef Clusters as_clusters(view) except *:
    points, count, weights, weight_shrink, shrinks, nearest, labels, table, block, total = view
    return Clusters(as_matrix(points), count, <double*>address(weights), weight_shrink,
                    <double*>address(shrinks), <int64_t*>address(nearest), <int*>address(labels),
                    address(table), block, total)


def describe_columns_bytes(rows):
    return c_describe_columns_bytes(as_matrix(rows))


def describe_columns(rows, uintptr_t moments, uintptr_t shrinks, uintptr_t workspace,
                     uintptr_t stream):
    cdef Matrix c_rows = as_matrix(rows)
    with nogil:
        c_describe_columns(c_rows, <double*>moments, <double*>shrinks, address(workspace),
                           address(stream))


def cluster_table_bytes(points, int clusters):
    return c_cluster_table_bytes(as_matrix(points), clusters)


def clear_sums(clusters, uintptr_t stream):
    cdef Clusters job = as_clusters(clusters)
    with nogil:
        c_clear_sums(job, address(stream))


def update_sums(clusters, uintptr_t stream):
    cdef Clusters job = as_clusters(clusters)
    with nogil:
        c_update_sums(job, address(stream))


def move_centres(clusters, bool unit, uintptr_t source, uintptr_t target, uintptr_t status,
                 uintptr_t stream):
    cdef Clusters job = as_clusters(clusters)
    with nogil:
        c_move_centres(job, unit, address(source), address(target), <Status*>status,
                       address(stream))


def read_sums(clusters, int first_feature, uintptr_t out, uintptr_t status, uintptr_t stream):
    cdef Clusters job = as_clusters(clusters)
    with nogil:
        c_read_sums(job, first_feature, <double*>out, <Status*>status, address(stream))


# ---- Seeding -------------------------------------------------------------------------------------

cdef Costs as_costs(view) except *:
    distances, is_double, squared, count, weights = view
    return Costs(address(distances), is_double, squared, count, <double*>address(weights))


cdef Seeding as_seeding(view) except *:
    points, metric, costs, candidates = view
    return Seeding(as_matrix(points), <Metric><int>metric, as_costs(costs),
                   <int*>address(candidates))


def cost_sums_count(int points):
    return c_cost_sums_count(points)


def sum_costs(costs, uintptr_t sums, uintptr_t stream):
    cdef Costs c_costs = as_costs(costs)
    with nogil:
        c_sum_costs(c_costs, <double*>sums, address(stream))


def try_costs(closest, uintptr_t trials, int count, uintptr_t out, int64_t stride, uintptr_t sums,
              uintptr_t stream):
    cdef Costs costs = as_costs(closest)
    with nogil:
        c_try_costs(costs, address(trials), count, Output(address(out), stride), <double*>sums,
                    address(stream))


def draw_candidates(seeding, vector[double] fractions, uintptr_t sums, uintptr_t drawn,
                    uintptr_t stream):
    cdef Seeding job = as_seeding(seeding)
    with nogil:
        c_draw_candidates(job, fractions.data(), fractions.size(), <double*>sums, <double*>drawn,
                          address(stream))


def mark_candidates_bytes(points):
    return c_mark_candidates_bytes(as_matrix(points))


def mark_candidates(seeding, int count, frame, uintptr_t packed, plan, uintptr_t marks,
                    uintptr_t stream):
    cdef Seeding job = as_seeding(seeding)
    cdef Frame c_frame = as_frame(frame)
    cdef TilePlan tiles = as_tile_plan(plan)
    with nogil:
        c_mark_candidates(job, count, c_frame, address(packed), tiles, address(marks),
                          address(stream))


def choose_candidate_bytes(int points, int trials):
    return c_choose_candidate_bytes(points, trials)


def choose_candidate(seeding, vector[int] slots, uintptr_t marks, uintptr_t workspace,
                     uintptr_t status, uintptr_t stream):
    cdef Seeding job = as_seeding(seeding)
    with nogil:
        c_choose_candidate(job, slots.data(), slots.size(), address(marks), address(workspace),
                           <Status*>status, address(stream))


include "_native_lists.pxi"
include "_native_graphs.pxi"
include "_native_answers.pxi"
include "_native_transfer.pxi"
