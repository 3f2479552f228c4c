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
from fsm_agent.machine.state import Call, RunState, digest
from fsm_agent.store import inbox, records
from fsm_agent.store.database import Tx
from fsm_agent.store.records import Head, child_run_id


def fixed_step(run: RunState, dest: str, guard: str | None, fact: Fact, setup: Setup | None = None) -> Step:
    """No table can change the row of a cancel or of a next message, so none is needed to take them."""
    step = Step(run.seq + 1, run.state, dest, guard, fact, datetime.now(UTC), setup)
    fold.apply(run, step)
    return step


def cancel(tx: Tx, run_id: str, lock: str) -> RunState:
    """End the turn at once. That takes the run from its owner, whose next append is refused."""
    head = records.get(tx, run_id, lock)
    run = fold.fold(records.steps(tx, head))
    if run.state == DONE:
        return run
    unreported, doubtful = Usage(), set()
    for call in run.open_calls:
        child_id = child_run_id(head.uid, run.reply_seq, call.index)
        if records.find(tx, child_id):
            child = cancel(tx, child_id, lock)
            unreported += child.usage - call.spent
            doubtful |= child.doubtful
    fact = Cancelled(unreported if unreported.total_tokens else None, tuple(sorted(doubtful)))
    records.extend(tx, head, records.prepare([fixed_step(run, DONE, "cancelled", fact)], run))
    inbox.void(tx, run_id)
    return run


def fork(
    tx: Tx, run_id: str, at: int, message: UserMessage | None, new_id: str | None
) -> tuple[Head, records.Append, list[Step], RunState]:
    """The head, the rows, the steps and the state of a new run that shares the steps up to `at`."""
    original = records.get(tx, run_id)
    if not (type(at) is int and 1 <= at <= original.seq):
        raise UsageError(f"Run {run_id!r} has the steps 1 to {original.seq}, so it cannot be forked at {at!r}.")
    rows, setups = records.step_rows(tx, original)
    steps = records.decode(original, rows, setups)
    copied = [*steps[: at - 1], evolve(steps[at - 1], inherited=tuple(sorted(_begun(tx, original, steps, at))))]
    run = fold.fold(copied)
    if message:
        if run.state != DONE:
            copied.append(fixed_step(run, DONE, "cancelled", Cancelled()))
        copied.append(fixed_step(run, OBSERVE, None, message))
    columns: dict[str, Any] = {"forked_from": run_id, "forked_at": at, "recipe": original.recipe}
    new, kept = records.prepare(copied[at - 1 :], run), rows[: at - 1]
    named = [(name, body) for name, body in setups.items() if any(name in row for row in kept)]
    append = new._replace(rows=kept + new.rows, setups=named + new.setups)
    return records.new_head(new_id, fold.fold(steps[:1]).opening, **columns), append, copied, run


def _begun(tx: Tx, head: Head, steps: Sequence[Step], at: int) -> set[str]:
    """The side effects that were not over by step `at`: of this run, of its sub-agents and of its own original."""
    run, begun = RunState(), set[str]()
    calls: list[tuple[int, Call]] = []
    for step in steps:
        fold.apply(run, step)
        if isinstance(step.fact, CallStarted) and run.has_side_effect(call := run.calls[step.fact.index]):
            calls.append((run.reply_seq, call))
        if step.seq >= at:
            begun.update(step.inherited or ())
            if any(state.name == step.dest and not state.idempotent for state in run.setup.states):
                begun.add(digest(step.dest, {}))
    for reply_seq, call in calls:
        if call.result is None or call.result_id > at:
            begun.add(call.digest)
            if call.asked:  # A person may have edited it.
                begun.add(digest(call.tool, call.asked.arguments))
            child_id = (call.result and call.result.child) or child_run_id(head.uid, reply_seq, call.index)
            if child := records.find(tx, child_id):
                begun |= _begun(tx, child, records.steps(tx, child), 0)
    return begun
