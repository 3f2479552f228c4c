"""The channel between a driver and the reader of its stream. The driver never runs far ahead of the reader."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fsm_agent.machine.facts import Step
from fsm_agent.models.base import Delta, Retracted
from fsm_agent.store.run import Run

Event = Step | Delta

_driving: set[asyncio.Task[None]] = set()


class Feed:
    def __init__(self, drive: Callable[["Feed"], Awaitable[Run[Any]]]) -> None:
        self.result: Run[Any] | None = None
        self.left = False
        self.on_leave: Callable[[], None] | None = None
        self.has_open_reply = False
        self._drive = drive
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None
        self._events: list[Event] = []
        self._more = asyncio.Event()
        self._wanted = asyncio.Event()

    @property
    def started(self) -> bool:
        return self._task is not None

    def put(self, *events: Event) -> None:
        self._events += events
        self.has_open_reply = False
        self._wanted.clear()
        self._more.set()

    def write(self, delta: Delta) -> None:
        self.put(delta)
        self.has_open_reply = not isinstance(delta, Retracted)

    async def caught_up(self) -> None:
        """Never returns once the reader has left: the session breaks the wait off."""
        await self._wanted.wait()
        if self.left:
            await asyncio.Event().wait()

    async def take(self) -> list[Event]:
        """The events since the last call. None are left when the run has paused or ended."""
        if self.left:
            return []
        if self._task is None:
            self._task = asyncio.ensure_future(self._run())
            _driving.add(self._task)
            self._task.add_done_callback(_driving.discard)
            self._task.add_done_callback(lambda _: self._more.set())
        try:
            while not (self._events or self._task.done()):
                self._wanted.set()
                self._more.clear()
                await self._more.wait()
        except asyncio.CancelledError:
            await self.stop(at_once=True)
            raise
        events, self._events = self._events, []
        if not events and (error := self._error):
            self._error = None
            raise error
        return events

    async def _run(self) -> None:
        try:
            self.result = await self._drive(self)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self._error = error
        finally:
            self.on_leave = None

    def leave(self) -> None:
        """From any thread: have the driver stop as soon as no call is in flight."""
        self.left = True
        if on_leave := self.on_leave:
            on_leave()

    async def stop(self, at_once: bool = False) -> None:
        """Leave, and wait until the driver has let go of the run."""
        self.leave()
        if self._task is None:
            return
        try:
            if not at_once:
                await asyncio.wait([self._task])
        finally:
            if self._task.cancel():
                await asyncio.wait([self._task])
