"""What makes an exact estimator usable wherever scikit-learn's own is."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.base.types import BIT_METRICS
from .._core.files.schema import Array, Scope
from .._core.rows.integers import decode
from .._core.rows.interchange import on_host
from .._core.rows.validation import forget, working_dtype
from ._exact import BaseExact, _rows_of


def _numbers_integers(codes: np.ndarray, _: Scope) -> bool:
    magnitudes, numbers = codes
    is_ascending = (magnitudes[1:] > magnitudes[:-1]).all()
    return bool(is_ascending and (np.sort(numbers) == np.arange(len(numbers)) + 2).all())


class DropIn(BaseExact):
    """Goes before scikit-learn's class among an estimator's bases.

    Other libraries test for that class with ``isinstance``. None of its methods runs, but
    scikit-learn reads the three attributes here from an instance that it is given in place of
    rows, as in ``NearestNeighbors().fit(estimator)``.
    """

    _schema = BaseExact._schema | {
        "integer_codes": Array(
            [np.uint64],
            (2, None),
            attr="_integer_codes",
            when="structure",
            optional=True,
            must={"number distinct integers, in order": _numbers_integers},
        )
    }

    _tree = None
    _fit_method = "brute"
    _integer_codes: np.ndarray
    """If the rows have integers that float64 does not hold: see `gpuknn._integers`."""

    @property
    def _fit_X(self) -> Any:
        if "n_samples_fit_" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} instance is not fitted yet.")
        rows = on_host(_rows_of(self))
        if self._delegate is None and self.effective_metric_ not in BIT_METRICS:
            rows = rows.astype(working_dtype(rows), copy=False)
        return decode(rows, vars(self).get("_integer_codes"))

    def _fit_rows(self, X: Any) -> None:
        if isinstance(X, DropIn) and "_integer_codes" in vars(X):
            X = X._fit_X
        forget(self, "_integer_codes")
        super()._fit_rows(X)
