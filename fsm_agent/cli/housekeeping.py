"""Copying runs and removing them."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

import click

from fsm_agent.cli import reports
from fsm_agent.cli.common import command, existing_store, hint, listed_store, print_json, run_argument
from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import plural
from fsm_agent.store import exports
from fsm_agent.store.store import Store
from fsm_agent.views.terminal import say

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@command
@run_argument
@click.option("--at", type=int, required=True, metavar="N", help="The last step to copy.")
@click.option("--message", help="Start a new turn from there.")
@click.option("--run-id", "new_id", metavar="ID", help="The id of the fork.")
def fork(run_id: str, at: int, message: str | None, new_id: str | None, location: str | None, as_json: bool) -> None:
    """Branch a new run off a stored one, which is left as it is."""
    store = existing_store(location)
    run = store.fork(run_id, at=at, message=message, new_id=new_id)
    if as_json:
        print_json(reports.whole(run))
        return
    go_on = hint(store, "send", run.id, after="TEXT") if run.state == "Done" else hint(store, "resume", run.id)
    say(f"Forked {run_id} at step {at} as {run.id}. Go on with: {go_on}")


@command
@run_argument
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A file, not standard output.")
@click.option("--html", is_flag=True, help="The step-by-step page, as one file. Implied by an .html file.")
def export(run_id: str, output: Path | None, html: bool, location: str | None, as_json: bool) -> None:
    """Write a run out, as JSON for `import` and for tests, or as a page."""
    store = existing_store(location)
    if html or (output and output.suffix == ".html" and not as_json):
        from fsm_agent.views.page import export_html

        text = export_html(store.get(run_id))
    else:
        text = exports.as_text(store.export(run_id))
    if output is None or output == Path("-"):
        click.echo(text.encode(), nl=False)
        return
    exports.write(output, text)
    if as_json:
        print_json({"id": run_id, "path": str(output)})
    else:
        say(f"Wrote {output}.", err=True)


@command
@click.argument("file", type=click.File("rb"))
def import_(file: BinaryIO, location: str | None, as_json: bool) -> None:
    """Store a run that `export` wrote. A FILE of - is standard input."""
    exported = exports.parse(file.read(), file.name)  # A bad file must not leave a new store behind.
    store = Store(location)
    run = store._import(exported)
    if as_json:
        print_json(reports.summary(run))
    else:
        say(f"Imported {run.id}. See it with: {hint(store, 'show', run.id)}")


@command
@click.argument("source")
@click.argument("target")
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy a whole store into another, such as a SQLite file into PostgreSQL."""
    from fsm_agent.store.copying import copy_store

    old = existing_store(source)
    new = Store(target)
    count = copy_store(old, new)
    if as_json:
        print_json({"runs": count, "source": old.database.label, "target": new.database.label})
    else:
        say(f"Copied {plural(count, 'run')} to {new.database.label}")


@command
@run_argument
def delete(run_id: str, location: str | None, as_json: bool) -> None:
    """Remove a run and its text for good."""
    existing_store(location).delete(run_id)
    _report([run_id], "Deleted", as_json)


@command
@click.option("--older-than", metavar="AGE", help="Since the last step, such as 30d or 12h.")
@click.option("--status", type=click.Choice(["done", "cancelled"]), help="Only these.")
@click.option("--dry-run", is_flag=True, help="Delete nothing; count them.")
def prune(older_than: str | None, status: Any, dry_run: bool, location: str | None, as_json: bool) -> None:
    """Remove finished runs. Paused and running ones are spared."""
    if not (older_than or status):
        raise UsageError("Say which runs to prune: --older-than 30d, --status cancelled, or both.")
    age = _age(older_than) if older_than else None
    pruned = listed_store(location).prune(age, status=status, dry_run=dry_run)
    _report(pruned, "Would delete" if dry_run else "Deleted", as_json)


def _age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *([smhdw])", text.strip())):
        raise UsageError(f"--older-than takes a number and a unit (s, m, h, d or w), such as 30d, not {text!r}.")
    return timedelta(**{UNITS[age[2]]: float(age[1])})


def _report(run_ids: list[str], verb: str, as_json: bool) -> None:
    if as_json:
        print_json(run_ids)
    else:
        say(f"{verb} {plural(len(run_ids), 'run')}.")
