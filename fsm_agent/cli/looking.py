"""Commands that only read."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from attrs import asdict

from fsm_agent.cli import reports
from fsm_agent.cli.common import command, existing_store, listed_store, print_json, run_argument
from fsm_agent.cli.loading import load_agent
from fsm_agent.errors import UsageError
from fsm_agent.machine.setup import Setup
from fsm_agent.machine.state import Status
from fsm_agent.machine.story import Narrator
from fsm_agent.machine.table import Machine
from fsm_agent.store.codec import converter
from fsm_agent.store.run import Snapshot
from fsm_agent.store.store import locate
from fsm_agent.views import stepper
from fsm_agent.views.terminal import entry_line, one_line, say

if TYPE_CHECKING:
    from fsm_agent.drawing import Diagram

LISTED = 50

status_option = click.option("--status", type=click.Choice(get_args(Status)), help="Only runs with this status.")


@command
@status_option
@click.option("--search", metavar="TEXT", help="In the id and the start of the task.")
@click.option("--limit", type=click.IntRange(0), default=LISTED, show_default=True, help="0 lists all.")
def runs(status: Any, search: str | None, limit: int, location: str | None, as_json: bool) -> None:
    """List runs, the newest first. A running one with no live process is shown as stalled or waiting."""
    store = listed_store(location)
    where = locate(location) if store.database.label == ":memory:" else store.database.label
    found = store.runs(status=status, search=search, limit=limit + 1 if limit else None)
    shown = found[: limit or None]
    if as_json:
        print_json(list(map(reports.summary, shown)))
    elif not shown:
        say(f"There are no {'such ' * bool(status or search)}runs in {where}.")
    else:
        width = max(len(run.id) for run in shown) + 2
        lines = [click.style(f"{'RUN':{width}}{'STATUS':11}{'STEPS':>5}{'TOKENS':>9}  {'UPDATED':18}TASK", bold=True)]
        for run in shown:
            figures = f"{run.seq:>5}{run.usage.total_tokens:>9,}  {run.updated_at.astimezone():%Y-%m-%d %H:%M}"
            lines.append(f"{run.id:{width}}{reports.status(run, 11)}{figures}  {one_line(run.title, 50)}")
        say("\n".join(lines))
    if len(found) > len(shown):
        say(f"These are the newest {limit}. --limit 0 lists all.", err=True)


@command
@run_argument
@click.option("--full", is_flag=True, help="Shorten nothing.")
def show(run_id: str, full: bool, location: str | None, as_json: bool) -> None:
    """Print a run's thoughts, actions, observations and answer."""
    store = existing_store(location)
    run = store.get(run_id)
    if as_json:
        print_json(reports.whole(run))
        return
    narrator = Narrator()
    say("\n".join(entry_line(entry, full) for step in run.steps for entry in narrator.tell(step)))
    reports.print_ending(store, run)


@command
@run_argument
@click.option("--step", "seq", type=int, metavar="N", help="Show this step in full, with what the model saw.")
@click.option("--all", "everything", is_flag=True, help="Print every step, as when piped.")
def replay(run_id: str, seq: int | None, everything: bool, location: str | None, as_json: bool) -> None:
    """Walk a stored run state by state. Calls no model and no tool."""
    run = existing_store(location).get(run_id)
    if seq is not None and not 1 <= seq <= run.seq:
        raise UsageError(f"Run {run_id!r} has the steps 1 to {run.seq}, not {seq}.")
    if as_json and seq:
        snapshot = run.replay()[seq - 1]
        print_json(_snapshot(snapshot) | {"messages": [converter().unstructure(each) for each in snapshot.messages]})
    elif as_json:
        print_json(list(map(_snapshot, run.replay())))
    elif seq:
        say(stepper.in_full(run.steps, seq))
    elif everything or not (sys.stdin.isatty() and sys.stdout.isatty()):
        say("\n".join(stepper.in_brief(run.steps)))
    else:
        stepper.by_key(run.steps)


def _snapshot(snapshot: Snapshot) -> dict[str, Any]:
    step = snapshot.step
    fact = step.fact and {"kind": type(step.fact).__name__, **converter().unstructure(step.fact)}
    edge = {"seq": step.seq, "source": step.source, "dest": step.dest, "guard": step.guard, "at": step.at.isoformat()}
    return edge | {
        "state": snapshot.state,
        "fact": fact,
        "iteration": snapshot.iteration,
        "usage": asdict(snapshot.usage),
    }


@command
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--at", type=int, metavar="N", help="Mark where RUN stood after this step.")
@click.option("--runs", "many", is_flag=True, help="How often the newest 1,000 runs took each edge.")
@status_option
@click.option("--agent", metavar="MODULE:NAME", help="This agent's table and limits.")
@click.option("--architecture", is_flag=True, help="The agent's models, tools, sub-agents and store.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .svg, .png, .pdf, .dot, .mmd or .md file.")
@click.option("--mermaid", is_flag=True, help="Print Mermaid, not DOT.")
@click.option("--check", type=click.Path(path_type=Path), help="Write nothing; fail if this file is stale.")
def diagram(
    output: Path | None, mermaid: bool, check: Path | None, location: str | None, as_json: bool, **which: Any
) -> None:
    """Draw the state machine, one run, many runs or the architecture. Prints DOT without -o."""
    drawn = _chosen(location, **which)
    if check and not drawn.is_current(check):
        drawn_from = "" if any(which.values()) else " No --agent was given, so it was compared with the built-in table."
        fault = "stale" if check.exists() else "missing"
        raise click.ClickException(f"{check} is {fault}.{drawn_from} To write it, use -o in place of --check.")
    if path := check or (output and drawn.save(output)):
        print_json({"file": str(path)}) if as_json else say(f"{path} is current." if check else f"Wrote {path}.")
    elif as_json:
        print_json({"dot": drawn.dot, "mermaid": drawn.mermaid})
    else:
        click.echo((drawn.mermaid if mermaid else drawn.dot).encode(), nl=False)


def _chosen(
    location: str | None,
    run_id: str | None,
    at: int | None,
    many: bool,
    status: Any,
    agent: str | None,
    architecture: bool,
) -> "Diagram":
    from fsm_agent.drawing import machine_diagram

    if bool(run_id) + many + bool(agent) > 1:
        raise UsageError("Give one of RUN, --runs and --agent.")
    needs = (
        ("--at", at is not None, "RUN", run_id),
        ("--status", status, "--runs", many),
        ("--architecture", architecture, "--agent", agent),
    )
    for option, given, other, present in needs:
        if given and not present:
            raise UsageError(f"{option} needs {other}.")
    if run_id:
        return existing_store(location).get(run_id).diagram(at)
    if many:
        return existing_store(location).diagram(status=status)
    if agent:
        loaded = load_agent(agent, location)
        return loaded.architecture() if architecture else loaded.diagram()
    return machine_diagram(Setup(edges=Machine.react().edges))
