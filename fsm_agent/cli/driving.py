"""Commands that need the agent's code."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from fsm_agent.agent import Agent
from fsm_agent.cli import reports
from fsm_agent.cli.common import command, hint, print_json, run_argument
from fsm_agent.cli.recipe import agent_options, new_recipe, recipe_for
from fsm_agent.errors import NotFound, RunHalted, UsageError
from fsm_agent.machine.facts import Step
from fsm_agent.machine.messages import Image
from fsm_agent.machine.tasks import Task
from fsm_agent.runner.streams import Stream
from fsm_agent.store.records import checked_id
from fsm_agent.store.run import Run
from fsm_agent.views.terminal import Printer, labelled, say

streamed = click.option("--stream", is_flag=True, help="Show the model's words as it writes them.")
with_images = click.option(
    "--image", "images", multiple=True, type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Attach one."
)


@command
@click.argument("task")
@agent_options
@click.option("--run-id", metavar="ID", help="The same id and task again is the same run.")
@with_images
@streamed
def run(
    task: str, run_id: str | None, images: list[Path], stream: bool, location: str | None, as_json: bool, **options: Any
) -> None:
    """Work on TASK, and store every step. A TASK of - is read from standard input."""
    recipe, message, checked = new_recipe(options), _task(task, images), checked_id(run_id)
    agent = recipe.build(location)
    agent._recipe = recipe.stored()
    start = agent.stream if stream else agent.run
    _drive(agent, checked, lambda: start(message, run_id=checked, deps=recipe.make_deps(checked)), stream, as_json)


@command
@run_argument
@agent_options
@streamed
def resume(run_id: str, stream: bool, location: str | None, as_json: bool, **options: Any) -> None:
    """Go on with a run that paused or whose process died."""
    recipe = recipe_for(run_id, location, options)
    agent = _on_store(recipe.build, location, options)
    go_on = agent.stream_resume if stream else agent.resume
    _drive(agent, run_id, lambda: go_on(run_id, deps=recipe.make_deps(run_id)), stream, as_json)


@command
@run_argument
@click.argument("text")
@agent_options
@click.option("--key", help="The same key again is the same turn.")
@with_images
@streamed
def send(
    run_id: str,
    text: str,
    key: str | None,
    images: list[Path],
    stream: bool,
    location: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Start the next turn of a finished or cancelled run."""
    recipe, message = recipe_for(run_id, location, options), _task(text, images)
    agent = _on_store(recipe.build, location, options)
    go_on = agent.stream_send if stream else agent.send
    _drive(agent, run_id, lambda: go_on(run_id, message, key=key, deps=recipe.make_deps(run_id)), stream, as_json)


@command
@run_argument
@agent_options
def verify(run_id: str, location: str | None, as_json: bool, **options: Any) -> None:
    """Check that today's table and guards would take a stored run the same way. Calls no model and no tool."""
    _on_store(recipe_for(run_id, location, options).build, location, options).verify(run_id)
    if as_json:
        print_json({"id": run_id, "verified": True})
    else:
        say(f"Run {run_id} takes the same path today.")


def _on_store(build: Callable[[str | None], Agent[Any]], location: str | None, options: dict[str, Any]) -> Agent[Any]:
    """A recorded agent goes on in the store where its recipe was found, whatever its own code names."""
    agent = build(location)
    if not options["agent"]:
        agent.store = location
    return agent


def _task(text: str, images: list[Path]) -> Task:
    try:
        text = sys.stdin.read() if text == "-" else text
    except UnicodeError as error:
        raise UsageError(f"Standard input is not {sys.stdin.encoding} text: {error}") from None
    return [text, *(Image.from_bytes(path.read_bytes()) for path in images)]


@contextmanager
def _output_aside() -> Iterator[None]:
    """What the user's tools and their subprocesses print must not end up in the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _drive(
    agent: Agent[Any], run_id: str, begin: Callable[[], Run[Any] | Stream[Any]], stream: bool, as_json: bool
) -> None:
    agent.verbose = not (as_json or stream)
    earlier = None
    with suppress(NotFound):
        earlier = agent.store.peek(run_id)
    try:
        with _output_aside() if as_json else nullcontext():
            begun = begin()
            run = begun if isinstance(begun, Run) else _read(begun, earlier, silent=as_json)
    except KeyboardInterrupt:
        say(f"\nInterrupted. Go on with: {hint(agent.store, 'resume', run_id)}", err=True)
        sys.exit(130)
    except RunHalted as halt:
        if as_json:
            print_json(reports.whole(agent.store.get(run_id)))
        raise click.ClickException(f"{halt.cause} (Go on with: {hint(agent.store, 'resume', run_id)})") from halt
    if as_json:
        print_json(reports.whole(run))
        return
    if run.answer is not None and earlier and run.seq <= earlier.seq:
        say(labelled("answer", run.answer))
    reports.print_ending(agent.store, run)


def _read(stream: Stream[Any], earlier: Run[Any] | None, silent: bool) -> Run[Any]:
    printer, steps = Printer(), list(earlier.steps if earlier and not silent else ())
    with stream:
        for event in stream:
            if silent:
                continue
            if isinstance(event, Step):
                steps.append(event)
                printer.on_commit(steps, event.seq - 1, len(steps))
            else:
                printer.on_delta(event)
    return stream.run
