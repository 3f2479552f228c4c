"""The ways into a run: start it, send to it, resume it. Each takes the run, drives it and lets go."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsm_agent.errors import AgentChanged, NotFound, RunBusy, UsageError
from fsm_agent.machine import fold
from fsm_agent.machine.facts import Fact, Resumed, UserMessage
from fsm_agent.machine.setup import DONE
from fsm_agent.machine.state import RunState
from fsm_agent.runner import driver
from fsm_agent.runner.session import Caller, Session, log
from fsm_agent.store import inbox, records
from fsm_agent.store.lease import IdTaken, Lease, LeaseLost
from fsm_agent.store.records import child_run_id
from fsm_agent.store.run import Run, loaded, pending_of
from fsm_agent.toolkit.toolbox import Toolbox

Opening = Callable[[Run[Any]], Run[Any] | UserMessage | None]
"""Given the stored run: a result to return as it is, a message that starts a turn, or None to go on."""


async def start(caller: Caller, run_id: str, message: UserMessage) -> Run[Any]:
    parts, parent = await caller.kit.load(), caller.parent
    head = records.new_head(
        run_id, message, parent.lease.head if parent else None, agent=caller.kit.name, recipe=caller.recipe
    )
    lease = Lease(caller.store.database, head)
    try:
        return await _drive(Session(caller, parts, lease, [], RunState(), start), message)
    except IdTaken:
        pass
    finally:
        await lease.release()
    return await _enter(caller, run_id, partial(same_task, message))


async def send(caller: Caller, run_id: str, message: UserMessage) -> Run[Any]:
    return await _enter(caller, run_id, partial(next_turn, message))


async def resume(caller: Caller, run_id: str) -> Run[Any]:
    return await _enter(caller, run_id, lambda stored: None)


def same_task(message: UserMessage, stored: Run[Any]) -> Run[Any] | None:
    if stored.steps[0].fact != message:
        raise UsageError(f"Run {stored.id!r} exists with another task. Go on with it by send, or use a new id.")
    return _finished_turn(stored, 0)


def next_turn(message: UserMessage, stored: Run[Any]) -> Run[Any] | UserMessage | None:
    for at, step in enumerate(stored.steps if message.key is not None else ()):
        if isinstance(step.fact, UserMessage) and step.fact.key == message.key:
            if step.fact != message:
                raise UsageError(f"The key {message.key!r} was used for another message of run {stored.id!r}.")
            return _finished_turn(stored, at)
    if stored.active:
        raise RunBusy(f"Run {stored.id!r} is still working on its last message. Wait for it, or cancel it.")
    if stored.pending:
        item = stored.pending[0]
        raise UsageError(f"Run {stored.id!r} is paused for a decision on {item.tool}. See: fsm-agent pending")
    if stored.state != DONE:
        raise UsageError(f"Run {stored.id!r} is {stored.status} in the middle of a turn. Resume or cancel it first.")
    return message


def _finished_turn(stored: Run[Any], first: int) -> Run[Any] | None:
    """The run as it stood when the turn that began at that step ended."""
    end = next((step.seq for step in stored.steps[first:] if step.dest == DONE), None)
    if end is None or end == stored.seq:
        return stored if end else None
    steps = stored.steps[:end]
    state = fold.fold(steps)
    return loaded(stored._db, records.prepare(steps[-1:], state).summarised(stored._head), steps, state=state)


async def _enter(caller: Caller, run_id: str, opening: Opening) -> Run[Any]:
    while True:
        stored, resumed = await asyncio.to_thread(_read, caller, run_id)
        first: Run[Any] | Fact | None = opening(stored)
        if isinstance(first, Run):
            return first
        if first is None and (stored.state == DONE or stored.pending):
            return stored
        if not caller.parent:
            refuse_child(stored)
        parts, first = await caller.kit.load(), first or resumed
        if first is resumed and (gone := await _missing(caller, parts.toolbox, stored, resumed)):
            raise AgentChanged(
                f"Run {run_id!r} needs {' and '.join(gone)}, which this agent does not have. "
                "Resume it with an agent that does, or cancel it. Nothing was changed."
            )
        lease = Lease(caller.store.database, stored._head)
        try:
            if await lease.claim(caller.kit.name):
                return await _drive(Session(caller, parts, lease, stored.steps, stored._folded, start), first)
        finally:
            await lease.release()


def refuse_child(stored: Run[Any]) -> None:
    if stored.parent:
        raise UsageError(f"Run {stored.id!r} is a sub-agent's. Go on with {stored._head.root!r} instead.")


def _read(caller: Caller, run_id: str) -> tuple[Run[Any], Resumed | None]:
    stored = caller.store.get(run_id)
    if stored._folded.status != "paused":
        return stored, None
    return stored, Resumed(caller.store.database.read(lambda tx: inbox.decisions(tx, run_id, stored.seq)))


async def _missing(caller: Caller, toolbox: Toolbox, stored: Run[Any], resumed: Resumed | None) -> list[str]:
    """The model is told of a tool that it made up. A tool that has gone since is for the user to hear of."""
    run = stored._folded
    gone = [
        f"the state {name}" for name in (run.state, run.unfinished) if name and name not in caller.kit.machine.names
    ]
    decisions = zip(run.asks, resumed.decisions if resumed else (), strict=False)
    settled = {ask.index for ask, decision in decisions if decision.verdict != "approve"}
    for call in run.open_calls:
        tool = toolbox.get(call.tool)
        if tool is None and call.index not in settled and call.tool in run.setup.tools_by_name:
            gone.append(f"the tool {call.tool}")
        elif tool and tool.agent and call.attempts:
            below = caller._replace(kit=tool.agent())
            with suppress(NotFound):
                child = await asyncio.to_thread(_read, below, child_run_id(stored._head.uid, run.reply_seq, call.index))
                lacking = await _missing(below, (await below.kit.load()).toolbox, *child)
                gone += (f"{each} in the sub-agent {call.tool}" for each in lacking)
    return list(dict.fromkeys(gone))


async def _drive(session: Session, first: Fact | None) -> Run[Any]:
    store = session.caller.store
    try:
        with session.spans.run(session.id) as report:
            if first:
                session.record(first)
            finished = await session.until_interrupted(driver.drive(session))
            report(session.run)
    except LeaseLost:
        finished = False
    if not finished:
        return await _after_loss(session)
    head, run = session.lease.head, session.run
    log.info("Run %r is %s after %d steps (%s)", head.id, run.status, run.seq, run.stop_reason or run.guard)
    if session.halt:
        session.halt.run_id = head.id
        raise session.halt
    paused = run.status == "paused"
    pending = await asyncio.to_thread(store.database.read, lambda tx: pending_of(tx, head)) if paused else []
    return loaded(store.database, head, session.steps, pending, run)


async def _after_loss(session: Session) -> Run[Any]:
    """The drive was cut short: by a cancel, by a stream's reader, or by losing the run to another owner."""
    caller = session.caller
    await session.lease.release()
    if caller.parent and not await asyncio.to_thread(
        caller.store.database.read, lambda tx: records.find(tx, session.id)
    ):
        raise LeaseLost(f"Run {caller.parent.id!r} was cancelled.")
    stored = await asyncio.to_thread(caller.store.get, session.id)
    turn = _finished_turn(stored, session.found_at)
    if turn and turn.status == "cancelled":
        if caller.watcher:
            caller.watcher(turn.steps, turn.seq - 1, turn.seq)
        if caller.feed:
            caller.feed.put(turn.steps[-1])
        return turn
    if caller.feed and caller.feed.left:
        return stored
    raise RunBusy(f"This process lost its hold on run {session.id!r}. The run is stored, and can be resumed.")
