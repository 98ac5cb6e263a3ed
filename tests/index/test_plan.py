"""Plans for the approximate indexes, on cards that need not be present."""

import itertools

import pytest

from gpuknn._core.device.card import Overrides
from gpuknn._engines.graph.gpu import search as graph_gpu
from gpuknn._engines.graph.ops import Beam
from gpuknn._engines.graph.plan import BeamSearch, GraphShape, plan_beam_search
from gpuknn._engines.ivf.gpu import lists as ivf_gpu
from gpuknn._engines.ivf.plan import ListScan, ListShape, plan_lists
from gpuknn._engines.kmeans.plan import NearestCentre, plan_nearest
from tests.helpers.cards import CARDS, H100, WORKSPACE, sized_plan

every_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


def lists(n_lists=1000, size=1000, columns=128, part_width=2, bits=8, skew=2):
    parts, part_width = (columns // part_width, part_width) if bits else (1, columns)
    sizes = n_lists, n_lists * size, n_lists * -(-size // 256), size, skew * size
    return ListShape(*sizes, columns, False, columns, parts, part_width, bits)


def scan(shape, n_queries, n_probes=10, n_candidates=20, **others):
    max_tiles = min(shape.n_tiles, n_probes * -(-shape.largest // 256))
    return ListScan(shape, n_queries, n_probes, n_candidates, max_tiles, **others)


@pytest.mark.parametrize("card", [CARDS["sm_75"], H100], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("budget", [16 << 20, 1000 << 20])
def test_list_workspace_stays_within_its_budget(card, budget):
    shapes = [lists(), lists(64, 20, 8, 1, 4), lists(50_000, 2000, 96), lists(columns=4096, bits=0)]
    for shape, n_queries, n_probes, k, route, again in itertools.product(
        shapes, [1, 300, 10**6], [1, 50], [10, 1000], ["tables", "tiles"], [False, True]
    ):
        search = scan(
            shape,
            n_queries,
            n_probes,
            k,
            by_tiles=route == "tiles" if again else None,
            room=again * shape.n_rows,
        )
        plan, size = sized_plan(ivf_gpu, search, card, Overrides(lists=route), budget)
        assert size <= budget or plan.batch == 1, (search, plan)
        assert plan.by_tiles == (route == "tiles") and 1 <= plan.batch <= n_queries
        if again:  # or a query could be left unanswered for ever
            assert plan.capacity >= min(shape.n_rows, n_probes * shape.largest)


@every_card
def test_list_tiles_fit_the_card(card):
    for columns, part_width, bits in itertools.product([16, 128, 960], [1, 2, 4, 16], [0, 4, 7, 8]):
        shape = lists(columns=columns, part_width=part_width, bits=bits)
        route = plan_lists(scan(shape, 10_000), card, Overrides(lists="tiles"), WORKSPACE).scan
        assert route.tiles.wgmma == card.wgmma == (route.code_stages > 0)
        size = route.tiles.shared_bytes(shape.steps)
        if card.wgmma:
            assert route.tiles.stage_steps == 2 and 3 <= route.code_stages <= 15
            words = -(-4 * (max(1, 8 // shape.part_width) * bits or 128) // 32) + 2
            books = (
                shape.book_bytes
                if route.books_resident
                else route.code_stages * 4 * (16 << bits) * (bits > 0)
            )
            size += 256 + books + route.code_stages * 1024 * words
        assert size <= card.shared_memory


@every_card
def test_tiles_of_scalar_codes_fit_the_card(card):
    for columns, bits in itertools.product([32, 96, 128, 160, 960], range(1, 9)):
        shape = lists(columns=columns, bits=0)._replace(bits=bits, scalar=True)
        route = plan_lists(scan(shape, 10_000), card, Overrides(lists="tiles"), WORKSPACE).scan
        assert route.tiles.wgmma == card.wgmma and 3 <= route.tiles.stages <= 4
        codes = route.code_stages * 1024 * (route.tiles.stage_steps * bits + 2) + 256 * card.wgmma
        assert route.tiles.shared_bytes(shape.steps) + codes + 5 * 2048 <= card.shared_memory


@every_card
def test_tables_give_way_to_tiles_once(card):
    sizes = sorted({round(1.3**power) for power in range(45)})
    routes = [plan_lists(scan(lists(), n), card, Overrides(), WORKSPACE).by_tiles for n in sizes]
    assert not routes[0] and routes[-1] and routes == sorted(routes)


@pytest.mark.parametrize(
    ("columns", "bits", "forced", "kept"),
    [(768, 0, None, False), (768, 0, True, True), (768, 8, None, True), (3072, 0, None, True)],
)
def test_a_full_batch_with_a_margin_scores_flat_samples_again(columns, bits, forced, kept):
    search = scan(lists(columns=columns, bits=bits), 10_000, 40, probe_range=(8, 160))
    plan = plan_lists(search, H100, Overrides(keeps_sample=forced), 1000 << 20)
    assert plan.scan.sample.kept == kept


@every_card
def test_codebooks_are_searched_together_while_they_are_narrow(card):
    def kernel(width, groups):
        shape = NearestCentre(32_768, 256, width, groups=groups)
        return plan_nearest(shape, card, Overrides(), WORKSPACE).kernel

    assert {kernel(width, 64) for width in (1, 2, 4, 8)} == {"grouped"}
    assert "grouped" not in (kernel(24, 64), kernel(2, 1))


def graph(degree=64, width=128, n_entries=2000, itemsize=1):
    columns = -(-width // 8) * 8
    staged = columns * (1 if itemsize == 1 else 4)
    return GraphShape(degree, n_entries, width, False, columns, itemsize * columns, staged)


@every_card
def test_traversals_fit_the_card_and_their_budget(card):
    shapes = [graph(), graph(0, 1, 1), graph(1024, 3000, 8000, 2)]
    for shape, n_queries, size, width, algo in itertools.product(
        shapes, [1, 40, 10**6], [1, 64, 1500], [None, 500], ["auto", "single_cta", "multi_cta"]
    ):
        search = BeamSearch(shape, n_queries, Beam(size, size, width, algo), 8)
        if (plan := plan_beam_search(search, card, Overrides(), WORKSPACE)) is None:
            assert size == 1500 and card.shared_memory < 100_000
            continue
        assert (plan.blocks == 1) == (algo == "single_cta") or algo == "auto"
        assert plan.itopk_size >= size and 1 <= plan.search_width <= 32 and plan.visited_bits >= 2
        edges = max(plan.search_width * shape.degree, 32)
        beam = shape.query_bytes + 16 * plan.itopk_size + 12 * edges + (4 << plan.visited_bits)
        assert max(beam, 16 * plan.blocks * size) + 512 <= card.shared_memory
        assert sized_plan(graph_gpu, search, card, Overrides(), WORKSPACE)[1] <= WORKSPACE


def test_only_small_batches_get_several_blocks():
    def blocks(n_queries):
        search = BeamSearch(graph(), n_queries, Beam(64, 20))
        return plan_beam_search(search, H100, Overrides(), WORKSPACE).blocks

    assert [blocks(n) for n in (1, 30, 100, 10_000)] == [16, 4, 1, 1]


def test_a_very_long_list_is_left_to_exact_search():
    assert (
        plan_beam_search(BeamSearch(graph(), 1, Beam(5000, 5000)), H100, Overrides(), WORKSPACE)
        is None
    )


def test_a_large_beam_over_short_rows_gets_more_threads_and_parents():
    def effort(width, beam):
        search = BeamSearch(graph(width=width), 10_000, beam)
        plan = plan_beam_search(search, H100, Overrides(), WORKSPACE)
        return plan.threads, plan.search_width

    assert [effort(128, Beam(size, 20)) for size in (128, 256)] == [(64, 1), (128, 4)]
    assert effort(768, Beam(256, 20)) == (128, 2)
    assert effort(128, Beam(256, 20, 1)) == (128, 1)
