"""How the ``memory_limit`` setting is shared out among the parts of a call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ._config import LEAST_MEMORY_LIMIT, config_context, get_setting

WORKSPACE_SHARE = 1 / 2
"""For the workspace of a backend's operation."""
BATCH_SHARE = 1 / 4
"""For the rows or queries that it is given, and its answers."""
RESIDENT_SHARE = 3 / 4
"""The most that rows from the host take, with all that is built on them, if they have a choice."""

_UNCHANGED = nullcontext()


def share_of_limit(share: float, most: int) -> int:
    """Return ``most`` bytes, or a share of the limit if that is fewer."""
    limit = get_setting("memory_limit")
    return most if limit is None else min(most, int(limit * share))


def room_for(free_bytes: int) -> int:
    """Return the bytes that a call may plan on. Free memory comes in pieces, so not all of it."""
    return share_of_limit(1, free_bytes * 7 // 8)


def holding(count_bytes: Callable[[], int]) -> AbstractContextManager[None]:
    """Lower the limit, in a block, by the bytes that an estimator holds, up to their share."""
    if (limit := get_setting("memory_limit")) is None:
        return _UNCHANGED
    left = limit - min(count_bytes(), int(limit * RESIDENT_SHARE))
    return config_context(memory_limit=max(left, LEAST_MEMORY_LIMIT))
