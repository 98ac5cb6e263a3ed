"""Checks of the small calls that replay a recorded search."""

from gpuknn._check.approximate import check_replays, check_same, only_replays, ordinary, warmed

__all__ = ["check_replays", "check_same", "lanes", "only_replays", "ordinary", "warmed"]


def lanes(model):
    prepared = model._fitted.prepared
    return [lane for kind in prepared.kinds.values() for lane in kind.idle] if prepared else []
