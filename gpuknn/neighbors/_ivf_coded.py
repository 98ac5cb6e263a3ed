"""What the inverted files of short codes share: where the rows are kept, and re-ranking."""

from __future__ import annotations

import math
import operator
from typing import ClassVar

from .._core.base import parameters as rules
from .._engines.index import Setting, Tunable, setting_at
from .._engines.ivf import BLUR, Store, min_candidates
from ._codes_only import CodesOnlyMixin
from ._index import Rules
from ._ivf import BaseIVF

_USUAL_RATIO = 4
_MIN_USUAL_CANDIDATES = 32
_MAX_RATIO = 64
_MAX_CANDIDATES = 4096
"""Calibration stops at the larger of these two: codes that need more are too coarse to use."""
_CANDIDATE_COST = {"device": 100.0, "host": 1000.0}
"""About how many rows can be scanned in the time that it takes to fetch and measure a vector."""


class CodedIVF(CodesOnlyMixin):
    """An index that estimates distances from codes, and may measure the best candidates."""

    _size_parameters: ClassVar[str]
    """What a user raises for larger codes."""
    _recall_parameters = operator.attrgetter("target_recall", "n_probes", "refine_ratio")
    _rules: ClassVar[Rules] = BaseIVF._rules | {
        "store_vectors": (rules.one_of(["device", "host"]), rules.NONE)
    }
    _search_rules: ClassVar[Rules] = BaseIVF._search_rules | {
        "refine_ratio": (rules.AUTO, rules.NONE, rules.float_from(1.0))
    }

    refine_ratio: float | str | None
    store_vectors: Store

    @property
    def store_vectors_(self) -> Store:
        """Where the rows themselves are kept."""
        return self._fitted.store

    @property
    def refine_ratio_(self) -> float | None:
        """The candidates for each neighbour in a query for ``n_neighbors``."""
        n_rows = self._fitted.n_slots
        k = min(self.n_neighbors, n_rows)
        candidates = self._candidates(k, setting_at(self._schedule, k))
        return None if candidates is None else min(candidates, n_rows) / k

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_refinable(self.store_vectors)

    def _check_search_parameters(self) -> None:
        super()._check_search_parameters()
        self._check_refinable(self._fitted.store)

    def _check_refinable(self, store: Store) -> None:
        if store is None and self.refine_ratio not in ("auto", None):
            raise ValueError(
                f"refine_ratio={self.refine_ratio} needs the rows to measure candidates against, "
                "and store_vectors=None keeps only their codes. Set refine_ratio=None, or fit with "
                "store_vectors='device' or 'host'."
            )

    def _wanted_store(self) -> Store:
        return self.store_vectors

    def _blur(self) -> float:
        return BLUR if self.refine_ratio == "auto" else 0.0

    def _tunables(self, k: int) -> dict[str, Tunable]:
        tunables, store = super()._tunables(k), self._fitted.store
        if self.refine_ratio == "auto" and store is not None:
            maximum = min(max(_MAX_RATIO * k, _MAX_CANDIDATES), self._fitted.n_slots)
            minimum = min(min_candidates(k), maximum)
            # Too few probes lose the farthest neighbours, but too few candidates lose any of them,
            # even a query's own row.
            tunables["n_candidates"] = Tunable(
                minimum, maximum, _CANDIDATE_COST[store], generous=True
            )
        return tunables

    def _candidates(self, k: int, tuned: Setting) -> int | None:
        ratio = self.refine_ratio
        if ratio is None or self._fitted.store is None:
            return None
        if not isinstance(ratio, str):
            return math.ceil(min(float(ratio), self.n_samples_fit_) * k - 1e-9)
        if self.n_probes == "auto" and "n_candidates" in tuned:
            return max(k, tuned["n_candidates"])
        return max(_USUAL_RATIO * k, _MIN_USUAL_CANDIDATES, tuned.get("n_candidates", 0))

    def _advice(self) -> str:
        if self.n_probes != "auto":
            return super()._advice()
        if self._fitted.store is None:
            return f"Raise {self._size_parameters}, or re-rank with store_vectors='host'."
        if self.refine_ratio == "auto":
            return f"Raise {self._size_parameters}, or use IVFFlatIndex."
        return "Raise refine_ratio, or set it to 'auto'."
