"""Changes to a run that need no agent: cancelling it, and forking it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from attrs import evolve

from fsm_agent.errors import UsageError
from fsm_agent.machine import fold
from fsm_agent.machine.facts import CallStarted, Cancelled, Fact, Step, UserMessage
from fsm_agent.machine.messages import Usage
from fsm_agent.machine.setup import DONE, OBSERVE, Setup
from fsm_agent.machine.state import RunState, digest
from fsm_agent.store import inbox, records
from fsm_agent.store.database import Tx
from fsm_agent.store.records import Head


def fixed_step(run: RunState, dest: str, guard: str | None, fact: Fact, setup: Setup | None = None) -> Step:
    """No table can change the row of a cancel or of a next message, so none is needed to take them."""
    step = Step(run.seq + 1, run.state, dest, guard, fact, datetime.now(UTC), setup)
    fold.apply(run, step)
    return step


def cancel(tx: Tx, run_id: str, lock: str) -> None:
    """End the turn at once. That takes the run from its owner, whose next append is refused."""
    head = records.get(tx, run_id, lock)
    if head.status in ("done", "cancelled"):
        return
    run = fold.fold(records.steps(tx, head))
    unreported = Usage()
    for call in run.open_calls:
        child_id = child_run_id(head.uid, run.reply_seq, call.index)
        if records.find(tx, child_id):
            cancel(tx, child_id, lock)
            unreported += Usage(*records.get(tx, child_id)[-4:]) - call.spent
    step = fixed_step(run, DONE, "cancelled", Cancelled(unreported if unreported.total_tokens else None))
    records.extend(tx, head, records.prepare([step], run))
    inbox.void(tx, run_id)


def call_key(uid: str, reply_seq: int, index: int) -> str:
    return f"{uid}-{reply_seq}-{index}"


def child_run_id(uid: str, reply_seq: int, index: int) -> str:
    return f"sub-{call_key(uid, reply_seq, index)}"


def fork(
    original: Head, steps: Sequence[Step], at: int, message: UserMessage | None, run_id: str | None
) -> tuple[Head, list[Step], RunState]:
    """The head, the steps and the state of a new run that shares the steps up to `at`."""
    if not (type(at) is int and 1 <= at <= len(steps)):
        raise UsageError(f"Run {original.id!r} has the steps 1 to {len(steps)}, so it cannot be forked at {at!r}.")
    copied = [*steps[: at - 1], evolve(steps[at - 1], inherited=_started_since(steps, at))]
    run = fold.fold(copied)
    if message:
        if run.state != DONE:
            copied.append(fixed_step(run, DONE, "cancelled", Cancelled()))
        copied.append(fixed_step(run, OBSERVE, None, message))
    columns: dict[str, Any] = {"forked_from": original.id, "forked_at": at, "recipe": original.recipe}
    return records.new_head(run_id, fold.fold(steps[:1]).opening, **columns), copied, run


def _started_since(steps: Sequence[Step], at: int) -> tuple[str, ...]:
    """The side effects that were under way at step `at` or began after it, in this run or in its own original."""
    run = fold.fold(steps[:at])
    started = {call.digest for call in run.open_calls if call.attempts and run.has_side_effect(call)}
    started.update(steps[at - 1].inherited or ())
    for step in steps[at:]:
        if isinstance(step.fact, CallStarted):
            before = run.calls[step.fact.index]
            as_asked = digest(before.tool, before.asked.arguments) if before.asked else None
            fold.apply(run, step)
            if run.has_side_effect(before):
                started.update(filter(None, (before.digest, as_asked)))  # They differ if a person edited the call.
        else:
            fold.apply(run, step)
        started.update(step.inherited or ())
        if any(state.name == step.dest and not state.idempotent for state in run.setup.states):
            started.add(digest(step.dest, {}))
    return tuple(sorted(started))
