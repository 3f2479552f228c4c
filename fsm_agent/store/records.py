"""Reading and writing runs and their steps inside a transaction."""

import secrets
import time
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from fsm_agent.errors import NotFound, StoreError, UsageError
from fsm_agent.machine.facts import Ask, Step, UserMessage
from fsm_agent.machine.messages import Usage, valid_text
from fsm_agent.machine.setup import DONE, PAUSED
from fsm_agent.machine.state import RunState, Status
from fsm_agent.store import codec, inbox
from fsm_agent.store.database import Tx

MAX_ID_CHARS = 200
TITLE_CHARS = 200
ROWS_PER_INSERT = 64

FAMILY = """WITH RECURSIVE family(id) AS (
    SELECT id FROM runs WHERE id = ? UNION SELECT runs.id FROM runs JOIN family ON runs.parent = family.id)"""
"""A run and its sub-agents' runs, at any depth."""

RESUMABLE = """status IN ('running', 'paused') AND parent IS NULL AND (status = 'running' OR (
    NOT EXISTS (SELECT 1 FROM inbox WHERE inbox.root = runs.id AND verdict IS NULL)
    AND (error IS NULL OR EXISTS (SELECT 1 FROM inbox WHERE run_id = runs.id AND inbox.seq = runs.seq))))"""
"""Of a row of `runs`: unless it is being driven, it waits for nothing but a driver."""


class Head(NamedTuple):
    """A row of `runs`: who the run is, and a summary of its steps that spares a listing the fold."""

    id: str
    uid: str
    root: str
    agent: str | None = None
    parent: str | None = None
    forked_from: str | None = None
    forked_at: int | None = None
    recipe: str | None = None
    owner: str | None = None
    epoch: int = 0
    title: str = ""
    created_at: float = 0
    status: Status = "running"
    stop_reason: str | None = None
    error: str | None = None
    state: str = ""
    seq: int = 0
    updated_at: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(self.input_tokens, self.output_tokens, self.cache_read_tokens, self.cache_write_tokens)


HEAD_COLUMNS = ", ".join(Head._fields)
_SUMMARY = Head._fields.index("status")
_PROGRESS = Head._fields.index("state") - _SUMMARY
"""Where in a summary the columns begin that no index holds. Most appends set only those."""


class Append(NamedTuple):
    """Steps that are ready for the writer thread, which must not read a run state that is still changing."""

    rows: list[codec.StepRow]
    setups: list[tuple[str, str]]
    summary: tuple[Any, ...]
    asks: tuple[Ask, ...]
    changes_status: bool

    @property
    def seq(self) -> int:
        return self.rows[-1][0]

    def summarised(self, head: Head) -> Head:
        return Head._make((*head[:_SUMMARY], *self.summary))


def prepare(steps: Sequence[Step], run: RunState) -> Append:
    """`run` is the state after the last of `steps`."""
    usage = run.usage
    summary = (
        *(run.status, run.stop_reason, run.error and valid_text(run.error)),
        *(run.state, run.seq, steps[-1].at.timestamp()),
        *(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens),
    )
    setups = [codec.encode_setup(step.setup) for step in steps if step.setup]
    changes = run.status != "running" or steps[0].source in (DONE, PAUSED)
    return Append([codec.encode_step(step) for step in steps], setups, summary, run.asks, changes)


def checked_id(run_id: str | None) -> str:
    """The id that was given, or a new one."""
    if run_id is None:
        return secrets.token_hex(6)
    if not (isinstance(run_id, str) and run_id.strip() and run_id.isprintable() and len(run_id) <= MAX_ID_CHARS):
        raise UsageError(
            f"A run's id must be a string, one line of 1 to {MAX_ID_CHARS} characters, not {run_id!r:.80}."
        )
    return run_id


def new_head(run_id: str | None, task: UserMessage, parent: Head | None = None, **columns: Any) -> Head:
    """`uid` tells this run from any other that has had its id. Call keys and pending ids are made from it."""
    run_id = checked_id(run_id)
    family: dict[str, Any] = {"root": parent.root, "parent": parent.id} if parent else {"root": run_id}
    defaults: dict[str, Any] = {
        "uid": secrets.token_hex(8),
        "title": valid_text(task.text[:TITLE_CHARS]),
        "created_at": time.time(),
    }
    return Head(run_id, **{**defaults, **family, **columns})


def call_key(uid: str, reply_seq: int, index: int) -> str:
    return f"{uid}-{reply_seq}-{index}"


def child_run_id(uid: str, reply_seq: int, index: int) -> str:
    return f"sub-{call_key(uid, reply_seq, index)}"


