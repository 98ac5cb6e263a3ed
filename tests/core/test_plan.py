"""Plans for cards that need not be present."""

import itertools

import pytest

from gpuknn import planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Overrides, current_overrides, override
from gpuknn._core.tile import plan_tiles, screen_steps
from gpuknn._engines.exact.gpu import routes as exact_gpu
from gpuknn._engines.exact.plan.search import (
    DirectPlan,
    Screening,
    ScreenPlan,
    Search,
    TreePlan,
    plan_search,
    plan_structure,
)
from gpuknn._engines.kmeans.plan import plan_sums
from tests.helpers.cards import CARDS, H100, KIB, WORKSPACE, sized_plan


def plan_for(n_queries=10_000, n_rows=10**6, width=128, k=10, attempt=0, **forced):
    overrides = Overrides(**forced)
    structure = plan_structure(width, Metric("euclidean"), overrides)
    search = Search(n_queries, n_rows, width, k, 4, structure, attempt)
    return plan_search(search, H100, overrides, WORKSPACE)


@pytest.mark.parametrize("limit", [None, 48 * KIB, 64 * KIB])
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_tile_plans_fit_the_card(card, limit):
    card = Overrides(shared_memory=limit).restrict(card)
    for n_queries, row_tiles, steps, row_tile in itertools.product(
        [1, 129, 384, 10_000], [1, 7, 4000], [*range(1, 28), 49, 1025], [64, 256]
    ):
        operand = "int8" if row_tile == 256 and n_queries != 384 else "float16"
        in_place = operand == "int8" and row_tiles == 7
        options = {"operand": operand, "in_place": in_place, "is_long": row_tiles == 4000}
        tiles = plan_tiles(card, n_queries, row_tiles, steps, row_tile=row_tile, **options)
        assert tiles.shared_bytes(steps) + 1024 * (in_place and tiles.wgmma) <= card.shared_memory
        assert not (in_place and tiles.wgmma) or (tiles.stage_steps % 2, tiles.cluster) == (0, 1)
        assert tiles.wgmma == (card.wgmma and not (in_place and limit))
        assert tiles.cluster == 1 or tiles.wgmma
        assert 1 <= tiles.blocks <= card.multiprocessors and tiles.blocks % tiles.cluster == 0
        assert 1 <= tiles.stage_steps <= 4 and 3 <= tiles.stages <= 14
        if tiles.wgmma:  # any other lead would deadlock the two warpgroups
            assert 0 <= tiles.lead <= min(-(-steps // tiles.stage_steps), tiles.stages - 1)
        else:  # the portable loop is compiled for these
            assert (tiles.stages, tiles.query_slots) in [(6, 1), (6, 0), (3, 0)]


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_workspace_stays_within_its_budget(card):
    kinds = itertools.cycle(
        [
            Screening(),
            Screening("rounded", excess=3),
            Screening("uint8", "in place"),
            Screening("rounded", "none"),
            Screening(storage="none"),
        ]
    )
    for n_queries, n_rows, width, k, itemsize, attempt in itertools.product(
        [1, 10**4, 10**7], [10**5, 10**8], [5, 4097], [1, 100, 50_000], [4, 8], [0, 1, 2]
    ):
        search = Search(
            n_queries, n_rows, width, k, itemsize, "screen", attempt, False, next(kinds)
        )
        chosen, size = sized_plan(exact_gpu, search, card, Overrides(), WORKSPACE)
        assert size <= WORKSPACE, chosen
        select = chosen.select if isinstance(chosen, DirectPlan) else chosen.finish
        assert select.capacity >= k + select.threads
        assert not select.in_shared or 2 * itemsize * select.capacity < card.shared_memory


def test_routes():
    assert isinstance(plan_for(), ScreenPlan)
    assert isinstance(plan_for(n_queries=1), ScreenPlan)
    assert isinstance(plan_for(width=3), TreePlan)
    assert isinstance(plan_for(width=3, k=100_000), DirectPlan)
    assert isinstance(plan_for(k=500_000), DirectPlan)
    assert isinstance(plan_for(n_queries=10, n_rows=1000), DirectPlan)


def test_later_attempts_leave_less_to_chance():
    first, second, third = (plan_for(k=100, attempt=attempt) for attempt in range(3))
    assert first.rank < second.rank == 100
    assert first.list_capacity < second.list_capacity
    assert isinstance(third, DirectPlan)


def test_overrides_reach_the_plan():
    assert plan_for().scan.wgmma
    assert not plan_for(tile_loop="mma").scan.wgmma
    assert plan_for(tile_loop="mma", shared_memory=64 * KIB).scan.shared_bytes(9) <= 64 * KIB
    assert isinstance(plan_for(search="direct"), DirectPlan)
    assert isinstance(plan_for(width=3, search="screen"), ScreenPlan)


def test_override_nests_and_restores():
    before = current_overrides()
    with override(tile_loop="mma"), override(search="direct"):
        assert current_overrides() == Overrides(search="direct", tile_loop="mma")
    assert current_overrides() == before


@pytest.mark.parametrize("choice", [{"search": "fast"}, {"tile_loop": 1}, {"shared_memory": 1}])
def test_impossible_overrides_are_refused(choice):
    with pytest.raises(ValueError, match=next(iter(choice))), override(**choice):
        pass


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_nearest_centre_plans_fit_the_card(card):
    for m, n, width, dtype in itertools.product(
        [1, 200_000, 10**8], [1, 256, 4096, 10**5], [1, 8, 16, 17, 128, 4097], ["f4", "f8"]
    ):
        chosen = planning.nearest_centre(m, n, width, dtype=dtype, card=card)
        assert 1 <= chosen.batch <= m
        if chosen.kernel == "direct":
            assert width * int(dtype[1]) <= 64
        if chosen.kernel == "tensor":
            assert n <= 65_536 and chosen.tiles.span * 256 >= n
            assert chosen.tiles.wgmma == card.wgmma
            assert chosen.tiles.shared_bytes(screen_steps(width)) <= card.shared_memory
        points = plan_sums(card, m, n)
        assert 8 * points + 5 * KIB <= card.shared_memory
        assert (points - 1).bit_length() + n.bit_length() <= 31


def test_the_two_blackwells_are_told_apart():
    def both(*shape):
        names = "sm_100", "sm_120"
        return [planning.nearest_centre(*shape, card=CARDS[name]) for name in names]

    large, small = both(10**6, 1024, 512)
    assert small.tiles.shared_bytes(33) <= 99 * KIB < large.tiles.shared_bytes(33)
    assert [chosen.kernel for chosen in both(10**6, 256, 8)] == ["tensor", "direct"]


@pytest.mark.parametrize("name", ["sm_120", "sm_121"])
def test_consumer_blackwell_is_fused_at_the_widths_of_codebooks(name):
    for m, n, width in itertools.product(
        [1000, 65_536, 200_000, 4 * 10**6], [16, 256, 512, 1024, 4096], range(1, 17)
    ):
        if width <= 8 or n >= 512:
            assert planning.nearest_centre(m, n, width, card=CARDS[name]).fused, (m, n, width)


def test_nearest_centre_kernels_on_the_h100():
    def kernel(*shape, **options):
        return planning.nearest_centre(*shape, **options, card=H100).kernel

    assert kernel(10**6, 64, 3) == kernel(10**6, 4096, 2) == "direct"
    assert kernel(10**6, 1024, 128) == kernel(10**6, 64, 3, metric="cosine") == "tensor"
    assert kernel(10**6, 1024, 128, metric="manhattan") == "unfused"
    assert kernel(10**4, 10**6, 128) == "search"
    with planning.override(nearest="direct"):
        assert kernel(10**6, 4096, 16) == "direct"
        assert kernel(10**6, 4096, 17) == "tensor"  # it cannot run this one


def test_a_plan_prints_its_choice():
    assert "kernel='tensor'" in str(planning.nearest_centre(10**6, 1024, 128, card=H100))
    with pytest.raises(ValueError, match="'n_centres' parameter of nearest_centre"):
        planning.nearest_centre(10, 0, 3, card=H100)
