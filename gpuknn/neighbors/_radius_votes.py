"""Classification and regression by the rows within a radius, of which a query may have none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn import neighbors

from .._core.base import parameters as rules
from .._core.base.types import Array
from .._core.device.backend import Backend
from .._core.files.schema import Field
from .._core.rows.interchange import Origin, on_host
from .._engines.votes import Voters
from ._classification import BaseClassifier, are_numbers
from ._regression import BaseRegressor
from ._supervised import SupervisedByRadius
from ._warnings import warn

_ONE_EACH = {
    "have a label of the classes' type for each output": lambda labels, s: (
        np.ndim(labels) == 1
        and len(labels) == len(outputs := s.classes_ if s.outputs_2d_ else [s.classes_])
        and all(map(_is_like, labels, outputs))
    )
}


class RadiusNeighborsClassifier(
    SupervisedByRadius, BaseClassifier, neighbors.RadiusNeighborsClassifier
):
    """Classify each query by a vote of exactly the rows within a radius.

    The search and the vote both run on the device, a batch at a time, so a large radius does not
    exhaust its memory. A tie goes to the lowest class.

    Parameters
    ----------
    radius : float, default=1.0
        The greatest distance of a row that votes.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        What a neighbour counts for: 1, or 1 / distance. Under ``"distance"``, if some are at
        distance 0, only those count. A function gets a NumPy array with an array of distances for
        each query, and returns as many weights.
    outlier_label : label, list of labels, "most_frequent" or None, default=None
        The class of a query with no voter; a list has one for each output. With None, such a query
        raises ``ValueError``. Its shares are all 0 if this is none of the classes.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, device
        As for `NearestNeighbors`.

    Attributes
    ----------
    classes_ : array of shape (n_classes,), or a list of them for several outputs
        The labels, ascending. They are of the same library, and on the same device, as ``y``.
    outlier_label_ : list or None
        That class, for each output.
    outputs_2d_ : bool
        Whether ``y`` had more than one column.
    device_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(1.0, outlier_label=0).fit([[0], [1], [2]], [0, 0, 1])
    >>> model.predict([[0.4], [2.5], [9]])
    array([0, 1, 0])
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **SupervisedByRadius._rules,
        "outlier_label": (rules.NONE, rules.INT, rules.instance_of(str), rules.ARRAY_LIKE),
    }
    _schema = BaseClassifier._schema | {"outlier_label_": Field(optional=True, must=_ONE_EACH)}

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: str | Callable[[Any], Any] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(
            radius,
            weights=weights,
            algorithm=algorithm,
            leaf_size=leaf_size,
            p=p,
            metric=metric,
            metric_params=metric_params,
            n_jobs=n_jobs,
            device=device,
        )
        self.outlier_label = outlier_label

    def _restored(self, state: object, scope: Any) -> dict[str, Any]:
        fitted = super()._restored(state, scope)
        return {"outlier_label_": None} | fitted if "classes_" in fitted else fitted

    def _fit_targets(self, backend: Backend, y: Any, origin: Origin) -> list[Array]:
        targets = super()._fit_targets(backend, y, origin)
        outputs, given = list(map(on_host, self._classes())), on_host(self.outlier_label)
        labels: list[Any] | None = None
        if isinstance(given, str) and given == "most_frequent":
            counts = (np.bincount(backend.to_numpy(places)[0]) for places in targets[::2])
            labels = [classes[n.argmax()] for classes, n in zip(outputs, counts, strict=True)]
        elif given is not None:
            labels = list(given) if rules.ARRAY_LIKE.accepts(given) else [given] * len(outputs)
            _check_outlier_labels(labels, outputs)
        self.outlier_label_ = labels
        return targets

    def _vote(self, X: Any | None, *, as_numpy: bool) -> Any:
        classes, outliers = self._classes(), _Outliers(or_weightless=True)
        fill = labels = self.outlier_label_
        if labels is not None and not are_numbers(classes[0]):
            fill = list(map(len, classes))
            classes = list(map(np.append, classes, labels))

        def decide(backend: Backend, voters: Voters) -> list[Array]:
            (votes,) = self._count_votes(backend, voters)
            if len(places := outliers.among(backend, voters)) and fill is not None:
                backend.put(votes, places, np.tile(np.array(fill, votes.dtype), (len(places), 1)))
            return [votes]

        predicted = self._elect(X, decide, classes, as_numpy)
        self._report_outliers(outliers.numbers())
        return predicted

    def _shares(self, X: Any | None) -> list[Any]:
        sizes, outliers = list(map(len, self._classes())), _Outliers(or_weightless=False)

        def decide(backend: Backend, voters: Voters) -> list[Array]:
            shares = self._share_votes(backend, voters)
            if len(places := outliers.among(backend, voters)):
                for output, is_label in zip(shares, self._outlier_marks(), strict=False):
                    backend.put(output, places, np.tile(is_label.astype(float), (len(places), 1)))
            return shares

        shares = self._poll(X, decide, 8 * sum(sizes))
        self._report_outliers(outliers.numbers())
        return shares

    def _outlier_marks(self) -> list[np.ndarray]:
        """Return whether each class is the outliers', for each output that has such a label."""
        pairs = zip(self._classes(), self.outlier_label_ or [], strict=False)
        return [on_host(classes) == label for classes, label in pairs]

    def _report_outliers(self, outliers: np.ndarray) -> None:
        if not len(outliers):
            return
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}, you can try using larger "
                "radius, giving a label for outliers, or considering removing them from your "
                "dataset."
            )
        for label, is_label in zip(self.outlier_label_, self._outlier_marks(), strict=True):
            if not is_label.any():
                warn(
                    f"Outlier label {label} is not in training classes. All class probabilities of "
                    "outliers will be assigned with 0."
                )


