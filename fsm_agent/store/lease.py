"""The right to drive one run. Every append is fenced by the owner and the epoch."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from fsm_agent.errors import AgentError, RunBusy
from fsm_agent.machine.facts import Step
from fsm_agent.machine.state import RunState
from fsm_agent.store import records
from fsm_agent.store.database import Database, Tx
from fsm_agent.store.records import Head


class LeaseLost(AgentError):
    """The run was cancelled, or another owner has it."""


class IdTaken(AgentError):
    """A run with this id is stored already."""


class Lease:
    """A stored run must be claimed. A new one is created by its first append. Always `release` the lease."""

    def __init__(self, database: Database, head: Head) -> None:
        self._db = database
        self._epoch = next(database.epochs)
        self.head = head._replace(epoch=self._epoch)
        self._on_lost: Callable[[], None] | None = None
        self._holding = False
        self._released: Future[None] = Future()
        self._released.set_running_or_notify_cancel()
        database.leases[self._epoch] = None

    async def claim(self, agent: str) -> bool:
        """False if the run has moved on since `head` was read. Raises `RunBusy` if its owner lives."""
        seen, db = self.head, self._db
        if leaving := db.leaving.get(seen.id):
            await asyncio.wrap_future(leaving)

        def work(tx: Tx) -> bool:
            head = records.get(tx, seen.id, db.lock_rows)
            if db.is_driving(tx, head.owner, head.epoch):
                raise RunBusy(f"Run {head.id!r} is being driven by another owner. Wait for it, or cancel it.")
            if (head.uid, head.seq) != (seen.uid, seen.seq):
                return False
            sql = "UPDATE runs SET owner = ?, epoch = ?, agent = ? WHERE id = ?"
            tx.execute(sql, (db.owner(tx), self._epoch, agent, head.id))
            return True

        self._holding, self.head = True, seen._replace(agent=agent)
        return await db.awrite(work, sync=False)

    def watch(self, on_lost: Callable[[], None]) -> None:
        """Have `on_lost` called, from another thread, soon after the run is taken away."""
        self._on_lost = on_lost
        if self._holding:
            self._db.leases[self._epoch] = on_lost

    async def append(self, steps: Sequence[Step], run: RunState, sync: bool) -> None:
        """Commit steps. Those that pause or end the run also let go of it."""
        append, head, db = records.prepare(steps, run), self.head, self._db
        ends = run.status != "running"
        waits_for_child = run.status == "paused" and any(call.child for call in run.open_calls)

        def create(tx: Tx) -> None:
            if head.parent and records.get(tx, head.parent, db.lock_rows).owner != db.owner(tx):
                raise LeaseLost(f"Run {head.parent!r} was taken from this owner.")
            if not records.insert(tx, head._replace(owner=None if ends else db.owner(tx)), append):
                raise IdTaken(head.id)

        def extend(tx: Tx) -> None:
            if not records.extend(tx, head, append, db.owner(tx)):
                raise LeaseLost(f"Run {head.id!r} was taken from this owner.")
            if waits_for_child:  # Its decisions may be in already.
                db.wake(tx, head.id)

        self._holding, self.head = True, append.summarised(head)
        if ends:
            db.leases[self._epoch] = None
        await db.awrite(extend if head.seq else create, sync or ends)
        if ends:
            self._holding = False
        elif not self._released.done():
            db.leases[self._epoch] = self._on_lost

    def announce_leaving(self) -> None:
        """From any thread: make a claim from this process wait for the release, instead of finding the run busy."""
        if not self._released.done():
            self._db.leaving[self.head.id] = self._released

    async def release(self) -> None:
        if self._released.done():
            return
        run_id, db = self.head.id, self._db

        def work(tx: Tx) -> None:
            sql = "UPDATE runs SET owner = NULL WHERE id = ? AND owner = ? AND epoch = ?"
            tx.execute(sql, (run_id, db.owner(tx), self._epoch))

        written = db.awrite(work, sync=False) if self._holding else None
        db.leases.pop(self._epoch, None)
        self._released.set_result(None)
        if db.leaving.get(run_id) is self._released:
            del db.leaving[run_id]
        if written:
            with suppress(AgentError):  # Whatever stopped the run is the error to report.
                await written
