"""Runs the engine in a thread of its own, and hands each generation's tokens to the event loop that awaits them."""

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
    def events(self, generations: Sequence[Generation]) -> Iterator[AsyncIterator[Event]]:
        """Starts the generations, and gives their events until all have ended. Leaving the block frees their slots."""
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        async def received() -> AsyncIterator[Event]:
            unfinished = len(generations)
            while unfinished:
                generation, delta = await events.get()
                if generation.error:
                    raise generation.error
                if delta.finish_reason:
                    unfinished -= 1
                yield generation, delta

        def listener(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        self._listeners |= dict.fromkeys(generations, listener)
        self._arrivals.put(generations)
        try:
            yield received()
        finally:
            for generation in generations:
                generation.cancelled = True
                del self._listeners[generation]

    def _work(self) -> None:
        while self._take_arrivals():
            try:
                for event in self.engine.step():
                    self._notify(event)
            except Exception as error:  # Such as running out of memory. The KV cache is lost, but not the server.
                for generation in self.engine.abandon():
                    generation.error = error
                    self._notify((generation, Delta()))

    def _take_arrivals(self) -> bool:
        """Waits if there is no work, and returns False once the server is stopping."""
        while not (self._arrivals.empty() and (self.engine.running or self.engine.waiting)):
            generations = self._arrivals.get()
            if generations is None:
                return False
            self.engine.waiting.extend(generations)
        return True

    def _notify(self, event: Event) -> None:
        generation, _ = event
        if listener := self._listeners.get(generation):
            listener(event)
