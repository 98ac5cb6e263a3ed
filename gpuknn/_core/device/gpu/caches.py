"""Gives the card back what CuPy's pool has cached for streams that are no longer used.

The pool keeps a cache for each stream, which no other stream can draw on, and which outlives it.
Nothing says when a stream is done with: torch never destroys one, and a program may keep any
number. So each thread claims the streams that it used last, and the others count as abandoned.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

_CLAIMS_PER_THREAD = 2
_SLACK_BYTES = 16 << 20
"""Freeing makes the card wait, so the caches may grow by this much first."""
_MAX_REMEMBERED = 64
"""Abandoned streams are swept again, since their results may be freed later."""


class _Claim:
    """Lives as long as some thread claims a stream."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.latest: Hashable = None
        self.claims: dict[Hashable, _Claim] = {}


class StreamCaches:
    """The caches of one card.

    A stream is named by its handle. A thread's own default stream has none that others can use,
    and is named by any other object.

    Parameters
    ----------
    current_pool
        Returns CuPy's pool, or None if another allocator is in use.
    stream_of
        Returns the CuPy stream for a handle.
    """

    def __init__(
        self, current_pool: Callable[[], Any | None], stream_of: Callable[[int], Any]
    ) -> None:
        self._current_pool = current_pool
        self._stream_of = stream_of
        self._thread = _OfThread()
        self._lock = threading.Lock()
        self._claims: weakref.WeakValueDictionary[Hashable, _Claim] = weakref.WeakValueDictionary()
        self._dropped: list[Hashable] = []  # A thread that ends can do little more than append.
        self._abandoned: set[Hashable] = set()
        self._least_cached = 0  # since the last sweep

    def use(self, stream: Hashable) -> None:
        """Note that this thread is about to allocate on a stream, with the card current."""
        if stream == self._thread.latest and not self._dropped:
            return
        with self._lock:
            self._claim(stream)
            if self._dropped:
                self._sweep()

    def _claim(self, stream: Hashable) -> None:
        self._thread.latest = stream
        if stream == 0:  # The default stream is never abandoned.
            return
        if (claim := self._claims.get(stream)) is None:
            claim = self._claims[stream] = _Claim()
            weakref.finalize(claim, self._dropped.append, stream)
        claims = self._thread.claims
        claims.pop(stream, None)
        claims[stream] = claim
        if len(claims) > _CLAIMS_PER_THREAD:
            del claims[next(iter(claims))]

    def _sweep(self) -> None:
        while self._dropped:
            self._abandoned.add(self._dropped.pop())
        self._abandoned.difference_update(self._claims)
        if (pool := self._current_pool()) is None:
            self._abandoned.clear()
            return
        cached = pool.free_bytes()
        self._least_cached = min(self._least_cached, cached)
        is_full = len(self._abandoned) > _MAX_REMEMBERED
        if cached <= self._least_cached + _SLACK_BYTES and not is_full:
            return
        handles = [stream for stream in self._abandoned if isinstance(stream, int)]
        if is_full or len(handles) < len(self._abandoned):
            pool.free_all_blocks()
            self._abandoned.clear()
        else:
            for handle in handles:
                pool.free_all_blocks(self._stream_of(handle))
        self._least_cached = pool.free_bytes()
