"""What the two inverted-file indexes share."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from .._core.base import parameters as rules
from .._core.base.types import Array, Metric
from .._core.device.backend import Backend
from .._core.rows.interchange import Origin
from .._core.rows.joined import JoinedRows
from .._core.rows.sampling import RowSampler
from .._core.rows.sources import Source
from .._core.rows.validation import storage_dtype, working_dtype
from .._engines.codes import Layout, train_quantiser, training_rows, usual_lists
from .._engines.filters import Subset
from .._engines.index import (
    DECLINED,
    DOUBTFUL,
    MARGIN,
    MARGIN_UNIT,
    USUAL,
    Answered,
    Margin,
    Setting,
    Tier,
    Tunable,
    setting_at,
    tunable_margin,
)
from .._engines.ivf import (
    BLUR,
    Lists,
    Store,
    choose_store,
    extend_lists,
    fill_lists,
    list_tier,
    max_probes,
    widened_scan,
)
from .._engines.updates import Effort, Search
from ._fitted_lists import FittedLists
from ._growing import GrowingIndex
from ._index import BaseIndex, Rules
from ._tuning import seen_rows

_SCANS_PER_CANDIDATE = 32
"""The rows that are scanned in the time that it takes to select one and measure it exactly."""
_PROBES_PER_MARGIN = 0.1
"""About how many more lists one more `MARGIN_UNIT` reaches."""
_PROBES_IN_A_TRIAL = 48
"""What a backend plans for, until the usual number is known."""
_MIN_SHARE_OF_PROBES = 1 / 4


class BaseIVF(GrowingIndex):
    """An index that divides its rows among lists, and scans those nearest to a query."""

    _effort_parameter = "n_probes"
    _recall_parameters: ClassVar[operator.attrgetter[tuple[Any, ...]]] = operator.attrgetter(
        "target_recall", "n_probes"
    )
    _outgrown_at = 4
    _rules: ClassVar[Rules] = BaseIndex._rules | {"n_lists": (rules.int_from(1), rules.AUTO)}
    _search_rules: ClassVar[Rules] = {"n_probes": (rules.int_from(1), rules.AUTO)}

    _structure: ClassVar[type[FittedLists]] = FittedLists

    n_lists: int | str
    n_probes: int | str
    _fitted: FittedLists

    @abstractmethod
    def _layout(self, n_lists: int, width: int, store: Store) -> Layout:
        """Return how the rows are encoded."""

    @abstractmethod
    def _candidates(self, k: int, tuned: Setting) -> int | None:
        """Return how many rows are measured exactly, of any number, or None for the estimates."""

    @property
    def n_probes_(self) -> int | None:
        """The lists that a usual query for ``n_neighbors`` probes, or None until calibrated."""
        usual = self._usual_effort(setting_at(self._schedule, self.n_neighbors))
        return usual and min(usual, self.n_lists_)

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
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> None:
        layout = self._layout(self._count_lists(X.shape[0]), X.shape[1], store)
        if isinstance(X, Source):  # One pass serves every sample.
            samples = training_rows(X.shape, layout, sampler), sampler.held_out(), seen_rows(len(X))
            X.remember(backend, np.concatenate(samples))
        self._build_lists(backend, X, metric, origin, store, layout, sampler, random_state)

    def _count_lists(self, n_rows: int) -> int:
        return min(usual_lists(n_rows) if self.n_lists == "auto" else int(self.n_lists), n_rows)

    def _build_lists(
        self,
        backend: Backend,
        X: Any,
        metric: Metric,
        origin: Origin,
        store: Store,
        layout: Layout,
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> None:
        self.n_lists_, dtype = layout.n_lists, storage_dtype(X)
        quantiser = train_quantiser(backend, X, dtype, metric, layout, sampler, random_state)
        store = choose_store(backend, quantiser, X, dtype, store)
        filled = fill_lists(backend, quantiser, X, dtype, store)
        self._fitted = self._structure(backend, quantiser, *filled, store, working_dtype(X), origin)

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
        self._fitted = self._structure(
            backend, old.quantiser, *filled, old.store, old.dtype, old.origin
        )

    def _tunables(self, k: int) -> dict[str, Tunable]:
        """The unit of cost is the scan of one row."""
        if not self._is_automatic():
            return {}
        cost = _PROBES_PER_MARGIN * self._fitted.n_slots / self.n_lists_
        return {MARGIN: tunable_margin(cost, has_ceiling=self._candidates(k, {}) is None)}

    def _completed(self, found: Setting, efforts: np.ndarray) -> Setting:
        """With very few lists, a GPU would get no useful threshold from their first tiles."""
        usual = math.ceil(efforts.mean())
        return found | {USUAL: usual, "n_probes": math.ceil(usual * _MIN_SHARE_OF_PROBES)}

    def _probes(self, tuned: Setting) -> int:
        wanted = self._usual_effort(tuned)
        assert wanted is not None
        return min(wanted, self.n_lists_)

    def _blur(self) -> float:
        """Return the ``blur`` of `Lists.attempt`."""
        return BLUR

    def _deviations(self) -> float:
        """Likewise, its ``deviations``."""
        return 0.0

    def _first_tier(
        self,
        fitted: FittedLists,
        structure: Lists,
        k: int,
        tuned: Setting,
        spare: int,
        allowed: Subset | None,
        counts: bool = False,
    ) -> tuple[Tier, Effort]:
        n_rows, n_lists, candidates = fitted.n_slots, self.n_lists_, self._candidates(k, tuned)
        n_allowed = n_rows if allowed is None else allowed.count
        if n_allowed < n_rows:  # The k nearest of some rows are about as far as this many of all.
            tuned = setting_at(self._schedule, k * n_rows / n_allowed)  # type: ignore[arg-type]
        margin = self._margin(fitted, tuned, counts)
        minimum = min(tuned.get("n_probes", 1), n_lists)
        candidates, blur = (None, 0.0) if candidates is None else (candidates + spare, self._blur())
        tier = list_tier(
            structure,
            k + spare,
            minimum,
            candidates,
            margin,
            blur,
            allowed,
            n_allowed,
            self._deviations(),
        )
        return tier, Effort("lists", margin.usual * n_rows // n_lists, margin.usual)

    def _margin(self, fitted: FittedLists, tuned: Setting, counts: bool = False) -> Margin:
        # Vectors on the host would take longer to search than all the lists do.
        may_decline = self._candidates(1, tuned) is not None and fitted.store == "device"
        maximum = max_probes(self.n_lists_) if may_decline else self.n_lists_
        usual = min(tuned.get(USUAL, _PROBES_IN_A_TRIAL), maximum)
        return Margin(tuned[MARGIN] * MARGIN_UNIT, maximum, usual, counts)

    def _trial(
        self, queries: Array, k: int, spare: int, tuned: Setting, hidden: np.ndarray | None
    ) -> Answered:
        fitted, passed_on, efforts = self._fitted, None, None
        backend, lists = fitted.placed(self._backend_after_pickle)
        if MARGIN in tuned:
            tier, _ = self._first_tier(fitted, lists, k, tuned, spare, None, counts=True)
            distances, indices, verdicts, efforts = tier.attempt(queries)
            # Where candidates are being calibrated, there must be enough without a second attempt.
            minimum = DECLINED if "n_candidates" in tuned else DOUBTFUL
            passed_on = None if verdicts is None else verdicts >= minimum
        else:
            distances, indices = self._searcher(fitted, lists, k, tuned, spare)(queries)
        true = None if self._candidates(k, tuned) is None else backend.to_numpy(distances)
        return Answered(true, backend.to_numpy(indices), passed_on, efforts)

    def _searcher(
        self, fitted: FittedLists, structure: Lists, k: int, tuned: Setting, spare: int
    ) -> Search:
        n_probes, candidates = self._probes(tuned), self._candidates(k, tuned)
        if candidates is not None:
            candidates = min(candidates + spare, fitted.n_slots)
        return lambda queries: structure.search(queries, k + spare, n_probes, candidates)

    def _plan(
        self,
        backend: Backend,
        fitted: Any,
        structure: Any,
        tuned: Setting,
        k: int,
        allowed: Subset | None,
        spare: int = 0,
    ) -> tuple[Search, Effort | None]:
        if allowed is None and not self._has_margin(tuned) and fitted.has_hollow_lists():
            allowed = fitted.every_slot()  # A search among a subset goes on past such lists.
        return super()._plan(backend, fitted, structure, tuned, k, allowed, spare)

    def _effort(self, fitted: FittedLists, k: int, tuned: Setting) -> Effort:
        n_lists = len(fitted.quantiser.centres)
        n_scanned = n_lists + self._probes(tuned) * fitted.n_slots // n_lists
        return Effort("lists", n_scanned + _SCANS_PER_CANDIDATE * (self._candidates(k, tuned) or k))

    def _searcher_among(
        self, fitted: FittedLists, structure: Lists, k: int, tuned: Setting, allowed: Subset
    ) -> tuple[Search, Effort]:
        n_rows, n_lists = fitted.n_slots, len(structure.sizes)
        usual = self._probes(tuned), self._candidates(k, tuned)
        n_probes, candidates, minimum = widened_scan(*usual, n_lists, n_rows, allowed.count)
        return (
            lambda queries: structure.search(queries, k, n_probes, candidates, allowed, minimum),
            Effort("lists", n_probes * n_rows // n_lists, n_probes),
        )
