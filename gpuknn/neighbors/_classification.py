"""Classification by a vote of the nearest rows."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from .._core.base.types import Array
from .._core.device.backend import Backend
from .._core.files import schema
from .._core.files.schema import Depends, Field, Instance, Scope
from .._core.rows.interchange import Origin, on_host
from .._core.rows.validation import working_dtype
from .._engines.votes import Voters, any_weightless, class_shares, distinct_labels, vote
from ._base import KNeighborsMixin
from ._supervised import BaseSupervised


def _classes_field(classes: Any, s: Scope) -> Field | list[Field]:
    """An array or, for several outputs, a list of arrays of one type."""
    listed = classes if isinstance(classes, list) and classes else [classes]
    each: Field = schema.Array([getattr(listed[0], "dtype", object)], (None,))
    return [each] * max(len(listed), 2) if s.outputs_2d_ else each


def _target_fields(_: Any, s: Scope) -> list[Field]:
    """Two single rows for each output: the fitted rows' places among the classes, and `_table`."""

    def pair(table: np.ndarray) -> list[Field]:
        agrees = {"agree with classes_": lambda stored, _: (stored == table).all()}
        labels = schema.Array([np.int32], (1, "n_samples_fit_"), below=len(table))
        return [labels, schema.Array([table.dtype], (1, len(table)), must=agrees)]

    outputs = s.classes_ if s.outputs_2d_ else [s.classes_]
    return [field for classes in outputs for field in pair(_table(classes))]


class BaseClassifier(BaseSupervised):
    """Classifies by a vote, whoever the voters are."""

    _schema = BaseSupervised._schema | {
        "outputs_2d_": Instance(bool),
        "classes_": Depends(_classes_field),
        "targets": Depends(_target_fields, attr="_targets", get=BaseSupervised._host_targets),
    }

    def _fit_targets(self, backend: Backend, y: Any, origin: Origin) -> list[Array]:
        if y.ndim == 2 and y.shape[1] == 1:
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected. Please change the "
                "shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
                stacklevel=4,
            )
        y = y[:, None] if y.ndim == 1 else y
        if origin.gpu is not None and y.dtype.kind == "f":
            backend.check_finite(backend.asarray(y, working_dtype(y)))
        classes, targets = [], []
        for output in range(y.shape[1]):
            distinct, labels = _encode(backend, y[:, output])
            table = _table(distinct)
            classes.append(origin.deliver(distinct))
            targets += [labels.reshape(1, -1), backend.asarray(table[None], table.dtype)]
        self.outputs_2d_ = len(classes) > 1
        self.classes_ = classes if self.outputs_2d_ else classes[0]
        return targets

    def predict(self, X: Any | None) -> Any:
        """Return each query's heaviest class. This takes no memory for each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries, on the host or on a GPU. With None, each fitted row is a query, and is not
            its own neighbour.

        Returns
        -------
        y : array of shape (n_queries,) or (n_queries, n_outputs)
            Of the same library, and on the same device, as the queries. Labels that are not
            numbers are always in a NumPy array.
        """
        return self._vote(X, as_numpy=False)

    def predict_proba(self, X: Any | None) -> Any:
        """Return each class's share of each query's vote.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries, on the host or on a GPU. With None, each fitted row is a query, and is not
            its own neighbour.

        Returns
        -------
        p : float64 array of shape (n_queries, n_classes), or a list of them for several outputs
            In the order of ``classes_``, and of the same library and device as the queries.
        """
        shares = self._shares(X)
        return shares if self.outputs_2d_ else shares[0]

    def score(self, X: Any | None, y: Any, sample_weight: Any | None = None) -> float:
        """Return the share of the queries whose every output is predicted correctly.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries, on the host or on a GPU. With None, each fitted row is a query, and is not
            its own neighbour.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            Their true labels. These and the predictions are compared on the host.
        sample_weight : array-like of shape (n_queries,), default=None
            How much each query counts.

        Returns
        -------
        score : float
        """
        predicted = self._vote(X, as_numpy=True)
        return float(accuracy_score(on_host(y), predicted, sample_weight=on_host(sample_weight)))

    def _shares(self, X: Any | None) -> list[Any]:
        return self._poll(X, self._share_votes, 8 * sum(map(len, self._classes())))

    def _share_votes(self, backend: Backend, voters: Voters) -> list[Array]:
        _check_weights(backend, voters)
        outputs = zip(*self._labels_and_tables(), strict=True)
        return [class_shares(backend, voters, labels, len(table)) for labels, table in outputs]

    def _vote(self, X: Any | None, *, as_numpy: bool) -> Any:
        return self._elect(X, self._count_votes, self._classes(), as_numpy)

    def _count_votes(self, backend: Backend, voters: Voters) -> list[Array]:
        _check_weights(backend, voters)
        return [vote(backend, voters, *self._labels_and_tables())]

    def _elect(self, X: Any | None, decide: Any, classes: list[Any], as_numpy: bool) -> Any:
        """``decide`` gives labels or, if those are not numbers, places in these ``classes``."""
        by_place = not are_numbers(classes[0])
        (votes,) = self._poll(X, decide, 8 * len(classes), as_numpy=as_numpy or by_place)
        if by_place:
            columns = [labels[places] for labels, places in zip(classes, votes.T, strict=True)]
            votes = np.stack(columns, axis=1)
        return votes if self.outputs_2d_ else votes.reshape(-1)

    @property
    def _y(self) -> np.ndarray:
        """As in scikit-learn, whose users look their neighbours' classes up in it."""
        places = np.vstack(self._host_targets()[::2]).T.astype(np.intp)
        return places if self.outputs_2d_ else places[:, 0]

    def _classes(self) -> list[Any]:
        if not hasattr(self, "classes_"):
            check_is_fitted(self)
        return list(self.classes_) if self.outputs_2d_ else [self.classes_]

    def _labels_and_tables(self) -> tuple[list[Array], list[Array]]:
        rows = [row.reshape(-1) for row in self._targets]
        return rows[::2], rows[1::2]


