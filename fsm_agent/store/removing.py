"""Deleting runs, one by one or by age and status."""

import time
from collections.abc import Iterable
from datetime import timedelta

from fsm_agent.errors import RunBusy, UsageError
from fsm_agent.machine.state import Status
from fsm_agent.store import records
from fsm_agent.store.database import Database, Tx

FINISHED = ("done", "cancelled")
PRUNE_BATCH = 200


def delete(db: Database, run_id: str) -> None:
    def work(tx: Tx) -> None:
        head = records.get(tx, run_id, db.lock_rows)
        if db.is_driving(tx, head.owner, head.epoch):
            raise RunBusy(f"Run {run_id!r} is being driven. Cancel it first.")
        if head.parent and records.get(tx, head.root).status not in FINISHED:
            raise UsageError(f"Run {run_id!r} is part of {head.root!r}, which has not finished. Delete that one.")
        _remove(db, tx, [run_id])

    db.write(work)
    db.scrub()


def prune(db: Database, older_than: timedelta | None, status: Status | None, dry_run: bool) -> list[str]:
    if status not in (None, *FINISHED):
        raise UsageError(f"Only done and cancelled runs can be pruned, not {status!r} ones.")
    age = timedelta() if older_than is None and status else older_than
    if not (isinstance(age, timedelta) and age >= timedelta()):
        raise UsageError("prune takes older_than as a timedelta, such as timedelta(days=30), a status, or both.")
    sql = "SELECT id FROM runs WHERE status IN (?, ?) AND updated_at <= ? AND parent IS NULL AND owner IS NULL"
    wanted = (*((status, status) if status else FINISHED), time.time() - age.total_seconds())
    if dry_run:
        return db.read(lambda tx: [run_id for (run_id,) in tx.execute(sql, wanted).fetchall()])

    def work(tx: Tx) -> list[str]:
        batch = [run_id for (run_id,) in tx.execute(f"{sql} LIMIT {PRUNE_BATCH}{db.lock_rows}", wanted).fetchall()]
        _remove(db, tx, batch)
        return batch

    pruned: list[str] = []
    while batch := db.write(work):  # In batches, so that live runs can write in between.
        pruned += batch
    db.scrub()
    return pruned


def _remove(db: Database, tx: Tx, run_ids: Iterable[str]) -> None:
    setups: set[str] = set()
    for run_id in run_ids:
        for head in records.family(tx, run_id, db.lock_rows):
            setups.update(
                row[0] for row in tx.execute("DELETE FROM steps WHERE run_id = ? RETURNING setup", (head.id,))
            )
            tx.execute("DELETE FROM inbox WHERE run_id = ?", (head.id,))
            tx.execute("DELETE FROM runs WHERE id = ?", (head.id,))
    db.lock_table(tx, "setups")  # Or a run that is being stored just now could lose the setup that it names.
    for setup in filter(None, setups):
        tx.execute(
            "DELETE FROM setups WHERE id = ? AND NOT EXISTS (SELECT 1 FROM steps WHERE setup = ?)", (setup, setup)
        )
