"""The short way of a search whose queries are ready: see `gpuknn._core.rows.ready`."""

from __future__ import annotations

from typing import Any

from .._core.base.types import BadValueError, Found
from .._core.device.backend import Backend
from .._core.device.streams import receive
from .._core.rows.ready import is_ready
from .._core.rows.validation import reworded
from .._engines.updates import Search
from ._fitted import Fitted


def are_ready(estimator: Any, backend: Backend, fitted: Fitted[Any], X: Any) -> bool:
    """Whether queries are ready, and are like the rows of a structure that has not changed."""
    return (
        is_ready(backend, X)
        and X.dtype == fitted.dtype
        and X.shape[1] == estimator.n_features_in_
        and fitted.changes is None
        and "feature_names_in_" not in estimator.__dict__
    )


def search_ready(
    estimator: Any, backend: Backend, fitted: Fitted[Any], X: Any, search: Search
) -> Found:
    """Answer one batch of such queries."""
    with backend.scope(X):
        receive(X)
        try:
            return search(X)
        except BadValueError as error:
            raise reworded(error, type(estimator).__name__, fitted.dtype, fitted.metric) from None
