"""Objects that stay on the workers that made them, and calls to their methods.

Each is the result of an ordinary task, so Dask makes it again if its worker dies. But Dask sees no
GPU memory, takes such an object for small, and would gladly move it to an idle worker. So a call is
restricted to the worker that holds its object. Such a task would wait for ever for a dead worker,
so it is then withdrawn, and sent to the object's new holder.
"""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

import distributed

from .._core.base.config import config_context, get_config

_MAX_ATTEMPTS = 4
"""A call that kills its worker, as by exhausting its memory, must not be repeated for ever."""
_CHECK_SECONDS = 0.25
_RETRY_SECONDS = 0.02


def current_client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        raise RuntimeError(
            "gpuknn.dask needs a running dask.distributed.Client. Start one first, as with "
            "Client(LocalCluster())."
        ) from None


class Task:
    """A function that runs on a worker under the settings of the thread that made it.

    Dask sees nothing of the ``keywords``, so it neither searches them for keys nor rebuilds them.
    """

    def __init__(self, function: Callable[..., Any], **keywords: Any) -> None:
        self.__name__ = f"gpuknn-{function.__name__.strip('_')}"
        self._call = partial(function, **keywords)
        self._settings = get_config() | {"progress": False}

    def __call__(self, *arguments: Any) -> Any:
        with config_context(**self._settings):
            return self._call(*arguments)


@contextmanager
def explaining_losses(noun: str) -> Iterator[None]:
    """Reword what Dask raises for a result that it cannot compute again."""
    try:
        yield
    except CancelledError as error:
        raise RuntimeError(
            f"A {noun} was lost, and Dask cannot compute it again: its rows were scattered to a "
            "worker that has gone, or the cluster was restarted or closed. Nothing was computed "
            "without it. Fit again, on an array that Dask can recompute, such as one read from "
            f"files. Dask reported: {error}"
        ) from error


class Residents:
    """The results of some delayed tasks, kept on the workers. A ``noun`` names one in errors."""

    def __init__(self, tasks: Sequence[Any], noun: str) -> None:
        self.client, self._noun = current_client(), noun
        with explaining_losses(noun):
            self._futures: list[Any] = self.client.compute(list(tasks))

    def __len__(self) -> int:
        return len(self._futures)

    def keep(self, places: Sequence[int]) -> None:
        """Release all but these."""
        self._futures = [self._futures[place] for place in places]

    def changed(self, tasks: Mapping[int, Callable[[Any], Any]]) -> Residents:
        """Return these with some replaced, each by the delayed task that is made from its future.

        That runs where the old one is, if it can. Dask keeps the task, to make the result again.
        """
        with explaining_losses(self._noun):
            other, workers = copy.copy(self), self._holders([self._futures[at] for at in tasks])
            other._futures = list(self._futures)
            for (place, task), worker in zip(tasks.items(), workers, strict=True):
                other._futures[place] = self.client.compute(
                    task(self._futures[place]), workers=[worker], allow_other_workers=True
                )
        return other

    def release(self) -> None:
        """Free them now, even if a traceback still refers to this."""
        for future in self._futures:
            future.release()

    def call(self, method: Callable[..., Any], *each: Sequence[Any], **keywords: Any) -> list[Any]:
        """Return ``method(resident, *its items of each, **keywords)`` for all of them, in order."""
        task = Task(method, **keywords)
        return self._run(task, list(zip(self._futures, *each, strict=True)))

    def call_one(self, place: int, method: Callable[..., Any], **keywords: Any) -> Any:
        """Likewise for one of them."""
        return self._run(Task(method, **keywords), [(self._futures[place],)])[0]

    def _run(self, task: Task, calls: list[tuple[Any, ...]]) -> list[Any]:
        if self.client.status != "running":
            raise RuntimeError(f"The Dask client that held each {self._noun} has been closed.")
        with explaining_losses(self._noun):
            for _ in range(_MAX_ATTEMPTS):
                workers = self._holders([arguments[0] for arguments in calls])
                futures = [
                    self.client.submit(task, *arguments, workers=[worker], pure=False)
                    for arguments, worker in zip(calls, workers, strict=True)
                ]
                try:
                    results: list[Any] | None = self.client.sync(self._gather, futures, workers)
                finally:
                    for future in futures:
                        future.release()
                if results is not None:
                    return results
        raise RuntimeError(
            f"A worker died in each of {_MAX_ATTEMPTS} attempts at {task.__name__}. If the "
            f"workers' logs show that they ran out of memory, make each {self._noun} smaller."
        )

    def _holders(self, futures: list[Any]) -> list[str]:
        """Wait until each is on a worker, and name those. Raises what making one of them raised."""
        while True:
            distributed.wait(futures)
            for future in futures:
                if future.status == "error":
                    future.result()
            holders = self.client.who_has(futures)
            if all(holders.get(future.key) for future in futures):
                return [min(holders[future.key]) for future in futures]
            time.sleep(_RETRY_SECONDS)  # The scheduler has yet to tell the client of a loss.

    async def _gather(self, futures: list[Any], workers: list[str]) -> list[Any] | None:
        """Return the results, or None as soon as one of the workers has gone."""
        results = asyncio.ensure_future(self.client.gather(futures, asynchronous=True))
        try:
            while not (await asyncio.wait([results], timeout=_CHECK_SECONDS))[0]:
                if not set(workers) <= set(await self.client.nthreads(asynchronous=True)):
                    return None
            return list(results.result())
        except distributed.KilledWorker:
            return None
        finally:
            results.cancel()
