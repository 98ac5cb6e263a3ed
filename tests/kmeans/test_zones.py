"""Lloyd's iteration gives the same bits when it skips zones of centres."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn import KMeans, config_context, planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Overrides
from gpuknn._engines.kmeans import plan
from gpuknn._engines.kmeans.gpu.zones import Zones
from gpuknn._engines.kmeans.zoning import are_unrelated, zone_order
from tests.helpers.bounds import H100, assert_any_moves_are_followed, assert_same_fits, rows

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def shares(gpu_device, monkeypatch):
    """The share of the plain products that each labelling took, after the first with zones."""
    seen, share_of_plain = [], Zones._share_of_plain

    def spy(self, count):
        share = share_of_plain(self, count)
        seen.extend([share] * self._zones.has_bounds)
        return share

    monkeypatch.setattr(Zones, "_share_of_plain", spy)
    return seen


@pytest.mark.small
@pytest.mark.parametrize(
    "kind, metric, nearest, max_zones",
    [("plain", "euclidean", "tensor", 3), ("outliers", "cosine", "search", 2)],
)
def test_zoned_fit_is_the_plain_one(shares, monkeypatch, rng, kind, metric, nearest, max_zones):
    monkeypatch.setattr(plan, "_MAX_ZONES", max_zones)
    monkeypatch.setattr(plan, "_ZONE_BATCH", 512)
    X, weights = rows(rng, kind, 901, 8), rng.uniform(0.5, 2, 901)
    assert_same_fits(X, 530, weights, "zones", nearest, metric=metric, max_iter=3)
    assert min(shares) < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["plain", "ties", "outliers", "tight", "doubles", "huge"])
@pytest.mark.parametrize("n_clusters, width", [(300, 12), (1500, 100), (2500, 36), (1100, 300)])
def test_zoned_fits_of_many_rows_are_the_plain_ones(
    shares, monkeypatch, rng, n_clusters, width, kind, metric
):
    monkeypatch.setattr(plan, "_MAX_ZONES", 6)
    monkeypatch.setattr(plan, "_ZONE_BATCH", 30_000)
    X = rows(rng, kind, 50_001, width)
    with planning.override(tile_loop="mma" if kind == "doubles" else None):
        options = {"metric": metric, "max_iter": 8, "balanced": width == 36}
        assert_same_fits(X, n_clusters, None, "zones", **options)
    assert kind != "plain" or min(shares) < 0.8


@pytest.mark.gpu
def test_zones_take_more_centres_than_the_fused_kernel(shares, rng):
    X = rows(rng, "plain", 600_000, 24) + rng.normal(0, 0.1, (600_000, 24)).astype("f4")
    assert_same_fits(X, 70_000, None, None, None, max_iter=5)
    assert max(shares) < 0.2


@pytest.mark.gpu
def test_zones_are_given_up_where_every_zone_is_near(shares, rng):
    X = rng.standard_normal((530_000, 100), "f4")
    assert_same_fits(X, 30_000, None, None, None, max_iter=5)
    assert len(shares) == 1 and 0.6 < shares[0] < 1.01


@pytest.mark.small
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["plain", "ties", "outliers", "tight", "doubles", "subnormal"])
def test_zones_hold_under_any_moves(shares, rng, kind, metric):
    assert_any_moves_are_followed(rng, kind, metric, "zones", 300, 270)
    assert shares or kind == "tight"


@pytest.mark.small
def test_each_run_draws_its_own_zones(gpu_device, monkeypatch, rng):
    drawn = []
    monkeypatch.setattr(
        "gpuknn._engines.kmeans.gpu.zones.zone_order",
        lambda centres, size: drawn.append(centres) or zone_order(centres, size),
    )
    X, models = rows(rng, "plain", 200, 8), []
    for prunes in (False, "zones"):
        with planning.override(prunes=prunes):
            models.append(KMeans(40, init="random", n_init=3, max_iter=3, random_state=0).fit(X))
    assert len(drawn) == 3
    assert_array_equal(*(model.labels_ for model in models))


@pytest.mark.small
def test_a_fit_goes_on_without_zones_that_do_not_fit(shares, rng, monkeypatch):
    monkeypatch.setattr("gpuknn._engines.kmeans.gpu.points._SPARE_BYTES", 1 << 20)
    with config_context(memory_limit=1 << 26):
        assert_same_fits(rows(rng, "plain", 100, 8), 4, None, "zones", max_iter=4)
    assert not shares


@pytest.mark.parametrize("width", [4, 48])
def test_zones_hold_centres_that_are_close(rng, width):
    crowd = rng.permutation(np.arange(1100) // 256)
    centres = 9 * crowd[:, None] + rng.normal(size=(1100, width))
    order = zone_order(centres, 256)
    assert all(np.ptp(zone) <= 1 for zone in np.split(crowd[order], range(256, 1100, 256)))
    assert not are_unrelated(centres, centres + rng.normal(size=centres.shape))
    assert are_unrelated(centres, rng.permutation(centres))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["ties", "outliers", "doubles", "huge", "subnormal", "same"])
def test_any_centres_have_an_order(rng, kind):
    centres = rows(rng, kind, 700, 40) * float(kind != "same")
    assert_array_equal(np.sort(zone_order(centres, 256)), np.arange(700))


def test_the_planner_takes_zones_for_many_centres():
    def planned(*sizes, **options):
        return plan.plan_zones(plan.NearestCentre(*sizes, **options), H100, Overrides(), 1 << 28)

    assert planned(10**7, 1024, 96) is planned(10**5, 32768, 96) is None
    assert planned(10**7, 32768, 96, trusting=True) is None
    assert planned(10**7, 32768, 96, metric=Metric("inner_product")) is None
    for n_centres in (32768, 65537, 10**6):
        zones = planned(10**7, n_centres, 96)
        assert zones.n_zones <= 256 and zones.n_zones * zones.tiles.span * 256 >= n_centres
        assert zones.are_kept == (n_centres <= 65536)
