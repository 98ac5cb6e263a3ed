"""A model that scikit-learn searches is saved as its rows and parameters, and fitted on loading."""

from __future__ import annotations

import warnings
from typing import Any

import scipy.sparse
from sklearn.neighbors import NearestNeighbors

from ..neighbors._delegate import _SHARED, Delegate
from .check_structures import Rows, open_record
from .errors import CorruptedError
from .fields import REALS, Fields


def state_of(delegate: Delegate) -> dict[str, Any]:
    """Return a state that holds none of scikit-learn's objects, which change with its version."""
    parameters = {name: getattr(delegate.model, name) for name in _SHARED}
    # scikit-learn's estimators have no public way to their rows.
    return {"reason": delegate.reason, "parameters": parameters, "rows": delegate.model._fit_X}


def check_delegate(owner: Fields, key: str, rows: Rows) -> None:
    """Check what `state_of` gave. The values are for scikit-learn to check, as it fits them."""
    with open_record(owner, key, "Delegate") as state:
        state.instance("reason", str)
        with state.section("parameters") as parameters:
            for name in _SHARED:
                parameters.unchecked(name)
        shape = rows.size, rows.width
        if not scipy.sparse.issparse(given := state.unchecked("rows")):
            state.array("rows", REALS, shape, finite=False)
        elif given.shape != shape:
            raise state.error("rows", f"must have shape {shape}, but has {given.shape}")


def refit(state: dict[str, Any]) -> Delegate:
    """Undo `state_of`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The first fit gave them.
            model = NearestNeighbors(**state["parameters"]).fit(state["rows"])
    except (ValueError, TypeError, OverflowError) as error:
        raise CorruptedError(f"scikit-learn cannot fit its rows ({error})") from None
    delegate = object.__new__(Delegate)
    delegate.__setstate__({"reason": state["reason"], "model": model})
    return delegate
