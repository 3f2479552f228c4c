"""A run as one readable JSON document, with the runs of its sub-agents."""

import json
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve

from fsm_agent.errors import StoreError, UsageError
from fsm_agent.machine import fold
from fsm_agent.machine.facts import Step, UserMessage
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.state import RunState
from fsm_agent.store import codec, records
from fsm_agent.store.database import Tx
from fsm_agent.store.records import Head
from fsm_agent.store.schema import FORMAT_VERSION, refuse_newer

Document = dict[str, Any]
Source = Document | str | os.PathLike[str]


def export(tx: Tx, run_id: str) -> Document:
    records.get(tx, run_id)
    documents: dict[str, Document] = {}
    for head in records.family(tx, run_id):
        rows, setups = records.step_rows(tx, head)
        documents[head.id] = {
            **{name: getattr(head, name) for name in ("id", "uid", "status", "stop_reason")},
            "steps": [_readable(row, setups) for row in rows],
            "children": [],
        }
        if head.parent in documents:
            documents[head.parent]["children"].append(documents[head.id])
    return {"fsm_agent_format": FORMAT_VERSION, **documents[run_id]}


def _readable(row: codec.StepRow, setups: dict[str, str]) -> Document:
    seq, source, dest, guard, kind, fact, at, setup, inherited = row
    step = {
        "seq": seq,
        "source": source,
        "dest": dest,
        "guard": guard,
        "at": codec.moment(at).isoformat(),
        "kind": kind,
    }
    nested = {"fact": fact, "setup": setup and setups[setup], "inherited": inherited}
    step |= {name: json.loads(text) for name, text in nested.items() if text}
    return {name: value for name, value in step.items() if value is not None}


def as_text(document: Document) -> str:
    return json.dumps(document, indent=1, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def write(path: Path, text: str) -> None:
    """A new file is as private as the store that its text came from."""
    if path.suffix.lower() not in (".json", ".html") and path.is_file() and path.stat().st_size:
        raise UsageError(f"{path} exists, and an export replaces only a .json or .html file. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_bytes(text.encode())


class Exported(NamedTuple):
    head: Head
    steps: list[Step]
    state: RunState


def read(source: Source) -> list[Exported]:
    """The runs in an export or its file, the outermost first. Raises `UsageError` if it is none."""
    if isinstance(source, dict):
        return _checked(source, "The document")
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"An exported run is a file's path or its data, not {source!r:.80}.")
    try:
        return parse(Path(source).read_bytes(), os.fspath(source))
    except OSError as error:
        raise UsageError(f"{os.fspath(source):.200} cannot be read: {error.strerror}.") from error


def parse(content: bytes, name: str) -> list[Exported]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{name} is not an exported run: it is no valid JSON ({error}). "
            "Only an export made without --html can be read."
        ) from error
    return _checked(document, name)


def _checked(document: Any, name: str) -> list[Exported]:
    if not (isinstance(document, dict) and type(document.get("fsm_agent_format")) is int):
        raise UsageError(f"{name} is not an exported run: it has no whole number under fsm_agent_format.")
    refuse_newer(document["fsm_agent_format"], name)
    try:
        return list(_runs(document, None))
    except StoreError:
        raise
    except Exception as error:
        from cattrs import BaseValidationError, transform_error

        cause = transform_error(error)[0] if isinstance(error, BaseValidationError) else repr(error)
        raise UsageError(f"{name} is damaged: {cause}") from error


def _runs(document: Document, parent: Head | None) -> Iterator[Exported]:
    steps = [_step(step) for step in document["steps"]]
    task, began = steps[0].fact, steps[0].at.timestamp()
    if not (isinstance(task, UserMessage) and steps[0].setup):
        raise ValueError("step 1 lacks the task or the setup")
    for seq, step in enumerate(steps, 1):
        if step.seq != seq or (seq > 1 and step.source != steps[seq - 2].dest):
            raise ValueError(f"step {seq} is missing or does not follow from the one before")
    state = fold.fold(steps)
    if state.decision or any(call.decision for call in state.open_calls):
        steps[-1] = evolve(steps[-1], inherited=steps[-1].inherited or ())  # A file brings no approval with it.
        state = fold.fold(steps)
    if not (document["uid"].isalnum() and len(document["uid"]) <= 32):
        raise ValueError("its uid is not valid")
    head = records.new_head(str(document["id"]), task, parent, uid=document["uid"], created_at=began)
    yield Exported(head, steps, state)
    for child in document["children"]:
        yield from _runs(child, head)


def _step(step: Document) -> Step:
    fact, setup, inherited = (to_json(step[name]) if name in step else None for name in ("fact", "setup", "inherited"))
    names = str(step["source"]), str(step["dest"]), step.get("guard") and str(step["guard"])
    if not all(name.isprintable() for name in names if name):
        raise ValueError(f"step {step['seq']} has a name that is not one line of text")
    at = datetime.fromisoformat(step["at"]).timestamp()
    return codec.decode_step(
        (step["seq"], *names, step.get("kind"), fact, at, setup, inherited), {setup: setup} if setup else {}
    )
