"""Searching inverted lists within a margin, against a model."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from gpuknn._core.base.types import BadValueError
from gpuknn._engines.filters.ops import make_subset
from gpuknn._engines.index.margins import DECLINED, DOUBTFUL, SURE, Margin
from gpuknn._engines.ivf.ops import FAIR_SHARE, min_anchor_size
from tests.helpers.list_model import Index, make_case
from tests.helpers.list_model import backend as backend
from tests.helpers.oracle import METRICS, assert_same_bits
from tests.helpers.routes import EMULATED

pytestmark = pytest.mark.small

SIZES = [60, 0, 3, 45, 270, 50, 0, 70, 40, 55, 2, 65]


def attempt(index, Q, k, n_probes, n_candidates, margin, blur=0.0, mask=None):
    backend = index.backend
    allowed = None if mask is None else make_subset(backend, mask)
    distances, indices, verdicts, efforts = index.lists.attempt(
        backend.asarray(Q, Q.dtype), k, n_probes, n_candidates, margin, blur, allowed
    )
    verdicts = np.full(len(Q), SURE) if verdicts is None else verdicts
    return backend.to_numpy(distances), backend.to_numpy(indices), verdicts, efforts


def lists_within(index, query, n_probes, share, mask):
    """Mark the lists that `Lists.attempt` probes."""
    centres, labels = index.quantiser.centres, index.codes.labels
    point, sizes = index._point(query[None]), np.bincount(labels[mask], minlength=len(centres))
    by_product = index.metric == "inner_product"
    gaps = -centres @ point if by_product else cdist([point], centres, "sqeuclidean")[0]
    whole = np.bincount(labels, minlength=len(centres))
    may_anchor = (whole >= min_anchor_size(whole)) & (sizes >= FAIR_SHARE * mask.mean() * whole)
    anchor = np.where(may_anchor, gaps, np.inf).argmin()
    length = np.linalg.norm(index._residuals[labels == anchor], axis=1).mean()
    step = index.quantiser.space.steps(query[None])[0]
    unit = step * np.linalg.norm(point) if by_product else gaps[anchor] + 2 * length**2
    probed = (gaps <= gaps[anchor] + share * unit) & (sizes > 0)
    probed[np.argsort(gaps)[:n_probes]] = True
    return probed


def check(index, Q, k, n_probes, margin, mask=None):
    """With every probed row measured, an answer is the exact one among the lists of its margin."""
    everything = np.ones(len(index.X), bool)
    found = attempt(index, Q, k, n_probes, len(index.X), margin._replace(counts=True), mask=mask)
    mask = everything if mask is None else mask
    for query, distances, rows, verdict, effort in zip(Q, *found, strict=True):
        probed = lists_within(index, query, n_probes, margin.share, mask)
        assert effort == probed.sum()
        assert verdict == (DECLINED if effort > margin.maximum else SURE)
        if verdict == SURE:
            among = mask & probed[index.codes.labels]
            expected = index.search(query[None], k, len(probed), int(among.sum()), among)
            assert_same_bits((distances[None], rows[None]), expected)
        else:
            assert set(distances) == {np.inf} and set(rows) == {-1}
    return found[3]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("bits", [0, 8])
def test_a_margin_reaches_its_lists(backend, rng, metric, bits):
    case = make_case(rng, SIZES, metric=metric, bits=bits)
    share = 0.6 if metric == "inner_product" else 0.4
    efforts = check(Index(backend, case), case.queries(rng, 8), 5, 2, Margin(share, 12, 4))
    assert len(set(efforts)) > 2


@pytest.mark.skipif(EMULATED, reason="so many lists take the emulator long")
def test_a_margin_among_more_lists_than_a_block_has_flags_for(backend, rng):
    case = make_case(rng, [2] * 2200)
    efforts = check(Index(backend, case), case.queries(rng, 20), 3, 2, Margin(0.5, 300, 20))
    assert efforts.max() > 10


def test_a_margin_is_measured_from_a_list_with_allowed_rows(backend, rng):
    case = make_case(rng, SIZES)
    mask = np.isin(case.labels, [0, 5, 9, 11]) | (rng.random(len(case.X)) < 0.02)
    check(Index(backend, case), case.queries(rng, 8, label=4), 5, 1, Margin(0.1, 12, 3), mask)


def test_a_query_with_too_many_lists_is_declined(backend, rng):
    case = make_case(rng, SIZES)
    efforts = check(Index(backend, case), case.queries(rng, 12), 5, 1, Margin(0.25, 4, 2))
    assert efforts.min() <= 4 < efforts.max()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_usual_effort_changes_no_answer(backend, rng, dtype):
    """A batch that has planned for far too few lists defers most of its queries."""
    case = make_case(rng, SIZES, dtype=dtype)
    index, Q = Index(backend, case), case.queries(rng, 40)
    scant, ample = (attempt(index, Q, 5, 1, 20, Margin(0.6, 12, usual, True)) for usual in (1, 12))
    assert scant[3].mean() > 4
    for ours, theirs in zip(scant, ample, strict=True):
        assert_array_equal(ours, theirs)


def test_lists_with_too_few_rows_are_widened(backend, rng):
    case = make_case(rng, [9] * 8)
    index, Q = Index(backend, case), case.queries(rng, 4)
    found = attempt(index, Q, len(case.X), 1, len(case.X), Margin(0.01, 8, 1))
    assert_same_bits(found[:2], index.search(Q, len(case.X), 8, len(case.X)))


@pytest.mark.parametrize("k", [1, 10])
def test_rows_that_share_their_codes_are_doubtful(backend, rng, k):
    case = make_case(rng, [100, 100, 100], parts=16)
    X, is_tight = case.X.copy(), case.labels == 0
    X[is_tight] = X[is_tight][0] + 1e-4 * rng.normal(size=(100, 16))
    index = Index(backend, case._replace(X=X))
    Q = np.vstack([X[is_tight][:4], case.queries(rng, 4, label=1)])
    verdicts = attempt(index, Q, k, 1, k + 12, Margin(0.01, 3, 1), blur=0.5)[2]
    assert_array_equal(verdicts, [DOUBTFUL] * 4 + [SURE] * 4)
    assert_array_equal(attempt(index, Q, k, 1, k + 12, Margin(0.01, 3, 1))[2], SURE)


def test_copies_are_not_doubtful(backend, rng):
    case = make_case(rng, [100, 100])
    X = np.where((case.labels == 0)[:, None], case.X[case.labels == 0][0], case.X)
    index, Q = Index(backend, case._replace(X=X)), X[case.labels == 0][:3] + np.float32(0.1)
    assert_array_equal(attempt(index, Q, 5, 1, 20, Margin(0.01, 2, 1), blur=0.5)[2], SURE)


def test_queries_are_checked(backend, rng):
    case = make_case(rng, SIZES)
    Q = case.queries(rng, 3)
    Q[1, 2] = np.nan
    with pytest.raises(BadValueError):
        attempt(Index(backend, case), Q, 5, 1, 20, Margin(0.3, 4, 2))
