"""Runs and pending items, as JSON and as lines."""

from typing import Any

import click
from attrs import asdict

from fsm_agent.cli.common import hint
from fsm_agent.store.inbox import Pending
from fsm_agent.store.run import Run
from fsm_agent.store.store import Store
from fsm_agent.views.terminal import call_text, labelled, one_line, safe, say

STATUS_COLOURS = {
    "done": "green",
    "running": "blue",
    "waiting": "blue",
    "stalled": "red",
    "paused": "yellow",
    "cancelled": "magenta",
}
CHOICES = {
    "approval": (("approve", "", "run it"), ("reject", "[REASON]", "do not run it")),
    "interrupted": (
        ("resolve", "RESULT", "it took effect"),
        ("approve", "", "run it AGAIN"),
        ("reject", "[REASON]", "leave its outcome unknown"),
    ),
    "question": (("resolve", "ANSWER", "answer it"), ("reject", "[REASON]", "decline")),
}


def summary(run: Run[Any]) -> dict[str, Any]:
    names = ("id", "status", "active", "state", "stop_reason", "error", "title", "seq", "parent", "forked_from")
    times = {"created_at": run.created_at.isoformat(), "updated_at": run.updated_at.isoformat()}
    return {name: getattr(run, name) for name in names} | {"usage": asdict(run.usage)} | times


def whole(run: Run[Any]) -> dict[str, Any]:
    cost = None if run.cost is None else float(run.cost)
    return summary(run) | {
        "answer": run.answer,
        "cost": cost,
        "pending": list(map(item, run.pending)),
        "trace": run.trace,
    }


def item(pending: Pending) -> dict[str, Any]:
    return asdict(pending) | {"since": pending.since.isoformat()}


def status(run: Run[Any], width: int = 0) -> str:
    """A run that is `running` has a live owner, waits for its first one, or has lost it."""
    idle = "stalled" if run.stalled else "waiting"
    word = idle if run.status == "running" and not run.active else run.status
    return click.style(word.ljust(width), fg=STATUS_COLOURS[word])


def print_ending(store: Store, run: Run[Any]) -> None:
    """How the run stands, and the command that goes on."""
    reason = f" ({one_line(run.stop_reason)})" if run.status == "done" and run.stop_reason else ""
    cost = "cost unknown" if run.cost is None else f"${run.cost:.4f}"
    tokens = f"{run.usage.input_tokens:,} tokens in, {run.usage.output_tokens:,} out"
    say(f"\nRun {run.id} is {status(run)}{reason}: {run.seq} steps, {tokens}, {cost}.")
    for each in run.pending:
        print_pending(store, each)
    if not (run.pending or run.active):
        verb = "replay" if run.status in ("done", "cancelled") else "resume"
        say(f"{'Walk through it' if verb == 'replay' else 'Go on'} with: {hint(store, verb, run.id)}")


def print_pending(store: Store, pending: Pending) -> None:
    say(f"{click.style(pending.id, bold=True)}  {pending.kind} in run {safe(pending.run_id)}")
    if pending.kind != "question":
        say(labelled("action", call_text(pending.tool, pending.arguments)))
    say(labelled("pause", pending.reason))
    lines = (f"{hint(store, verb, pending.id, after=rest)}  # {effect}" for verb, rest, effect in CHOICES[pending.kind])
    say(labelled("next", "\n".join(lines)))