def find(tx: Tx, run_id: str, lock: str = "") -> Head | None:
    if not (isinstance(run_id, str) and run_id.isprintable()):
        return None
    row = tx.execute(f"SELECT {HEAD_COLUMNS} FROM runs WHERE id = ?{lock}", (run_id,)).fetchone()
    return Head._make(row) if row else None


def get(tx: Tx, run_id: str, lock: str = "") -> Head:
    if (head := find(tx, run_id, lock)) is None:
        way = "See: fsm-agent runs" if isinstance(run_id, str) else "Pass the run's id, as in run.id."
        raise NotFound(f"There is no run {run_id!r} in this store. {way}")
    return head


def family(tx: Tx, run_id: str, lock: str = "") -> list[Head]:
    """Parents come before their children."""
    sql = f"{FAMILY} SELECT {HEAD_COLUMNS} FROM runs WHERE id IN (SELECT id FROM family) ORDER BY number{lock}"
    return [Head._make(row) for row in tx.execute(sql, (run_id,)).fetchall()]


def insert(tx: Tx, head: Head, append: Append) -> bool:
    """Store a new run. False if its id is taken."""
    head = append.summarised(head)
    sql = f"INSERT INTO runs ({HEAD_COLUMNS}) VALUES {_marks(len(head))} ON CONFLICT (id) DO NOTHING"
    if not tx.execute(sql, head).rowcount:
        return False
    _add_steps(tx, head, append)
    return True


def extend(tx: Tx, head: Head, append: Append, owner: str | None = None) -> bool:
    """Add steps to a run. With `owner`, only if it has the run in the epoch of `head` and no step is missing."""
    values = append.summary if append.changes_status else append.summary[_PROGRESS:]
    fence = (owner, head.epoch, append.rows[0][0] - 1) if owner else ()
    sql = _update(len(values), bool(owner), append.summary[0] != "running")
    if not tx.execute(sql, (*values, head.id, *fence)).rowcount:
        return False
    _add_steps(tx, head, append)
    return True


@cache
def _update(count: int, fenced: bool, releases: bool) -> str:
    columns = ", ".join(f"{name} = ?" for name in Head._fields[-count:])
    fence = " AND owner = ? AND epoch = ? AND seq = ?" * fenced
    return f"UPDATE runs SET {columns}{', owner = NULL' * releases} WHERE id = ?{fence}"


@cache
def _marks(width: int, rows: int = 1) -> str:
    return ", ".join([f"({', '.join('?' * width)})"] * rows)


def insert_rows(tx: Tx, table: str, columns: str, rows: Sequence[Sequence[Any]]) -> None:
    """Many rows a statement: the writer thread has to win the interpreter back after each one."""
    for start in range(0, len(rows), ROWS_PER_INSERT):
        chunk = rows[start : start + ROWS_PER_INSERT]
        tx.execute(f"INSERT INTO {table} ({columns}) VALUES {_marks(len(chunk[0]), len(chunk))}", [*chain(*chunk)])


def add_setups(tx: Tx, setups: Iterable[tuple[str, str]]) -> None:
    for setup in setups:
        tx.execute("INSERT INTO setups (id, body) VALUES (?, ?) ON CONFLICT (id) DO NOTHING", setup)


def _add_steps(tx: Tx, head: Head, append: Append) -> None:
    add_setups(tx, append.setups)
    insert_rows(tx, "steps", f"run_id, {codec.STEP_COLUMNS}", [(head.id, *row) for row in append.rows])
    if append.asks:
        inbox.add(tx, head.id, head.uid, head.root, append.seq, append.asks)


def step_rows(tx: Tx, head: Head) -> tuple[list[codec.StepRow], dict[str, str]]:
    """The run's rows up to where `head` stands, and the setups that they name."""
    sql = f"SELECT {codec.STEP_COLUMNS} FROM steps WHERE run_id = ? AND seq <= ? ORDER BY seq"
    rows = tx.execute(sql, (head.id, head.seq)).fetchall()
    named = {row[7] for row in rows if row[7]}
    found = (tx.execute("SELECT id, body FROM setups WHERE id = ?", (name,)).fetchone() for name in named)
    return rows, dict(filter(None, found))


def decode(head: Head, rows: list[codec.StepRow], setups: dict[str, str]) -> list[Step]:
    try:
        return [codec.decode_step(row, setups) for row in rows]
    except Exception as error:
        raise StoreError(f"The journal of run {head.id!r} is damaged: {error!r}") from error


def steps(tx: Tx, head: Head) -> list[Step]:
    return decode(head, *step_rows(tx, head))
