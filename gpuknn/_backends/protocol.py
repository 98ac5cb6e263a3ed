"""The operations that a backend offers to the algorithms."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = Any
"""A C-contiguous array in a backend's own memory: NumPy on the CPU, CuPy on a GPU."""

Precision: TypeAlias = Literal["exact", "3xtf32", "tf32"]


class Metric(NamedTuple):
    """A metric by its canonical name. Only ``"minkowski"`` reads ``p``."""

    name: str
    p: float = 2.0

    @property
    def has_product_form(self) -> bool:
        """Whether the distance can be written with one dot product."""
        return self.name in ("euclidean", "sqeuclidean", "cosine", "correlation", "inner_product")

    @property
    def takes_distributions(self) -> bool:
        """Whether rows must not be negative, and are divided by their sums."""
        return self.name in ("hellinger", "jensenshannon")


class ExactIndex(Protocol):
    """Rows prepared for exact search. Never changed once built, so threads can share it."""

    @property
    def rows(self) -> Array:
        """The float32 or float64 rows, as they were given."""

    @property
    def metric(self) -> Metric:
        """The metric that the rows were prepared for."""


class Step(NamedTuple):
    """What `Partition.step` found."""

    changed: int
    """Rows whose label differs from the one that the step before saw; all rows, at first."""
    shift: float
    """The sum of the squared distances that the centres moved."""
    n_empty: int
    """Clusters with no weight. If there are any, the step has moved nothing."""


class Seeding(Protocol):
    """The cost of each row to the nearest of the rows chosen so far, for k-means++."""

    @property
    def most_candidates(self) -> int:
        """How many candidates are worth drawing at once, or 0 to draw for one choice at a time."""

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replace the candidates, and return their row numbers and their unweighted costs.

        Each is the first row at which the running sum of weight times cost reaches that fraction of
        the total.
        """

    def choose(self, slots: np.ndarray) -> int:
        """Choose the first of these candidates that lowers the total most, and return its slot."""


class Partition(Protocol):
    """Weighted rows, divided among centres. Every row always belongs to its nearest centre.

    The metric is euclidean, whose cost is the squared distance, or cosine, whose cost is the
    distance. Under cosine, sums are of the rows as unit vectors, and `step` makes unit centres.
    Ties go to the lowest centre. All but `labels` and `distances` return host values.

    Several ``groups`` are as many euclidean problems side by side: rows and centres are each cut
    into that many equal runs, and a row sees only its own run's centres. Then only `place`, `step`,
    `centres`, `weights` and `labels` are used, and an empty cluster keeps its centre while the
    others move. Their rows lie about the origin, and near-ties may go either way.
    """

    @property
    def variance(self) -> float:
        """The unweighted variance of a feature (of unit rows, under cosine), averaged."""

    def seeding(self, first: int) -> Seeding:
        """Begin k-means++ with row ``first`` chosen. This needs no centres."""

    def place(self, centres: np.ndarray) -> None:
        """Replace the centres with any number of finite ones, and label the rows again."""

    def step(self) -> Step:
        """Move each centre to the weighted mean of its rows, and label the rows again."""

    def centres(self) -> np.ndarray:
        """The centres, of the rows' type."""

    def weights(self) -> np.ndarray:
        """Each cluster's total weight, in float64."""

    def sums(self) -> np.ndarray:
        """Each cluster's weighted sum of rows, in float64."""

    def labels(self) -> Array:
        """A new int32 array of each row's centre."""

    def distances(self) -> Array:
        """A new array of each row's distance to its centre, by direct subtraction."""

    def inertia(self) -> float:
        """The sum of weight times cost, by direct subtraction."""


