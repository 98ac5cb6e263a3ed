"""Plans for cards that need not be present."""

import itertools

import pytest

from gpuknn._backends import plan
from gpuknn._backends.gpu import runtime
from gpuknn._backends.gpu.views import Matrix
from gpuknn._backends.plan import Card, Overrides, Search, plan_search, plan_tiles
from gpuknn._backends.protocol import Metric

KIB = 1024
CARDS = {
    "sm_75": Card("T4", (7, 5), 40, 64 * KIB, False),
    "sm_80": Card("A100", (8, 0), 108, 163 * KIB, False),
    "sm_86": Card("RTX 3090", (8, 6), 82, 99 * KIB, False),
    "sm_89": Card("L40S", (8, 9), 142, 99 * KIB, False),
    "sm_90": Card("H100", (9, 0), 132, 227 * KIB, True),
    "sm_90 from PTX": Card("H100", (9, 0), 132, 227 * KIB, False),
    "sm_100": Card("B200", (10, 0), 148, 227 * KIB, False),
    "sm_120": Card("RTX 5090", (12, 0), 170, 99 * KIB, False),
    "sm_121": Card("GB10", (12, 1), 48, 99 * KIB, False),
}
H100 = CARDS["sm_90"]
WORKSPACE = 400 << 20


def plan_for(n_queries=10_000, n_rows=10**6, width=128, k=10, attempt=0, **forced):
    overrides = Overrides(**forced)
    structure = plan.plan_structure(width, Metric("euclidean"), overrides)
    search = Search(n_queries, n_rows, width, k, 4, structure, attempt)
    return plan_search(search, H100, overrides, WORKSPACE)


@pytest.mark.parametrize("limit", [None, 48 * KIB, 64 * KIB])
@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_tile_plans_fit_the_card(card, limit):
    card = Overrides(shared_memory=limit).restrict(card)
    for n_queries, row_tiles, steps in itertools.product(
        [1, 129, 384, 10_000], [1, 7, 4000], [*range(1, 22), 49, 1025]
    ):
        tiles = plan_tiles(card, n_queries, row_tiles, steps)
        assert tiles.shared_bytes(steps) <= card.shared_memory
        assert tiles.wgmma == card.wgmma
        assert tiles.cluster == 1 or tiles.wgmma
        assert 1 <= tiles.blocks <= card.multiprocessors and tiles.blocks % tiles.cluster == 0
        assert 1 <= tiles.stage_steps <= 4 and 3 <= tiles.stages <= 14
        if tiles.wgmma:  # any other lead would deadlock the two warpgroups
            assert 0 <= tiles.lead <= min(-(-steps // tiles.stage_steps), tiles.stages - 1)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_workspace_stays_within_its_budget(card):
    try:
        native = runtime.import_native()
    except runtime.UnusableGpuError as error:
        pytest.skip(str(error))
    for n_queries, n_rows, width, k, itemsize, attempt in itertools.product(
        [1, 10**4, 10**7], [10**5, 10**8], [5, 4097], [1, 100, 50_000], [4, 8], [0, 1, 2]
    ):
        search = Search(n_queries, n_rows, width, k, itemsize, "screen", attempt)
        chosen = plan_search(search, card, Overrides(), WORKSPACE)
        batch = Matrix(0, width, itemsize == 8, 0, min(n_queries, chosen.batch))
        screened = isinstance(chosen, plan.ScreenPlan)
        size = native.screened_search_bytes if screened else native.direct_search_bytes
        assert size(batch, chosen) <= WORKSPACE, chosen
        select = chosen.finish if screened else chosen.select
        assert select.capacity >= k + select.threads
        assert not select.in_shared or 2 * itemsize * select.capacity < card.shared_memory


def test_routes():
    assert isinstance(plan_for(), plan.ScreenPlan)
    assert isinstance(plan_for(n_queries=1), plan.ScreenPlan)
    assert isinstance(plan_for(width=3), plan.TreePlan)
    assert isinstance(plan_for(width=3, k=100_000), plan.DirectPlan)
    assert isinstance(plan_for(k=500_000), plan.DirectPlan)
    assert isinstance(plan_for(n_queries=10, n_rows=1000), plan.DirectPlan)


def test_later_attempts_leave_less_to_chance():
    first, second, third = (plan_for(k=100, attempt=attempt) for attempt in range(3))
    assert first.rank < second.rank == 100
    assert first.list_capacity < second.list_capacity
    assert isinstance(third, plan.DirectPlan)


def test_overrides_reach_the_plan():
    assert plan_for().scan.wgmma
    assert not plan_for(tile_loop="mma").scan.wgmma
    assert plan_for(tile_loop="mma", shared_memory=64 * KIB).scan.shared_bytes(9) <= 64 * KIB
    assert isinstance(plan_for(search="direct"), plan.DirectPlan)
    assert isinstance(plan_for(width=3, search="screen"), plan.ScreenPlan)


def test_override_nests_and_restores():
    before = plan.current_overrides()
    with plan.override(tile_loop="mma"), plan.override(search="direct"):
        assert plan.current_overrides() == Overrides(search="direct", tile_loop="mma")
    assert plan.current_overrides() == before


@pytest.mark.parametrize("choice", [{"search": "fast"}, {"tile_loop": 1}, {"shared_memory": 1}])
def test_impossible_overrides_are_refused(choice):
    with pytest.raises(ValueError, match=next(iter(choice))), plan.override(**choice):
        pass
