"""The methods of the estimators that answer with row numbers."""

from __future__ import annotations

from typing import Any

from ._base import KNeighborsMixin


class IndexMixin(KNeighborsMixin):
    """``predict``, for `NearestNeighbors` and the approximate indexes."""

    def predict(self, X: Any) -> Any:
        """Return the row number of each query's nearest neighbour.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries, as for `kneighbors`.

        Returns
        -------
        rows : int64 array of shape (n_queries,)
        """
        return self.kneighbors(X, 1, return_distance=False).reshape(-1)
