"""What all commands share: the group, `--store`, `--json`, and errors as one line."""

import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

import click

from fsm_agent.errors import AgentError
from fsm_agent.store.store import Store, is_url, locate
from fsm_agent.views.terminal import one_line, say


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fsm-agent")
def group() -> None:
    """Run agents whose loop is a state machine, and look into their stored runs."""


run_argument = click.argument("run_id", metavar="RUN")


def command(function: Callable[..., None]) -> click.Command:
    """Register a command. A parameter `location` gives it `--store`, and `as_json` gives it `--json`."""
    wanted = inspect.signature(function).parameters
    if "as_json" in wanted:
        function = click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)
    if "location" in wanted:
        about = "A SQLite file or a postgresql:// URL. Default: $FSM_AGENT_STORE, else .fsm_agent/runs.db."
        function = click.option("--store", "location", metavar="STORE", help=about)(function)
    return group.command(function.__name__.rstrip("_"))(function)


def main() -> None:
    try:
        sys.exit(group.main(prog_name="fsm-agent", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        say(error.format_message())
    except click.UsageError as error:
        _fail(f"{error.format_message()} See: {error.ctx.command_path if error.ctx else 'fsm-agent'} --help", 2)
    except click.Abort:
        _fail("Interrupted.", 130)
    except click.ClickException as error:
        _fail(error.format_message(), 1)
    except (AgentError, OSError) as error:
        _fail(str(error), 1)


def _fail(message: str, code: int) -> None:
    say(f"{click.style('Error:', fg='red', bold=True)} {one_line(message)}", err=True)
    sys.exit(code)


def existing_store(location: str | None) -> Store:
    """A slip in `--store` must not make a new, empty store."""
    return Store(location, create=False)


def listed_store(location: str | None) -> Store:
    """For a listing: before the first run, the default store is simply empty."""
    where = locate(location)
    absent = location is None and not is_url(where) and not os.path.exists(where)
    return Store(":memory:") if absent else existing_store(location)


def print_json(value: Any) -> None:
    say(json.dumps(value, default=str))


def hint(store: Store, *words: str, after: str = "") -> str:
    """A command to paste, on this store."""
    where = [] if _is_default(store) else ["--store", store.database.label]
    subcommand, *rest = words
    line = [subcommand, *where, "--", *rest] if rest and rest[0].startswith("-") else [*words, *where]
    return f"fsm-agent {shlex.join(line)} {after}".strip()


def _is_default(store: Store) -> bool:
    where = locate(None)
    if is_url(where) and is_url(store.database.label):
        from fsm_agent.store.postgres_url import parse

        return store.database.label == parse(where).label
    return store.database.label == os.path.realpath(where)
