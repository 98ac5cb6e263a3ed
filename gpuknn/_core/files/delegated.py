"""A model that scikit-learn searches is saved as its rows and parameters, and fitted on loading."""

from __future__ import annotations

from typing import Any

import scipy.sparse

from ...neighbors._delegate import _SHARED, Delegate
from .check_structures import Rows, open_record
from .errors import CorruptedError
from .fields import REALS, Fields


def check_delegate(owner: Fields, key: str, rows: Rows) -> None:
    """Check a `Delegate`'s state. The values are for scikit-learn to check, as it fits them."""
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
    """Restore a checked state, as unpickling would."""
    delegate = object.__new__(Delegate)
    try:
        delegate.__setstate__(state)
    except (ValueError, TypeError, OverflowError) as error:
        raise CorruptedError(f"scikit-learn cannot fit its rows ({error})") from None
    return delegate
