"""A run as a stream of events, sync or async."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self

from fsm_agent.errors import UsageError
from fsm_agent.runner import bridge
from fsm_agent.runner.feed import Event, Feed
from fsm_agent.store.run import Run, T


class _Stream(Generic[T]):
    def __init__(self, run_id: str, feed: Feed, stored: Callable[[], Run[Any]]) -> None:
        self.run_id = run_id
        self._feed = feed
        self._stored = stored

    @property
    def run(self) -> Run[T]:
        """The result. Before the stream has ended, the run as it is stored."""
        if not self._feed.started:
            raise UsageError("The stream has not started. Iterate over it first.")
        return self._feed.result or self._stored()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of run {self.run_id!r}>"


class Stream(_Stream[T]):
    """Leaving the loop early waits for the calls in flight and leaves a run that resumes."""

    _held: Iterator[Event] | None = None
    _loop: bridge.Loop | None = None

    def __iter__(self) -> Iterator[Event]:
        # A loop holds the only reference to a new generator, so `break` closes it.
        return self._held or self._events()

    def __next__(self) -> Event:
        self._held = self._held or self._events()
        return next(self._held)

    def _events(self) -> Iterator[Event]:
        self._loop = self._loop or bridge.loop()
        return _pull(self._loop, self._feed)

    def close(self, *, at_once: bool = False) -> None:
        """Stop driving. With `at_once`, calls in flight are left interrupted."""
        _stop(self._loop, self._feed, at_once)

    def __enter__(self) -> Self:
        self._held = self._held or self._events()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.close(at_once=kind is KeyboardInterrupt)


def _pull(loop: bridge.Loop, feed: Feed) -> Iterator[Event]:
    try:
        while events := loop.call(feed.take()):
            yield from events
    except GeneratorExit:
        _stop(loop, feed, at_once=False)
        raise


def _stop(loop: bridge.Loop | None, feed: Feed, at_once: bool) -> None:
    feed.leave()
    if loop and loop.can_wait and not sys.is_finalizing():  # The collector may get here on any thread.
        loop.call(feed.stop(at_once))


class _Reader:
    """No async generator: that is closed some time after a `break`, and a `resume` would find the run busy."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._events: deque[Event] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._events:
            self._events.extend(await self._feed.take())
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()

    def __del__(self) -> None:
        self._feed.leave()


class AsyncStream(_Stream[T]):
    """Leaving the loop early lets the calls in flight finish and leaves a run that resumes."""

    _held: _Reader | None = None

    def __aiter__(self) -> _Reader:
        return self._held or _Reader(self._feed)

    async def __anext__(self) -> Event:
        self._held = aiter(self)
        return await anext(self._held)

    async def aclose(self, *, at_once: bool = False) -> None:
        """Stop driving. With `at_once`, calls in flight are left interrupted."""
        await self._feed.stop(at_once)

    async def __aenter__(self) -> Self:
        self._held = aiter(self)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        await self.aclose(at_once=kind is not None and not issubclass(kind, Exception))
