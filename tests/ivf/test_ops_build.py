"""The backend operations that build inverted lists, against a float64 model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpuknn._core.base.types import BadValueError, Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.codes.ops import make_coder, project_rows, split_residuals
from gpuknn._engines.codes.types import Codes
from gpuknn._engines.exact.ops import knn, prepare_index
from gpuknn._engines.ivf.ops import arrange_lists
from gpuknn._engines.kmeans.ops import make_partition, nearest_centres
from tests.helpers import list_model as model
from tests.helpers.list_model import (
    AWKWARD_SIZES,
    FLOAT32_ERROR,
    FP16_ERROR,
    LAYOUTS,
    Index,
    flat_and_coded,
    make_case,
    to_host,
)
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors

small = pytest.mark.small


@pytest.fixture
def backend(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


def upload(backend, X):
    return backend.asarray(X, X.dtype)


def check_points(backend, space, X):
    result = backend.to_numpy(project_rows(backend, space, upload(backend, X)))
    expected = model.points(space, X)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    assert not np.delete(result, space.places(), axis=1).any(), "padding is not 0"
    sizes = np.linalg.norm(expected, axis=1, keepdims=True)
    sizes += space.scale * (space.metric.name == "cosine")
    assert (np.abs(result - expected) <= 2e-6 * sizes).all()


def check_nearest(vectors, centres, labels, scale=0):
    """Up to ties, and to rounding in vectors that were worked out from ones of this ``scale``."""
    distances = cdist(vectors, centres)
    chosen = distances[np.arange(len(vectors)), labels]
    assert (chosen - distances.min(axis=1) <= FLOAT32_ERROR * (chosen + scale)).all()


def check_codes(backend, quantiser, X, labels=None):
    (space, centres, gain, _), codebooks = quantiser, quantiser.codebooks
    codes = to_host(
        backend, quantiser, make_coder(backend, quantiser).encode(upload(backend, X), labels)
    )
    assert (codes.labels.dtype, codes.norms.dtype) == (np.int32, np.float32)
    points = model.points(space, X)
    lengths = np.linalg.norm(points, axis=1)
    if labels is None:
        check_nearest(points, centres, codes.labels, lengths)
    else:
        assert_array_equal(codes.labels, labels)
    if codebooks is not None:
        residuals = model.residuals(quantiser, X, codes.labels)
        numbers = model.unpack(codes.codes, space.parts, quantiser.bits)
        for j, codebook in enumerate(codebooks):
            part = residuals[:, j * space.part_width : (j + 1) * space.part_width]
            check_nearest(part, codebook, numbers[:, j], gain * lengths)
    norms = np.square(model.decoded(quantiser, X, codes)).sum(axis=1)
    if space.metric.name == "cosine":
        norms += (gain * space.scale) ** 2 * ~X.any(axis=1)
    tolerance = FP16_ERROR if codebooks is None else FLOAT32_ERROR
    assert_allclose(codes.norms, norms * (space.metric.name != "inner_product"), tolerance)
    return codes


def assert_same_codes(codes, expected):
    for column, expected_column in zip(codes, expected, strict=True):
        assert type(column) is np.ndarray
        assert_array_equal(column, expected_column, strict=True)


@small
class TestProject:
    @pytest.mark.parametrize("width, parts", [(1, 1), (16, 8), (48, 1), *LAYOUTS.values()])
    @pytest.mark.parametrize("rotate", [False, True])
    def test_layouts(self, backend, rng, width, parts, rotate):
        case = make_case(rng, [70, 67], width, parts, rotate=rotate)
        check_points(backend, case.quantiser.space, case.X)

    @pytest.mark.parametrize("dtype, extreme", [("float32", 2.0**100), ("float64", 2.0**900)])
    @pytest.mark.parametrize("rotate", [False, True])
    def test_cosine_sees_only_directions(self, backend, rng, dtype, extreme, rotate):
        case = make_case(rng, [20], 11, 3, metric="cosine", dtype=dtype, rotate=rotate)
        space, X = case.quantiser.space, case.X
        X[3] = 0
        check_points(backend, space, X)
        for factor in (extreme, 1 / extreme):
            result = backend.to_numpy(project_rows(backend, space, upload(backend, X * factor)))
            assert_allclose(result, model.points(space, X), atol=2e-6 * space.scale)

    @pytest.mark.parametrize(
        "dtype, offset, spread",
        [
            ("float64", 1e13, 1),
            ("float64", 1e200, 1e195),
            ("float64", 0, 1e-200),
            ("float32", 1e5, 1),
            ("float32", 0, 1e30),
            ("float32", 0, 1e-30),
        ],
    )
    @pytest.mark.parametrize("rotate", [False, True])
    def test_any_offset_and_scale(self, backend, rng, dtype, offset, spread, rotate):
        case = make_case(rng, [30], dtype=dtype, offset=offset, spread=spread, rotate=rotate)
        check_points(backend, case.quantiser.space, case.X)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("rotate", [False, True])
    def test_outliers_are_kept_in_range(self, backend, rng, dtype, rotate):
        case = make_case(rng, [10], dtype=dtype, spread=1e-3, rotate=rotate)
        case.X[4] = np.finfo(dtype).max * rng.choice([-1, 1], 16)
        points = project_rows(backend, case.quantiser.space, upload(backend, case.X))
        sizes = np.abs(backend.to_numpy(points)).max(axis=1)
        assert 2**30 < sizes[4] <= 2**40 and np.delete(sizes, 4).max() < 10

    @pytest.mark.parametrize("metric", ["euclidean", "cosine"])
    @pytest.mark.parametrize("value, kind", [(np.nan, "nan"), (-np.inf, "infinity")])
    def test_bad_values_are_refused(self, backend, rng, metric, value, kind):
        quantiser, X, labels = make_case(rng, [20, 21], metric=metric)
        X[-1, -1] = value
        with pytest.raises(BadValueError, match=kind):
            project_rows(backend, quantiser.space, upload(backend, X))
        for given in (None, labels):
            with pytest.raises(BadValueError, match=kind):
                make_coder(backend, quantiser).encode(upload(backend, X), given)


@small
@pytest.mark.parametrize("width, parts", [(1, 1), (16, 8), *LAYOUTS.values()])
def test_residual_parts(backend, rng, width, parts):
    quantiser, X, _ = make_case(rng, [40, 31, 60], width, parts)
    X[5] *= 1e6
    points = project_rows(backend, quantiser.space, upload(backend, X))
    partition = make_partition(backend, points, None, Metric("euclidean"), "exact")
    partition.place(quantiser.centres)
    labels = partition.labels()
    result = split_residuals(backend, quantiser._replace(codec=None), points, labels)

    part_width = quantiser.space.part_width
    residuals = model.residuals(quantiser, X, backend.to_numpy(labels))
    expected = np.vstack(np.hsplit(residuals[:, : parts * part_width], parts)).astype(np.float32)
    assert np.abs(expected).max() == 2**15
    assert_allclose(backend.to_numpy(result), expected, 1e-6, 1e-5 * quantiser.gain, strict=True)


class TestGroupedPartition:
    @staticmethod
    def check_labels(backend, partition, runs):
        """Labels number the centres through all the groups."""
        centres = partition.centres().reshape(len(runs), -1, runs.shape[2])
        labels = backend.to_numpy(partition.labels())
        assert labels.dtype == np.int32
        for group, own in enumerate(labels.reshape(len(runs), -1) % centres.shape[1]):
            check_nearest(runs[group], centres[group], own)
        assert_array_equal(labels // centres.shape[1], np.arange(len(runs)).repeat(runs.shape[1]))
        assert_array_equal(partition.weights(), np.bincount(labels, minlength=centres[..., 0].size))
        return labels

    @staticmethod
    def start(backend, runs, centres):
        rows = upload(backend, runs.reshape(-1, runs.shape[2]))
        partition = make_partition(
            backend, rows, None, Metric("euclidean"), "exact", groups=len(runs)
        )
        partition.place(centres.reshape(-1, runs.shape[2]))
        return partition

    @pytest.mark.parametrize("width", LAYOUTS)
    @pytest.mark.parametrize(
        "groups, n, n_centres", [pytest.param(3, 131, 16, marks=small), (9, 1500, 256)]
    )
    def test_steps_are_lloyds_in_each_group(self, backend, rng, width, groups, n, n_centres):
        runs = (20 * rng.normal(size=(groups, n, width))).astype(np.float32)
        centres = runs[:, :n_centres].copy()
        centres[1, 2] = 1e4  # No row comes near, so its cluster stays empty.
        partition, seen = self.start(backend, runs, centres), -1
        for _ in range(3):
            labels, before = self.check_labels(backend, partition, runs), partition.centres()
            expected = before.astype(np.float64)
            for label in np.unique(labels):
                expected[label] = runs.reshape(-1, width)[labels == label].mean(axis=0, dtype=float)
            step = partition.step()
            assert_allclose(partition.centres(), expected, 1e-6, 1e-4)
            assert step.n_empty == len(before) - len(np.unique(labels)) > 0
            assert step.changed == np.count_nonzero(labels != seen)
            assert_allclose(step.shift, np.square(expected - before).sum(), 1e-3)
            seen = labels

    @small
    @pytest.mark.parametrize("width", [1, 2, 8])
    @pytest.mark.parametrize("n, n_centres", [(90, 16), (5, 256)])
    def test_ties_go_to_the_lowest_centre(self, backend, rng, width, n, n_centres):
        runs = rng.integers(-4, 5, size=(3, n, width)).astype(np.float32)
        centres = 2 * rng.integers(-2, 3, size=(3, n_centres, width)).astype(np.float32)
        labels = self.check_labels(backend, self.start(backend, runs, centres), runs)
        expected = [cdist(*pair).argmin(axis=1) for pair in zip(runs, centres, strict=True)]
        assert_array_equal(labels % n_centres, np.concatenate(expected))


class TestEncode:
    @pytest.mark.parametrize(
        "bits, part_width",
        [
            pytest.param(bits, part_width, marks=[small] if (bits + i) % 2 == 0 else [])
            for bits in range(4, 9)
            for i, part_width in enumerate(LAYOUTS)
        ],
    )
    def test_every_code_layout(self, backend, rng, bits, part_width):
        quantiser, X, _ = make_case(rng, [30, 45], *LAYOUTS[part_width], bits)
        codes = check_codes(backend, quantiser, X)
        decoded = quantiser.codec.decode(quantiser.space, codes.codes)
        assert_array_equal(decoded, model.decoded(quantiser, X, codes))

    @small
    @pytest.mark.parametrize("metric", METRICS)
    @pytest.mark.parametrize("bits, dtype", [(0, "float32"), (5, "float64")])
    def test_metrics(self, backend, rng, metric, bits, dtype):
        quantiser, X, _ = make_case(rng, [30, 45, 9], 13, 4, bits, metric, dtype, rotate=bits > 0)
        X[::10] = 0
        check_codes(backend, quantiser, X)

    @small
    @flat_and_coded
    def test_given_lists_and_outliers(self, backend, rng, bits):
        quantiser, X, labels = make_case(rng, [30, 45, 9], bits=bits)
        X[:2] *= np.float32([[1e5], [1e30]])
        check_codes(backend, quantiser, X, rng.permutation(labels))

    @pytest.mark.parametrize("width, parts, bits", [(128, 64, 8), (300, 1, 0), (960, 240, 5)])
    def test_many_wide_rows(self, backend, rng, width, parts, bits):
        quantiser, X, _ = make_case(rng, [5] * 300, width, parts, bits)
        check_codes(backend, quantiser, X)


@small
class TestArrange:
    @pytest.mark.parametrize("parts, bits", [(1, 0), (3, 5), (7, 4), (5, 8)])
    def test_codes_come_back_from_batches(self, backend, rng, parts, bits):
        quantiser, X, labels = make_case(rng, AWKWARD_SIZES, 7, parts, bits)
        coder = make_coder(backend, quantiser)
        batches = [slice(0, 1), slice(1, 530), slice(530, None)]
        batches = [coder.encode(upload(backend, X[rows]), labels[rows]) for rows in batches]
        expected = zip(*(to_host(backend, quantiser, batch) for batch in batches), strict=True)
        expected = Codes(*map(np.concatenate, expected))
        lists = arrange_lists(backend, coder, batches, None if bits else upload(backend, X))
        assert_array_equal(lists.sizes, AWKWARD_SIZES)
        assert_same_codes(lists.codes(), expected)
        if bits:
            batches[1] = to_host(backend, quantiser, batches[1])
            assert_same_codes(arrange_lists(backend, coder, batches, None).codes(), expected)

    @pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
    def test_lists_from_host_codes_answer_alike(self, backend, rng, metric):
        case = make_case(rng, bits=6, metric=metric)
        index, Q = Index(backend, case), case.queries(rng, 5)
        expected = index.search(Q, 5, 2, None)
        index.lists = arrange_lists(
            backend, make_coder(backend, case.quantiser), [index.lists.codes()], None
        )
        assert_same_bits(index.search(Q, 5, 2, None), expected)

    def test_flat_lists_from_batches_can_be_searched(self, backend, rng):
        case = make_case(rng, bits=0)
        index, coder = Index(backend, case), make_coder(backend, case.quantiser)
        batches = [slice(0, 33), slice(33, None)]
        batches = [coder.encode(upload(backend, case.X[i]), case.labels[i]) for i in batches]
        index.lists = arrange_lists(backend, coder, batches, upload(backend, case.X))
        index.check(case.queries(rng, 5), 20, 2, None)


@pytest.mark.parametrize("parts, bits", [(16, 8), (11, 5), (32, 4)])
def test_lists_take_their_codes_and_16_bytes_a_row(backend, rng, parts, bits):
    case = make_case(rng, rng.integers(300, 900, 8), 32, parts, bits)
    code_size, n = -(-parts * bits // 8), len(case.X)
    assert n * code_size <= Index(backend, case).lists.nbytes <= n * (code_size + 16)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nearest_centre_on_a_line(backend, rng, metric, dtype):
    """Far rows round to one distance from several centres, and the lowest of those wins."""
    centres = rng.normal(size=(200, 1)).round(2).astype(dtype)
    X = (rng.normal(size=(600, 1)).round(3) * 10.0 ** rng.integers(0, 25, (600, 1))).astype(dtype)
    rows, targets = upload(backend, X), upload(backend, centres)
    result = nearest_centres(backend, rows, targets, Metric(metric), "exact")
    result = [backend.to_numpy(part)[:, None] for part in result]
    check_neighbors(result, X, centres, 1, metric)
    expected = knn(backend, prepare_index(backend, targets, Metric(metric)), rows, 1, "exact")
    assert_same_bits(result, [backend.to_numpy(part) for part in expected])
