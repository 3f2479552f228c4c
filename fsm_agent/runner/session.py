"""One owner's stretch of a run: it records steps and commits them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from attrs import evolve

from fsm_agent.errors import RunHalted, UsageError
from fsm_agent.machine import fold
from fsm_agent.machine.facts import Asked, Fact, Step, UserMessage
from fsm_agent.machine.state import RunState
from fsm_agent.runner import tracing
from fsm_agent.runner.feed import Feed
from fsm_agent.runner.kit import Kit, Loaded
from fsm_agent.store.lease import Lease
from fsm_agent.store.run import Run
from fsm_agent.store.store import Store

log = logging.getLogger("fsm_agent")
log.addHandler(logging.NullHandler())

Watcher = Callable[[list[Step], int, int], None]
"""Told of each commit: all the run's steps, and the slice of them that it stored."""


class Caller(NamedTuple):
    """Who drives, and what they brought along."""

    kit: Kit
    store: Store
    deps: Any = None
    feed: Feed | None = None
    watcher: Watcher | None = None
    recipe: str | None = None
    parent: "Session | None" = None

    @property
    def depth(self) -> int:
        return self.parent.caller.depth + 1 if self.parent else 0


StartRun = Callable[[Caller, str, UserMessage], Awaitable[Run[Any]]]


class Session:
    def __init__(
        self, caller: Caller, loaded: Loaded, lease: Lease, steps: list[Step], run: RunState, start_run: StartRun
    ) -> None:
        self.caller, self.kit, self.toolbox, self.lease = caller, caller.kit, loaded.toolbox, lease
        self.steps, self.run = steps, run
        self.committed = self.found_at = len(steps)
        self.spans = tracing.spans_for(caller.kit)
        self.halt: RunHalted | None = None
        """What to raise once the pause that it caused is stored."""
        self.start_run = start_run
        """The way into a sub-agent's run."""
        self.memo: dict[object, Any] = {}
        self._choose = caller.kit.machine.chooser.choose
        self._stoppable = False
        self._scope: asyncio.Timeout | None = None
        self._new_setup = None if run.setup == loaded.setup else loaded.setup
        if self._new_setup:
            fold.adopt(run, self._new_setup)

    def record(self, fact: Fact | None) -> None:
        """Take one step: absorb the fact, ask the guards, move. It is stored by the next commit."""
        run = self.run
        if self.caller.deps is not None and isinstance(fact, UserMessage | Asked):
            fact = evolve(fact, with_deps=True)
        fold.absorb(run, fact)
        edge = self._choose(run, self.kit.limits)
        step = Step(run.seq, run.state, edge.dest, edge.guard, fact, datetime.now(UTC), self._new_setup)
        if step.seq == 1 and (parent := self.caller.parent) and (begun := parent.run.doubtful | parent.run.inherited):
            step = evolve(step, inherited=tuple(sorted(begun)))
        fold.move(run, step)
        self._new_setup = None
        self.steps.append(step)

    async def commit(self, sync: bool = False) -> None:
        """Store the recorded steps. Nothing outside the process is ever done with steps uncommitted."""
        start, end = self.committed, len(self.steps)
        if start == end:
            return
        new, self.committed = self.steps[start:], end
        await self.lease.append(new, self.run, sync)
        self.spans.transitions(new)
        if log.isEnabledFor(logging.DEBUG):
            for step in new:
                log.debug("Run %r step %d: %s -> %s [%s]", self.id, step.seq, step.source, step.dest, step.guard)
        if self.caller.watcher:
            self.caller.watcher(self.steps, start, end)
        if self.caller.feed:
            self.caller.feed.put(*new)

    async def checkpoint(self) -> None:
        """Commit, at a place where stopping loses nothing. A stream's reader catches up here, or ends the drive."""
        await self.commit()
        if self.caller.feed:
            with self.stoppable():
                await self.caller.feed.caught_up()

    @property
    def id(self) -> str:
        return self.lease.head.id

    def need_deps(self, user: str) -> None:
        """Going on without them would turn a slip of the caller into a failed call."""
        if self.run.had_deps and self.caller.deps is None:
            raise UsageError(f"Run {self.lease.head.root!r} had deps, and {user} takes them. Pass deps= to resume it.")

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """A wait that a stream's reader may break off by leaving."""
        self._stoppable = True
        if self.caller.feed and self.caller.feed.left:
            self.interrupt()
        try:
            yield
        finally:
            self._stoppable = False

    def interrupt(self) -> None:
        """Break off whatever the driver awaits."""
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    async def until_interrupted(self, work: Awaitable[None]) -> bool:
        """False if a cancel, or a reader that left, cut the work short."""
        loop = asyncio.get_running_loop()

        def soon(action: Callable[[], None]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(action)

        def reader_left() -> None:
            self.lease.announce_leaving()
            soon(lambda: self.interrupt() if self._stoppable else None)

        self.lease.watch(lambda: soon(self.interrupt))
        if self.caller.feed:
            self.caller.feed.on_leave = reader_left
        try:
            async with asyncio.timeout(None) as scope:
                self._scope = scope
                await work
        except TimeoutError:
            if not scope.expired():
                raise
            return False
        finally:
            self._scope = None
        return True