class KNeighborsClassifier(BaseClassifier, KNeighborsMixin, neighbors.KNeighborsClassifier):
    """Classify each query by a vote of its exact nearest neighbours.

    The search and the vote both run on the device. A tie goes to the lowest class.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours vote.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        What a neighbour counts for: 1, or 1 / distance. Under ``"distance"``, if some are at
        distance 0, only those count, and ``metric="inner_product"`` is refused. A function gets all
        the distances, in the queries' own kind of array, and returns weights of the same shape.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Changes no result. Combinations with ``metric`` that scikit-learn rejects are rejected.
    leaf_size : int, default=30
        Changes no result.
    p : float, default=2
        The power of the Minkowski metric.
    metric : str or callable, default="minkowski"
        As for `NearestNeighbors`. The default, with ``p=2``, is Euclidean.
    metric_params : dict, default=None
        As for `NearestNeighbors`.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        As for `NearestNeighbors`. By default, the one from `set_config`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where ``fit`` put it.

    Attributes
    ----------
    classes_ : array of shape (n_classes,), or a list of them for several outputs
        The labels, ascending. They are of the same library, and on the same device, as ``y``.
    outputs_2d_ : bool
        Whether ``y`` had more than one column.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    effective_metric_ : str or callable
        The metric's canonical name.
    effective_metric_params_ : dict
        Its parameters.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["low", "low", "high", "high"])
    >>> model.predict([[1.1]])
    array(['low'], dtype='<U4')
    >>> model.predict_proba([[1.1]]).round(2)
    array([[0.33, 0.67]])
    """


def are_numbers(labels: Any) -> bool:
    """Whether a backend can hold them. Other libraries' arrays hold nothing else."""
    return not isinstance(labels, np.ndarray) or (
        labels.dtype.kind in "biuf" and labels.itemsize <= 8
    )


def _table(classes: np.ndarray) -> np.ndarray:
    """Return the classes or, if they are not numbers, their places."""
    return classes if are_numbers(classes) else np.arange(len(classes))


def _encode(backend: Backend, column: Any) -> tuple[np.ndarray, Array]:
    """Return the classes on the host, and each row's int32 place among them in the backend."""
    if not are_numbers(column):
        check_classification_targets(column)
        classes, places = np.unique(column, return_inverse=True)
        return classes, backend.asarray(places[None], np.int32)
    classes, labels = distinct_labels(backend, column)
    # This refuses fractions, and warns of too many classes. It takes as long as a small fit.
    if 2 * len(classes) > len(column) or (classes.dtype.kind == "f" and (classes % 1).any()):
        check_classification_targets(classes)
    return classes, labels


def _check_weights(backend: Backend, voters: Voters) -> None:
    is_given = voters.weighting == "given" and voters.starts is None
    if is_given and any_weightless(backend, voters.values):
        raise ValueError(
            "All neighbors of some sample is getting zero weights. Please modify 'weights' to "
            "avoid this case if you are using a user-defined function."
        )
