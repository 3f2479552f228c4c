"""Runs that are stored now and driven later."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fsm_agent.errors import AgentError, NotFound, RunBusy, StoreError
from fsm_agent.machine.facts import UserMessage
from fsm_agent.machine.setup import OBSERVE
from fsm_agent.machine.state import RunState
from fsm_agent.options import check_count
from fsm_agent.runner import entry
from fsm_agent.runner.kit import Kit
from fsm_agent.runner.session import log
from fsm_agent.store import records
from fsm_agent.store.branches import fixed_step
from fsm_agent.store.database import Tx
from fsm_agent.store.run import Run
from fsm_agent.store.store import Store

LONGEST_RETRY_SECONDS = 300

Drive = Callable[[str], Awaitable[bool]]
"""Takes a run as far as it goes. False if it failed in a way that a later attempt may get past."""


def retry_seconds(failures: int) -> int:
    return min(1 << min(failures, 16), LONGEST_RETRY_SECONDS)


def submit(kit: Kit, store: Store, run_id: str, message: UserMessage) -> str:
    run = RunState()
    append = records.prepare([fixed_step(run, OBSERVE, None, message, kit.unconnected.setup)], run)
    head = records.new_head(run_id, message, agent=kit.name)

    def work(tx: Tx) -> bool:
        if not records.insert(tx, head, append):
            return False
        store.database.wake(tx, run_id)
        return True

    if not store.database.write(work):
        entry.same_task(message, store.get(run_id))
    return run_id


def submit_send(kit: Kit, store: Store, run_id: str, message: UserMessage) -> None:
    stored = store.get(run_id)
    entry.refuse_child(stored)
    if entry.next_turn(message, stored) is not message:
        return
    run = stored._folded
    append = records.prepare([fixed_step(run, OBSERVE, None, message)], run)

    def work(tx: Tx) -> bool:
        head = records.get(tx, run_id, store.database.lock_rows)
        if (head.uid, head.seq) != (stored._head.uid, stored.seq):
            return False
        tx.execute("UPDATE runs SET agent = ? WHERE id = ?", (kit.name, run_id))
        records.extend(tx, head, append)
        store.database.wake(tx, run_id)
        return True

    if not store.database.write(work):
        submit_send(kit, store, run_id, message)


async def resume_all(
    store: Store, agent: str, resume: Callable[[str], Awaitable[Run[Any]]], concurrency: int
) -> list[Run[Any]]:
    """The runs as they then stand. One that fails is logged and keeps no other from going on."""
    check_count("concurrency", concurrency)
    waiting = iter(await asyncio.to_thread(store.resumable, agent))
    runs: list[Run[Any]] = []

    async def work() -> None:
        for run in waiting:
            try:
                runs.append(await resume(run.id))
            except (RunBusy, NotFound):
                continue  # Another process came first.
            except StoreError:
                raise
            except Exception as error:  # A user's guard may raise anything.
                log.error("Run %r could not go on: %s", run.id, error, exc_info=not isinstance(error, AgentError))
                runs.append(await asyncio.to_thread(store.get, run.id))

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return runs
