"""What a plan is made for: the card, and any choices forced on the planner."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_CHOICES = {
    "search": ("screen", "direct"),
    "operand": ("int8", "float16"),
    "tile_loop": ("mma",),
    "nearest": ("direct", "tensor", "unfused", "search"),
    "lists": ("tables", "tiles"),
    "prunes": (False, True, "zones"),
    "seeding": ("rounds", "turns"),
    "symmetry": (False, True),
}
_MIN_SHARED_MEMORY = 48 << 10


class Card(NamedTuple):
    """The properties that plans depend on."""

    name: str
    """As the driver gives it."""
    capability: tuple[int, int]
    """The compute capability, as (major, minor)."""
    multiprocessors: int
    """How many the card has."""
    shared_memory: int
    """The most bytes that one block can have."""
    wgmma: bool
    """Whether the code that the card loads has the Hopper tile loop."""


class Overrides(NamedTuple):
    """Choices taken away from the planner. None of them changes a query's exact neighbours."""

    search: str | None = None
    """``"screen"`` (tensor cores) or ``"direct"``. For a search, it must hold in ``fit`` too."""
    tile_loop: str | None = None
    """``"mma"`` runs the portable loop on Hopper too."""
    shared_memory: int | None = None
    """Plans as if a block could have only this many bytes."""
    nearest: str | None = None
    """The nearest-centre kernel, wherever it can run: see `NearestPlan`."""
    lists: str | None = None
    """How an inverted-file index scans its lists: see `ListPlan`."""
    keeps_sample: bool | None = None
    """Whether a scan by tiles stores the scores of its sample."""
    operand: str | None = None
    """``"int8"`` or ``"float16"``: what a screen multiplies first. It must hold in ``fit``."""
    prunes: bool | str | None = None
    """Whether Lloyd's iteration keeps bounds on the ``"tensor"`` kernel; or ``"zones"``, on any."""
    seeding: str | None = None
    """Whether k-means++ chooses its rows in ``"rounds"`` of many, or in ``"turns"``."""
    symmetry: bool | None = None
    """Whether a search of the rows for themselves screens each pair only once."""

    def restrict(self, card: Card) -> Card:
        """Return the card without what these overrides take from it."""
        return card._replace(
            shared_memory=min(card.shared_memory, self.shared_memory or card.shared_memory),
            wgmma=card.wgmma and self.tile_loop != "mma",
        )

    def checked(self) -> Overrides:
        """Return self, or raise ValueError if a choice does not exist."""
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be None or one of {choices}. Got {value!r} instead.")
        if self.shared_memory is not None and self.shared_memory < _MIN_SHARED_MEMORY:
            raise ValueError(f"shared_memory must be at least {_MIN_SHARED_MEMORY} bytes.")
        return self


class _State(threading.local):
    overrides: Overrides | None = None


_state = _State()


def current_overrides() -> Overrides:
    """Return this thread's overrides, which start from ``GPUKNN_TILE_LOOP``."""
    if _state.overrides is None:
        _state.overrides = Overrides(tile_loop=os.environ.get("GPUKNN_TILE_LOOP") or None).checked()
    return _state.overrides


@contextmanager
def override(**choices: Any) -> Iterator[None]:
    """Force choices on the plans that this thread makes, inside a ``with`` block.

    Parameters
    ----------
    nearest : {"direct", "tensor", "unfused", "search"}, optional
        The nearest-centre kernel, for the shapes that it can run.
    search : {"screen", "direct"}, optional
        Tensor cores or direct subtraction, for searches and distance matrices.
    operand : {"int8", "float16"}, optional
        What the tensor cores multiply first, in a search or for the nearest centre.
    lists : {"tables", "tiles"}, optional
        Lookup tables or tensor cores, for the lists of an inverted-file index.
    keeps_sample : bool, optional
        Whether tensor cores store the scores that they take thresholds from. It changes no answer.
    prunes : bool or "zones", optional
        Whether k-means skips the rows, or the zones of centres, that its bounds settle, and a
        silhouette the clusters that cannot be nearest. It changes no result.
    seeding : {"rounds", "turns"}, optional
        Whether k-means++ chooses many rows for each pass, or one. A seed then picks other rows.
    symmetry : bool, optional
        Whether ``kneighbors()`` with no queries screens each pair of rows once, or both ways.
    tile_loop : {"mma"}, optional
        The portable tile loop, even on Hopper.
    shared_memory : int, optional
        Plan as if a block could have only this many bytes.
    """
    before = current_overrides()
    _state.overrides = before._replace(**choices).checked()
    try:
        yield
    finally:
        _state.overrides = before