class RadiusNeighborsRegressor(
    SupervisedByRadius, BaseRegressor, neighbors.RadiusNeighborsRegressor
):
    """Predict the weighted mean of the targets of exactly the rows within a radius.

    The search and the mean both run on the device, a batch at a time. A query with no such row gets
    NaN, and a warning.

    Parameters
    ----------
    radius : float, default=1.0
        The greatest distance of a row that is averaged.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        What a neighbour counts for: 1, or 1 / distance. Under ``"distance"``, if some are at
        distance 0, only those count. A function gets a NumPy array with an array of distances for
        each query, and returns as many weights.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, device
        As for `NearestNeighbors`.

    Attributes
    ----------
    device_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """

    _schema = BaseRegressor._schema

    def _average(self, X: Any | None, *, as_numpy: bool) -> Any:
        outliers = _Outliers(or_weightless=True)

        def decide(backend: Backend, voters: Voters) -> list[Array]:
            outliers.among(backend, voters)
            return self._means(backend, voters)

        means = self._average_by(X, decide, as_numpy)
        if len(outliers.numbers()):
            warn("One or more samples have no neighbors within specified radius; predicting NaN.")
        return means


class _Outliers:
    """The queries that have no voters, or whose voters a function has given no weight."""

    def __init__(self, *, or_weightless: bool) -> None:
        self._or_weightless = or_weightless
        self._marks: list[np.ndarray] = []

    def among(self, backend: Backend, voters: Voters) -> np.ndarray:
        """Return their places in the next batch."""
        starts: Any = voters.starts
        if self._or_weightless and voters.weighting == "given" and starts[-1]:
            starts = np.flatnonzero(backend.to_numpy(voters.values)).searchsorted(starts)
        self._marks.append(np.diff(starts) == 0)
        return np.flatnonzero(self._marks[-1])

    def numbers(self) -> np.ndarray:
        """Return their places among all the queries so far."""
        return np.flatnonzero(np.concatenate(self._marks))


def _is_like(label: Any, classes: np.ndarray) -> bool:
    return bool(np.append(classes, label).dtype == classes.dtype)


def _check_outlier_labels(labels: list[Any], outputs: list[np.ndarray]) -> None:
    if len(labels) != len(outputs):
        raise ValueError(
            f"The length of outlier_label: {labels} is inconsistent with the output length: "
            f"{len(outputs)}"
        )
    for label, classes in zip(labels, outputs, strict=True):
        if rules.ARRAY_LIKE.accepts(label):
            raise TypeError(
                f"The outlier_label of classes {classes} is supposed to be a scalar, got {label}."
            )
        if not _is_like(label, classes):
            raise TypeError(
                f"The dtype of outlier_label {label} is inconsistent with classes {classes} in y."
            )
