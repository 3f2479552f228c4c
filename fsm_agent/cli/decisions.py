"""The inbox. None of these commands needs the agent's code."""

import click

from fsm_agent.cli import reports
from fsm_agent.cli.common import command, existing_store, hint, listed_store, print_json, run_argument
from fsm_agent.errors import UsageError
from fsm_agent.machine.reading import read_json
from fsm_agent.store.inbox import Pending
from fsm_agent.store.store import Store
from fsm_agent.views.terminal import one_line, say

item_argument = click.argument("item_id", metavar="ID")


@command
def pending(location: str | None, as_json: bool) -> None:
    """List the decisions that runs wait for."""
    store = listed_store(location)
    items = store.pending()
    if as_json:
        print_json(list(map(reports.item, items)))
        return
    for item in items:
        reports.print_pending(store, item)
    if not items:
        say("Nothing is waiting for a decision.")
    if stalled := [run for run in store.runs(status="running") if run.stalled and not run.parent]:
        go_on = hint(store, "resume", stalled[0].id)
        say(f"Stalled runs: {len(stalled)}. A call that was interrupted shows here after: {go_on}")


@command
@item_argument
@click.option("--arguments", metavar="JSON", help="Run with these in place of the arguments that were shown.")
def approve(item_id: str, arguments: str | None, location: str | None, as_json: bool) -> None:
    """Let a call run once. An interrupted call then runs again."""
    try:
        edited = None if arguments is None else read_json(arguments)
    except ValueError as error:
        raise UsageError(f"--arguments is not valid JSON: {error}") from None
    if arguments is not None and not isinstance(edited, dict):
        raise UsageError("--arguments must be a JSON object.")
    store = existing_store(location)
    _report(store, store.approve(item_id, edited), "Approved", as_json)


@command
@item_argument
@click.argument("reason", default="")
@click.option("--reason", "named", metavar="REASON", help="The reason, as an option.")
def reject(item_id: str, reason: str, named: str | None, location: str | None, as_json: bool) -> None:
    """Refuse a call. The model is told the REASON."""
    store = existing_store(location)
    _report(store, store.reject(item_id, named or reason), "Rejected", as_json)


@command
@item_argument
@click.argument("result")
def resolve(item_id: str, result: str, location: str | None, as_json: bool) -> None:
    """Give the RESULT of an interrupted call, or the answer to a question."""
    store = existing_store(location)
    _report(store, store.resolve(item_id, result), "Resolved", as_json)


def _report(store: Store, item: Pending, done: str, as_json: bool) -> None:
    run = store.peek(item.run_id)
    go_on = hint(store, "resume", run.id, after="" if run._head.recipe else "--agent MODULE:NAME")
    if as_json:
        print_json(reports.item(item) | {"decision": done.lower(), "open": len(run.pending), "next": go_on})
        return
    say(f"{done} {one_line(item.tool)} in run {run.id}.")
    for other in run.pending:
        reports.print_pending(store, other)
    say(f"{'Once those are decided, go' if run.pending else 'Go'} on with: {go_on}")


@command
@run_argument
def cancel(run_id: str, location: str | None, as_json: bool) -> None:
    """Stop a run, whichever process drives it. A new message can continue it."""
    store = existing_store(location)
    store.cancel(run_id)
    run = store.peek(run_id)
    if as_json:
        print_json(reports.summary(run))
    else:
        say(f"Run {run.id} is {reports.status(run)}. Continue it with: {hint(store, 'send', run.id, after='TEXT')}")
