"""What waits for a person, and the one decision that each item gets."""

import hashlib
import json
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from attrs import field, frozen

from fsm_agent.errors import AlreadyDecided, NotFound
from fsm_agent.machine.facts import Ask, AskKind, Decision, Verdict
from fsm_agent.machine.messages import to_json, valid_text
from fsm_agent.store.codec import moment
from fsm_agent.store.database import Tx

_COLUMNS = "id, root, kind, tool, arguments, reason, run_id, created_at"
_PAST = {"approve": "approved", "reject": "rejected", "resolve": "resolved", "void": "voided by a cancel"}


@frozen
class Pending:
    """A decision that a run waits for."""

    id: str
    run_id: str
    """The run to resume. For a call inside a sub-agent, the outermost run."""
    kind: AskKind
    tool: str
    """The tool, or the user's state."""
    arguments: dict[str, Any] = field(hash=False)
    reason: str
    """Why it waits. For a question, the question."""
    origin: str = field(repr=False)
    """The run that made the call: `run_id`, or a sub-agent's run."""
    since: datetime = field(repr=False)


def _pending(row: Sequence[Any]) -> Pending:
    item_id, root, kind, tool, arguments, reason, origin, since = row
    return Pending(item_id, root, kind, tool, json.loads(arguments), reason, origin, moment(since))


def add(tx: Tx, run_id: str, uid: str, root: str, seq: int, asks: Sequence[Ask]) -> None:
    for place, ask in enumerate(asks):
        item_id = hashlib.sha256(f"{run_id} {uid} {seq} {place}".encode()).hexdigest()[:12]
        row = (item_id, root, ask.kind, valid_text(ask.tool), to_json(ask.arguments), valid_text(ask.reason), run_id)
        tx.execute(f"INSERT INTO inbox ({_COLUMNS}, seq) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, time.time(), seq))


def waiting(tx: Tx, root: str | None = None) -> list[Pending]:
    """Open items, oldest first."""
    where, parameters = ("root = ?", (root,)) if root else ("root > ''", ())  # Either way, the partial index serves.
    sql = f"SELECT number, {_COLUMNS} FROM inbox WHERE verdict IS NULL AND {where}"
    return [_pending(row[1:]) for row in sorted(tx.execute(sql, parameters).fetchall())]


def open_item(tx: Tx, item_id: str, lock: str = "") -> Pending:
    sql = f"SELECT {_COLUMNS}, verdict FROM inbox WHERE id = ?{lock}"
    row = tx.execute(sql, (valid_text(item_id),)).fetchone() if isinstance(item_id, str) else None
    if row is None:
        way = "See: fsm-agent pending" if isinstance(item_id, str) else "Pass the item's id, as in item.id."
        raise NotFound(f"There is no pending item {item_id!r}. {way}")
    if row[-1]:
        raise AlreadyDecided(f"The item {item_id} of run {row[1]!r} was already {_PAST[row[-1]]}.")
    return _pending(row[:-1])


def decide(tx: Tx, item_id: str, verdict: Verdict, value: Any, lock: str) -> Pending:
    item = open_item(tx, item_id, lock)
    sql = "UPDATE inbox SET verdict = ?, value = ?, decided_at = ? WHERE id = ?"
    tx.execute(sql, (verdict, to_json(value), time.time(), item_id))
    return item


def void(tx: Tx, run_id: str) -> None:
    sql = "UPDATE inbox SET verdict = 'void', decided_at = ? WHERE run_id = ? AND verdict IS NULL"
    tx.execute(sql, (time.time(), run_id))


def decisions(tx: Tx, run_id: str, seq: int) -> tuple[Decision, ...]:
    """Those made on the pause at step `seq`, in the order of its asks."""
    sql = """SELECT verdict, value, decided_at FROM inbox
        WHERE run_id = ? AND seq = ? AND value IS NOT NULL ORDER BY number"""
    return tuple(
        Decision(verdict, json.loads(value), moment(at)) for verdict, value, at in tx.execute(sql, (run_id, seq))
    )
