"""Hand-made inverted lists, and a float64 model of what a backend must do with them.

Like ``oracle``, the model gives each estimate an interval, so that ties and near-ties may fall
either way and nothing else may.
"""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.codes import ProductCodec, ScalarCodec
from gpuknn._engines.codes.ops import make_coder
from gpuknn._engines.codes.types import Codes, Quantiser, Space
from gpuknn._engines.filters.ops import make_subset
from gpuknn._engines.ivf.ops import arrange_lists
from tests.helpers.oracle import check_neighbors, distance_dtype

# Of a product whose operands were rounded to fp16, relative to the product of their lengths.
FP16_ERROR = 2e-3
FLOAT32_ERROR = 1e-5
# Likewise for a query in int8, times the root of the columns: over 5 standard deviations.
INT8_ERROR = 0.05


class Case(NamedTuple):
    """Rows in clusters, one to a list, and a quantiser that suits them."""

    quantiser: Quantiser
    X: np.ndarray
    labels: np.ndarray

    def queries(self, rng, n, label=None):
        """Vectors among the rows of any list, or of this one."""
        X = self.X if label is None else self.X[self.labels == label]
        first, second = X[rng.integers(len(X), size=(2, n))]
        return first + (second - first) / 4


def make_case(
    rng,
    sizes=(90, 150, 40, 120),
    width=16,
    parts=8,
    bits=8,
    metric="euclidean",
    dtype="float32",
    rotate=False,
    offset=1.0,
    spread=3.0,
    scalar=False,
):
    """``bits=0`` makes flat lists, which have one part, as ``scalar`` ones do."""
    labels = rng.permutation(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
    anchors = offset * rng.normal(size=width) + spread * rng.normal(size=(len(sizes), width))
    anchors += 8 * spread * (dtype == "uint8")
    X = anchors[labels] + spread * rng.normal(size=(len(labels), width))
    if metric in ("cosine", "inner_product"):
        X *= rng.uniform(0.5, 2, size=(len(X), 1))
    X = X.astype(dtype)

    space = Space(
        Metric(metric),
        mean=features(X, metric).mean(axis=0),
        scale=4.0 if metric == "cosine" else power_of_two(1 / spread),
        rotation=np.linalg.qr(rng.normal(size=(width, width)))[0].astype("f4") if rotate else None,
        parts=parts if bits and not scalar else 1,
        signs=rng.choice(np.int8([-1, 1]), (3, -(-width // 32) * 32)) if scalar else None,
    )
    centres = points(space, anchors).astype(np.float32)
    usual = np.linalg.norm(points(space, X) - centres[labels], axis=1).mean()
    codec = ScalarCodec(bits) if scalar else None
    if bits and not scalar:
        used = np.isin(np.arange(parts * space.part_width), space.places()).reshape(parts, 1, -1)
        codebooks = rng.normal(size=(parts, 2**bits, space.part_width)) * used * 64 / width**0.5
        codec = ProductCodec(codebooks.astype(np.float16))
    return Case(Quantiser(space, centres, power_of_two(64 / usual), codec), X, labels)


def power_of_two(value):
    return 2.0 ** round(np.log2(value))


def features(X, metric):
    X = X.astype(np.float64)
    if metric != "cosine":
        return X
    lengths = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(lengths == 0, 1, lengths)


def oriented(space, vectors):
    result = np.zeros((len(vectors), space.columns))
    result[:, space.places()] = vectors if space.rotation is None else vectors @ space.rotation.T
    return result if space.signs is None else mixed(space.signs, result)


def mixed(signs, vectors):
    """One level of butterflies at a time, on columns."""
    columns = np.arange(signs.shape[1])
    for turn, flips in enumerate(signs):
        vectors = vectors * flips
        order = np.roll(columns, -32 * (turn * len(columns) // 96))
        for step in 2 ** np.arange((len(columns) - 1).bit_length()):
            places = columns[columns & step > 0]
            low, high = vectors[:, order[places - step]], vectors[:, order[places]]
            vectors[:, order[places - step]] = (low + high) / 2**0.5
            vectors[:, order[places]] = (low - high) / 2**0.5
    return vectors


@functools.cache
def _scalar_places(bits):
    """For each of 32 columns, where each bit of its code is among a step's, highest first."""
    widths = [4] * (bits // 4) + [2] * (bits // 2 % 2) + [1] * (bits % 2)
    places = []
    for word, byte in np.ndindex(8, 4):
        first = 0
        for width in widths:
            stored, shift = divmod(word * width, 8)
            places += [32 * (first + stored) + 8 * byte + shift + i for i in range(width)][::-1]
            first += width
    return np.reshape(places, (32, bits))


def scalar_residuals(codes, bits):
    """Decode scalar codes bit by bit."""
    stream = np.unpackbits(codes[:, :-4], axis=1, bitorder="little").reshape(-1, 32 * bits)
    weights = np.array([-128, 64, 32, 16, 8, 4, 2, 1, 0])
    integers = stream[:, _scalar_places(bits)] @ weights[:bits] + weights[bits]
    return integers.reshape(len(codes), -1) * codes[:, -4:].copy().view("<f4").astype(float)


def points(space, X):
    centred = features(X, space.metric.name) - space.mean
    return oriented(space, centred * space.scale).clip(-(2.0**40), 2.0**40)


def residuals(quantiser, X, labels):
    gaps = points(quantiser.space, X) - quantiser.centres[labels]
    return (quantiser.gain * gaps).clip(-(2.0**15), 2.0**15)


def unpack(codes, parts, bits):
    """Read each row as one little-endian integer, whose spare bits must be 0."""
    assert codes.dtype == np.uint8 and codes.shape[1] == -(-parts * bits // 8)
    rows = [int.from_bytes(row.tobytes(), "little") for row in codes]
    assert max(rows) < 2 ** (parts * bits), "spare bits are set"
    return np.array([[(row >> j * bits) % 2**bits for j in range(parts)] for row in rows])


def decoded(quantiser, X, codes):
    """The residuals that host ``codes`` stand for. Flat lists stand for the rows themselves."""
    space, codebooks = quantiser.space, quantiser.codebooks
    if space.signs is not None:
        return scalar_residuals(codes.codes, quantiser.bits)
    if codebooks is None:
        return residuals(quantiser, X, codes.labels)
    words = codebooks[np.arange(space.parts), unpack(codes.codes, space.parts, quantiser.bits)]
    words = words.reshape(len(X), -1).astype(np.float64)
    return np.pad(words, [(0, 0), (0, space.columns - words.shape[1])])


def to_host(backend, quantiser, codes):
    """Flat codes are a backend's own affair, so they are left out."""
    labels, norms = backend.to_numpy(codes.labels), backend.to_numpy(codes.norms)
    if quantiser.codec is None:
        return Codes(labels, np.empty((len(labels), 0), np.uint8), norms)
    return Codes(labels, backend.to_numpy(codes.codes), norms)


class Index:
    """A case in a backend's lists, with each row in the list of its cluster."""

    def __init__(self, backend, case, vectors="device"):
        self.backend, self.quantiser, self.X = backend, case.quantiser, case.X
        self.metric = case.quantiser.space.metric.name
        coder, rows = make_coder(backend, case.quantiser), backend.asarray(case.X, case.X.dtype)
        codes = coder.encode(rows, case.labels)
        if vectors == "host":
            rows = backend.host_empty(case.X.shape, case.X.dtype)
            rows[...] = case.X
        self.lists = arrange_lists(backend, coder, [codes], rows if vectors else None)
        self.codes = to_host(backend, case.quantiser, codes)
        self._residuals = decoded(case.quantiser, case.X, self.codes) / case.quantiser.gain
        # An estimate from scalar codes takes the true residual's length, and not the decoded one's.
        self._excess = 0
        if case.quantiser.space.signs is not None:
            true = residuals(case.quantiser, case.X, case.labels) / case.quantiser.gain
            self._excess = (np.square(self._residuals) - np.square(true)).sum(axis=1)

    def search(self, Q, k, n_probes, n_candidates, mask=None, min_allowed=0):
        filtering = () if mask is None else (make_subset(self.backend, mask), min_allowed)
        queries = self.backend.asarray(Q, Q.dtype)
        result = self.lists.search(queries, k, n_probes, n_candidates, *filtering)
        return tuple(map(self.backend.to_numpy, result))

    def check(self, Q, k, n_probes, n_candidates, mask=None, min_allowed=0):
        """Search, assert that the answer is one that `Lists.search` allows, and return it."""
        distances, indices = result = self.search(Q, k, n_probes, n_candidates, mask, min_allowed)
        mask = np.ones(len(self.X), bool) if mask is None else mask
        assert distances.shape == indices.shape == (len(Q), k)
        assert (distances.dtype, indices.dtype) == (distance_dtype(Q), np.int64)
        assert indices.min() >= 0 and indices.max() < len(self.X), "row number out of range"
        assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(), "row returned twice"
        assert (np.lexsort((indices, distances)) == np.arange(k)).all(), "not by (distance, row)"
        assert mask[indices].all(), "a row is not allowed"
        for i, (query, found, rows) in enumerate(zip(Q[:, None], *result, strict=True)):
            try:
                self._check_query(query, found, rows, n_probes, n_candidates, mask, min_allowed)
            except AssertionError as error:
                error.add_note(f"query {i}: rows {rows} of lists {self.codes.labels[rows]}")
                raise
        return result

    def _check_query(self, query, found, rows, n_probes, n_candidates, mask, min_allowed):
        k = len(rows)
        probed = self._probed(query, n_probes, mask, min(max(k, min_allowed), mask.sum()))
        surely, possibly = (lists[self.codes.labels] & mask for lists in probed)
        assert possibly[rows].all(), "a row is from a list that is not probed"
        lower, upper = self._estimates(query)
        must, may = _among_first(n_candidates or k, lower, upper, surely, possibly)
        assert may[rows].all(), f"rows {rows[~may[rows]]} are not candidates"
        if n_candidates is not None:
            pool = np.union1d(rows, np.flatnonzero(must))
            answer = found[None], pool.searchsorted(rows)[None]
            check_neighbors(answer, query, self.X[pool], k, self.metric)
            return
        missed = np.setdiff1d(np.flatnonzero(must), rows)
        assert not missed.size, f"rows {missed} are missed"
        low, high = self._as_distances(lower[rows]), self._as_distances(upper[rows])
        for j in np.flatnonzero(~((low <= found) & (found <= high)))[:1]:
            raise AssertionError(f"row {rows[j]}: {found[j]} is outside [{low[j]}, {high[j]}]")

    def _probed(self, query, n_probes, mask, minimum):
        """Mark the lists that are surely probed, and those that possibly are."""
        centres = self.quantiser.centres
        point, lengths = self._point(query), np.linalg.norm(centres, axis=1)
        if self.metric == "inner_product":
            costs, slack = -centres @ point, FLOAT32_ERROR * np.linalg.norm(point) * lengths
        else:
            costs = cdist([point], centres)[0]
            slack = FLOAT32_ERROR * (np.linalg.norm(point) + lengths)
        sizes, every = np.bincount(self.codes.labels[mask], minlength=len(centres)), lengths >= 0
        counts = [n_probes << doublings for doublings in range(len(centres).bit_length() + 1)]
        steps = [_among_first(n, costs - slack, costs + slack, every, every) for n in counts]
        surely = next(must for must, may in steps if sizes[may].sum() >= minimum)
        return surely, next(may for must, may in steps if sizes[must].sum() >= minimum)

    def _point(self, query):
        if self.metric == "inner_product":
            return oriented(self.quantiser.space, query.astype(np.float64))[0]
        return points(self.quantiser.space, query)[0]

    def _estimates(self, query):
        """Bound the estimate for each row. Under both euclidean metrics it is squared."""
        space, centres, _, codec = self.quantiser
        point, centres = self._point(query), centres[self.codes.labels].astype(np.float64)
        rounding = 0 if self.backend.name == "cpu" else FP16_ERROR
        if rounding and space.signs is not None:
            rounding = (
                INT8_ERROR / space.columns**0.5 * (1 if self.metric == "inner_product" else 2)
            )
        q, c, r = (np.linalg.norm(A, axis=-1) for A in (point, centres, self._residuals))
        if self.metric == "inner_product":
            shifts = query[0] * space.mean
            values = -(centres + self._residuals) @ point / space.scale - shifts.sum()
            slack = q * (rounding * r + FLOAT32_ERROR * (c + r)) / space.scale
            slack += np.finfo(np.float32).eps * 4 * np.abs(shifts).sum()
            return values - slack, values + slack
        if self.metric == "cosine" and not query.any():
            return np.ones((2, len(centres)))
        a = np.linalg.norm(point - centres, axis=1)
        values = np.square(point - centres - self._residuals).sum(axis=1) - self._excess
        slack = rounding * r * (a + (r / 2 if codec is None else 0))
        slack += FLOAT32_ERROR * (a + r) * (a + r + (q + c) / 8)
        unit = space.scale**2
        if self.metric == "cosine":
            values += unit * ~self.X.any(axis=1)
            slack += FLOAT32_ERROR * values
            unit *= 2
        return (values - slack) / unit, (values + slack) / unit

    def _as_distances(self, estimates):
        if self.metric == "inner_product":
            return estimates
        estimates = estimates.clip(0, 2 if self.metric == "cosine" else np.inf)
        return np.sqrt(estimates) if self.metric == "euclidean" else estimates


def _among_first(count, lower, upper, surely, possibly):
    """Of the items that surely or possibly compete, mark those that must and may come first."""
    uppers = np.sort(np.append(upper[surely], np.full(count, np.inf)))
    lowers = np.sort(np.append(lower[possibly], np.full(count + 1, np.inf)))
    return surely & (upper < lowers[count]), possibly & (lower <= uppers[count - 1])


flat_and_coded = pytest.mark.parametrize("bits", [0, 8], ids=["flat", "coded"])

AWKWARD_SIZES = [1, 0, 3, 255, 256, 0, 257, 600]

# (width, parts) by part width. The narrow parts leave a ragged last group of 8 columns.
LAYOUTS = {1: (13, 13), 2: (21, 11), 4: (19, 5), 8: (23, 3), 16: (41, 3), 24: (45, 2)}


@pytest.fixture
def backend(list_route):
    backend = select_backend(list_route)
    with backend.scope(None):
        yield backend
