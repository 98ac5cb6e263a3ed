"""What the two inverted-file indexes share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from .. import _parameters as rules
from .._algorithms.calibration import Knob, Setting, setting_at
from .._algorithms.filtering import Effort, Search, widened_scan
from .._algorithms.ivf import Store, choose_store, extend_lists, fill_lists
from .._algorithms.joined import JoinedRows
from .._algorithms.quantiser import Layout, train_quantiser, usual_lists
from .._algorithms.sampling import Split
from .._backends.protocol import Backend, Lists, Metric, Subset
from .._interchange import Origin
from .._validation import storage_dtype, working_dtype
from ._fitted_lists import FittedLists
from ._growing import GrowingIndex
from ._index import BaseIndex, Rules

_SCANS_PER_CANDIDATE = 32
"""The rows that are scanned in the time that it takes to select one and measure it exactly."""


class BaseIVF(GrowingIndex):
    """An index that divides its rows among lists, and scans those nearest to a query."""

    _recall_knob = "n_probes"
    _outgrown_at = 4
    _rules: ClassVar[Rules] = BaseIndex._rules | {"n_lists": (rules.int_from(1), rules.AUTO)}
    _search_rules: ClassVar[Rules] = {"n_probes": (rules.int_from(1), rules.AUTO)}

    n_lists: int | str
    n_probes: int | str
    _fitted: FittedLists

    @abstractmethod
    def _layout(self, n_lists: int, width: int) -> Layout:
        """Return how the rows are encoded."""

    @abstractmethod
    def _candidates(self, k: int, tuned: Setting) -> int | None:
        """Return how many rows are measured exactly, of any number, or None for the estimates."""

    @property
    def n_probes_(self) -> int | None:
        """The lists that a query for ``n_neighbors`` probes, or None until that is calibrated."""
        tuned = setting_at(self._schedule, self.n_neighbors)
        return None if self._awaits_calibration() else self._probes(tuned)

    @property
    def list_sizes_(self) -> Any:
        """The number of live rows in each list."""
        return self._fitted.origin.deliver(self._fitted.sizes())

    def _build(
        self,
        backend: Backend,
        X: Any,
        metric: Metric,
        origin: Origin,
        store: Store,
        split: Split,
        random_state: np.random.RandomState,
    ) -> None:
        n_rows, width = X.shape
        wanted = usual_lists(n_rows) if self.n_lists == "auto" else int(self.n_lists)
        self.n_lists_ = min(wanted, n_rows)
        layout, dtype = self._layout(self.n_lists_, width), storage_dtype(X)
        quantiser = train_quantiser(backend, X, dtype, metric, layout, split, random_state)
        store = choose_store(backend, quantiser, X, dtype, store)
        filled = fill_lists(backend, quantiser, X, dtype, store)
        self._fitted = FittedLists(backend, quantiser, *filled, store, working_dtype(X), origin)

    def _can_extend(self, n_rows: int, drops_rows: bool) -> bool:
        wanted = self.n_lists_ if self.n_lists == "auto" else int(self.n_lists)
        return self.n_lists_ == min(wanted, n_rows)

    def _extend(
        self,
        backend: Backend,
        rows: JoinedRows,
        kept: np.ndarray | None,
        n_new: int,
        random_state: np.random.RandomState,
    ) -> None:
        old = self._fitted
        filled = extend_lists(backend, old.quantiser, old.lists, rows, kept, n_new, old.store)
        self._fitted = FittedLists(
            backend, old.quantiser, *filled, old.store, old.dtype, old.origin
        )

    def _knobs(self, k: int) -> dict[str, Knob]:
        """The unit of cost is the scan of one row."""
        if self.n_probes != "auto":
            return {}
        return {"n_probes": Knob(1, self.n_lists_, self._fitted.n_slots / self.n_lists_)}

    def _probes(self, tuned: Setting) -> int:
        wanted = tuned["n_probes"] if self.n_probes == "auto" else int(self.n_probes)
        return min(wanted, self.n_lists_)

    def _searcher(
        self, fitted: FittedLists, structure: Lists, k: int, tuned: Setting, spare: int
    ) -> Search:
        n_probes, candidates = self._probes(tuned), self._candidates(k, tuned)
        if candidates is not None:
            candidates = min(candidates + spare, fitted.n_slots)
        return lambda queries: structure.search(queries, k + spare, n_probes, candidates)

    def _plan(
        self, fitted: Any, structure: Any, tuned: Setting, k: int, allowed: Subset | None
    ) -> tuple[Search, Effort | None]:
        if allowed is None and fitted.has_hollow_lists():
            allowed = fitted.every_slot()  # A search among a subset goes on past such lists.
        return super()._plan(fitted, structure, tuned, k, allowed)

    def _effort(self, fitted: FittedLists, k: int, tuned: Setting) -> Effort:
        n_lists = len(fitted.quantiser.centres)
        n_scanned = n_lists + self._probes(tuned) * fitted.n_slots // n_lists
        return Effort("lists", n_scanned + _SCANS_PER_CANDIDATE * (self._candidates(k, tuned) or k))

    def _searcher_among(
        self, fitted: FittedLists, structure: Lists, k: int, tuned: Setting, allowed: Subset
    ) -> tuple[Search, Effort]:
        n_rows, n_lists = fitted.n_slots, len(structure.sizes)
        usual = self._probes(tuned), self._candidates(k, tuned)
        n_probes, candidates, fewest = widened_scan(*usual, n_lists, n_rows, allowed.count)
        return (
            lambda queries: structure.search(queries, k, n_probes, candidates, allowed, fewest),
            Effort("lists", n_probes * n_rows // n_lists, n_probes),
        )
