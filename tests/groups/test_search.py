"""A search within groups gives the bits of an exact search of each group alone."""

import numpy as np
import pytest

from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Card, Overrides, override
from gpuknn._engines.exact import knn_among
from gpuknn._engines.filters import make_subset
from gpuknn._engines.groups import NOWHERE, GroupedSearch, Grouping, plan, search
from tests.helpers.ops import backend_of, download, small, upload
from tests.helpers.oracle import assert_same_bits


def check(device, rng, rows, sizes, queries, k, metric="euclidean", mask=None, is_resident=True):
    """Return the sizes of the subsets that were searched by themselves."""
    members = [np.sort(rng.permutation(len(rows))[:size]) for size in sizes]
    grouping = Grouping(np.concatenate(members), np.cumsum([0, *sizes]))
    groups = rng.permutation(len(queries)) % (len(sizes) + 1)
    groups[rng.random(len(queries)) < 0.4] = 0
    metric, alone = Metric(metric), []
    with backend_of(device) as backend:
        placed = upload(backend, rows)

        def searcher(count, subset, _):
            alone.append(subset.count)
            return lambda some: knn_among(backend, placed, metric, some, count, subset)

        allowed = None if mask is None else make_subset(backend, mask)
        grouped = GroupedSearch(
            backend, grouping, len(rows), placed, is_resident, metric, k, allowed, searcher
        )
        found = download(backend, grouped.search(upload(backend, queries), groups))
        expected = np.full_like(found[0], np.inf), np.full_like(found[1], NOWHERE)
        for group, own in enumerate(members):
            own, places = own if mask is None else own[mask[own]], np.flatnonzero(groups == group)
            if len(places) and (count := min(k, len(own))):
                some, theirs = upload(backend, queries[places]), upload(backend, rows[own])
                true = download(backend, knn_among(backend, theirs, metric, some, count, None))
                expected[0][places, :count], expected[1][places, :count] = true[0], own[true[1]]
    assert_same_bits(found, expected)
    return alone


def normal(rng, count, width, dtype=np.float32):
    return rng.normal(size=(count, width)).astype(dtype)


@pytest.mark.parametrize("metric", small("euclidean", "cosine", "inner_product", "manhattan"))
def test_groups_of_every_size(device, rng, metric):
    rows, queries = normal(rng, 1500, 20) + 1, normal(rng, 150, 20)
    alone = check(device, rng, rows, [1400, 3, 128, 129, 256, 257], queries, 4, metric)
    assert not alone or metric == "manhattan"


@pytest.mark.parametrize("share", small(0.5, 0.01))
def test_only_allowed_rows_are_found(device, rng, share):
    rows, mask = normal(rng, 700, 9), rng.random(700) < share
    check(device, rng, rows, [600, 40, 200], normal(rng, 20, 9), 5, mask=mask)


@pytest.mark.parametrize("dtype", small("float16", "uint8", "float64"))
def test_rows_of_other_types(device, rng, dtype):
    rows = rng.integers(0, 9, size=(400, 7)).astype(dtype)
    check(device, rng, rows, [300, 20], normal(rng, 9, 7, np.float64), 3)


@pytest.mark.small
def test_bits(device, rng):
    rows, queries = (rng.integers(0, 256, (n, 5), np.uint8) for n in (300, 8))
    check(device, rng, rows, [200, 10], queries, 3, "bitwise_hamming")


@pytest.mark.small
def test_copies_that_overflow_a_list_are_measured_or_left_to_another_search(
    device, rng, monkeypatch
):
    monkeypatch.setattr(plan, "_MAX_MEASURED", 1200)
    rows = np.ones((1500, 3), np.float32)
    alone = check(device, rng, rows, [1500, 1100], normal(rng, 7, 3), 2)
    assert alone == ([] if device == "cpu" else [1500])


@pytest.mark.small
def test_groups_that_do_not_stay_are_prepared_a_few_at_a_time(device, rng, monkeypatch):
    monkeypatch.setattr(search, "_PART_BYTES", 60_000)
    sizes, rows = [900, 150, 2, 140, 30, 200], normal(rng, 1000, 8)
    queries, mask = normal(rng, 30, 8), np.arange(1000) % 5 > 0
    assert check(device, rng, rows, sizes, queries, 3, is_resident=False) == [900]
    assert len(check(device, rng, rows, sizes, queries, 3, mask=mask, is_resident=False)) == 1


def test_a_large_group_with_many_queries_gets_its_own_search(device, rng, monkeypatch):
    monkeypatch.setattr(search, "_GPU_LARGE_WORK", 1e5)
    monkeypatch.setattr(search, "_CPU_LARGE_WORK", 1e5)
    assert check(device, rng, normal(rng, 900, 8), [800, 20], normal(rng, 60, 8), 3) == [800]


@pytest.mark.gpu
@pytest.mark.parametrize("forced", [{}, {"tile_loop": "mma", "shared_memory": 65536}], ids=str)
@pytest.mark.parametrize("width, k", [(3, 1), (128, 10), (100, 300), (700, 10), (16, 5000)])
def test_many_groups_on_a_card(rng, forced, width, k):
    sizes = [30_000 // rank for rank in range(1, 300, 7)]
    with override(**forced):
        check("cuda", rng, normal(rng, 40_000, width), sizes, normal(rng, 900, width), k)


@pytest.mark.parametrize("workspace", [1 << 15, 1 << 22, 400 << 20])
def test_a_plan_has_room_for_the_work_of_any_batch(rng, workspace):
    card, tiles = Card("", (9, 0), 132, 227 << 10, True), 2000 // np.arange(1, 400) ** 2
    shape = plan.GroupSearch(5000, 64, 10, 4, len(tiles), int(tiles.sum()), int(tiles.max()), True)
    planned = plan.plan_groups(shape, card, Overrides(), workspace)
    for n_asked in (1, 3, 40, len(tiles)):
        counts = np.bincount(rng.integers(n_asked, size=planned.screen.batch), minlength=len(tiles))
        ends, has_work = counts.cumsum(), (counts > 0) & (tiles > 0)
        segments = has_work * ((ends - 1) // 128 - (ends - counts) // 128 + 1)
        assert segments.sum() <= planned.max_segments
        assert (segments * -(-tiles // planned.screen.scan.span)).sum() <= planned.max_items