class Space(NamedTuple):
    """The float32 coordinates in which an inverted-file index works. Its arrays are on the host.

    A row, made a unit vector under cosine, becomes the point ``rotation @ (row - mean) * scale``.
    The features are then shared out among ``parts`` runs of columns, each padded with zeros.
    """

    metric: Metric
    """Euclidean, sqeuclidean, cosine or inner product."""
    mean: np.ndarray
    """float64, of shape (width,)."""
    scale: float
    """A power of two."""
    rotation: np.ndarray | None
    """float32 and orthogonal, of shape (width, width)."""
    parts: int
    """From 1 to the width."""

    @property
    def part_width(self) -> int:
        """The columns of a part: 1, 2, 4 or a multiple of 8."""
        features = -(-len(self.mean) // self.parts)
        return 1 << (features - 1).bit_length() if features < 8 else -(-features // 8) * 8

    @property
    def columns(self) -> int:
        """The width of a point: its parts, and zeros up to a multiple of 8."""
        return -(-self.parts * self.part_width // 8) * 8

    def places(self) -> np.ndarray:
        """Return the column of each feature."""
        features = np.arange(len(self.mean))
        parts = features * self.parts // len(features)
        return parts * self.part_width + features - parts.searchsorted(parts)


class Quantiser(NamedTuple):
    """What an inverted-file index has learnt. Its arrays are on the host.

    A point belongs to the list of its nearest centre, and its residual is
    ``gain * (point - centre)``.
    """

    space: Space
    centres: np.ndarray
    """float32, of shape (n_lists, columns)."""
    gain: float
    """A power of two that makes a usual residual about 64 long, which suits fp16."""
    codebooks: np.ndarray | None
    """float16, of shape (parts, 2**bits, part_width) for 4 to 8 bits. None for flat lists."""

    @property
    def bits(self) -> int:
        """The bits of a part's code, or 0 for flat lists."""
        return 0 if self.codebooks is None else self.codebooks.shape[1].bit_length() - 1

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Return the float32 residuals, of shape (n, columns), that product codes stand for."""
        assert self.codebooks is not None
        parts, bits = self.space.parts, self.bits
        if bits < 8:
            stream = np.unpackbits(codes, axis=1, count=parts * bits, bitorder="little")
            codes = np.packbits(stream.reshape(-1, parts, bits), axis=2, bitorder="little")[..., 0]
        residuals = np.zeros((len(codes), self.space.columns), np.float32)
        used = parts * self.space.part_width
        residuals[:, :used] = self.codebooks[np.arange(parts), codes].reshape(len(codes), used)
        return residuals


class Codes(NamedTuple):
    """Encoded rows, in their own order."""

    labels: Array
    """int32, of shape (n,): each row's list."""
    codes: Array
    """uint8, of shape (n, ceil(parts * bits / 8)): each part's nearest codeword, with part j at bit
    ``j * bits``, lowest bits first. For flat lists, whatever the backend that made them needs."""
    norms: Array
    """float32, of shape (n,): the squared length of the decoded residual. A zero row under cosine
    has ``(gain * scale)**2`` more, which puts it at distance 1. All 0 under inner product."""


class Lists(Protocol):
    """Encoded rows, grouped by list. Never changed once built, so threads can share it."""

    @property
    def sizes(self) -> np.ndarray:
        """Each list's rows, on the host."""

    @property
    def nbytes(self) -> int:
        """The backend's memory that this holds, besides the vectors, centres and codebooks."""

    def codes(self) -> Codes:
        """Return the rows on the host, the same for any backend. Flat lists have 0 bytes a row."""

    def search(
        self, queries: Array, k: int, n_probes: int, n_candidates: int | None
    ) -> tuple[Array, Array]:
        """Return the distances and int64 row numbers of ``k`` rows for each query.

        A query probes the ``n_probes`` lists whose centres are nearest, or have the largest inner
        product. While those hold fewer than ``k`` rows, it probes twice as many. Of their rows, the
        ``n_candidates`` (from ``k`` to the row count) that are first by (estimate, row) are
        measured against the vectors, as `Backend.knn` measures. With None, the estimates are the
        answer: they are the distances to the decoded rows, kept within the metric's range.

        Distances have the type of ``queries``, which are at least as precise as any vectors, and
        each answer is sorted by (distance, row). Raises `BadValueError` if a query is not finite.
        """


class Coder(Protocol):
    """A `Quantiser` in a backend's memory."""

    def encode(self, rows: Array, labels: np.ndarray | None = None) -> Codes:
        """Encode float32 or float64 rows, into these lists if any are given on the host.

        Raises `BadValueError` if the rows are not finite.
        """

    def arrange(self, batches: Sequence[Codes], vectors: Array | None) -> Lists:
        """Group encoded rows, which are numbered through the batches.

        Product codes may be on the host. The lists keep a reference to ``vectors``, the rows
        themselves: an `Array`, or one from `Backend.host_empty`. Flat lists need them.
        """


class Backend(Protocol):
    """Coarse operations, each about as wide as a fused kernel."""

    @property
    def name(self) -> str:
        """What ``device_`` reports: ``"cpu"`` or ``"cuda:N"``."""

    def scope(self, X: object) -> AbstractContextManager[object]:
        """Make the device, and the stream that the owner of ``X`` works on, current.

        Every other method is called inside such a scope.
        """

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array, or raise MemoryError."""

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Allocate an array on the host that this backend can read in place."""

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        """Bring a 2-D NumPy or CuPy array of any layout into this backend's memory."""

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """Bring a 1-D or 2-D array to the host, into a C-contiguous ``out`` if one is given."""

    def prepare(self, rows: Array, metric: Metric) -> ExactIndex:
        """Prepare ``rows`` for `knn`. The index keeps a reference to them.

        Raises `BadValueError` if the metric cannot take one of their values.
        """

    def knn(self, index: Any, queries: Array, k: int, precision: Precision) -> tuple[Array, Array]:
        """Return the distances and int64 row numbers of each query's ``k`` nearest rows.

        ``queries`` are at least as precise as the rows, and give the distances their type. Each
        answer is sorted by (distance, row) and does not depend on the other queries. Raises
        `BadValueError` if the metric cannot take one of their values.
        """

    def drop_self(self, distances: Array, indices: Array, first: int) -> tuple[Array, Array]:
        """Take one column out of the answers for rows ``first``, ``first + 1``, and so on.

        Each loses its own number. If copies have crowded that out, so that all its distances are
        equal, it loses its first entry; if nearer rows have, as under inner product, its last.
        """

    def pairwise(
        self, X: Array, Y: Array, metric: Metric, precision: Precision, first: int | None = None
    ) -> Array:
        """Return the distances from each row of ``X`` to each row of ``Y``, both of one type.

        If ``X`` is the rows of ``Y`` from ``first`` on, a row's distance to itself is exact at any
        precision, except under inner product. A row of the result does not depend on the other rows
        of ``X``. Raises `BadValueError` if the metric cannot take a value.
        """

    def nearest(
        self, X: Array, Y: Array, metric: Metric, precision: Precision
    ) -> tuple[Array, Array]:
        """Return the distance from each row of ``X`` to the nearest row of ``Y``, and its number.

        Both results are 1-D, and equal those of `knn` with ``k=1``. Raises `BadValueError` if the
        metric cannot take a value.
        """

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Gather rows of a 2-D array, by their numbers on the host."""

    def partition(
        self,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        groups: int = 1,
    ) -> Partition:
        """Prepare rows for k-means. It keeps a reference to them, and has no centres yet.

        ``weights`` are finite float64 values on the host. Raises `BadValueError` if the rows are
        not finite.
        """

    def project(self, space: Space, rows: Array) -> Array:
        """Return the rows as points, of shape (n, columns), with coordinates kept within 2**40.

        Raises `BadValueError` if the rows are not finite.
        """

    def residual_parts(self, quantiser: Quantiser, points: Array, labels: Array) -> Array:
        """Return the residuals of points in these int32 lists, part by part.

        The shape is (parts * n, part_width), and coordinates are kept within 2**15. This reads no
        codebooks.
        """

    def coder(self, quantiser: Quantiser) -> Coder:
        """Bring a quantiser into this backend's memory."""


class BadValueError(ValueError):
    """A backend met a value that it cannot take. The caller rewords it as scikit-learn would."""

    def __init__(self, kind: Literal["nan", "infinity", "negative"]) -> None:
        super().__init__(kind)
        self.kind = kind
