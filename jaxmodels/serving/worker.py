"""Runs the engine in a thread of its own, and hands each job's tokens to the event loop that waits for them."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from jaxmodels.inference.engine import Engine, Event
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.replies.parser import Delta


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arrivals: queue.SimpleQueue[Sequence[Generation] | None] = queue.SimpleQueue()
        self._listeners: dict[Generation, Callable[[Event], object]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            thread.join()

    @contextlib.contextmanager
    def events(self, jobs: Sequence[Generation]) -> Iterator[AsyncIterator[Event]]:
        """Starts the jobs, and gives their events until all have finished. Leaving the block frees their slots."""
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        async def received() -> AsyncIterator[Event]:
            unfinished = len(jobs)
            while unfinished:
                job, delta = await events.get()
                if job.error:
                    raise job.error
                unfinished -= bool(delta.finish_reason)
                yield job, delta

        self._listeners |= dict.fromkeys(jobs, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
        self._arrivals.put(jobs)
        try:
            yield received()
        finally:
            for job in jobs:
                job.cancelled = True
                del self._listeners[job]

    def _work(self) -> None:
        while self._take_arrivals():
            try:
                for event in self.engine.step():
                    self._tell(event)
            except Exception as error:  # Such as running out of memory. The KV cache is lost, but not the server.
                for job in self.engine.abandon():
                    job.error = error
                    self._tell((job, Delta()))

    def _take_arrivals(self) -> bool:
        """Waits if there is no work, and returns False once the server is stopping."""
        while not (self._arrivals.empty() and (self.engine.running or self.engine.waiting)):
            if (jobs := self._arrivals.get()) is None:
                return False
            self.engine.waiting.extend(jobs)
        return True

    def _tell(self, event: Event) -> None:
        if listener := self._listeners.get(event[0]):
            listener(event)
