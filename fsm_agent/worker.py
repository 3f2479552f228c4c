"""Workers: processes that drive an agent's submitted, decided and orphaned runs. See docs/deploying.md."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fsm_agent.agent import Agent
from fsm_agent.errors import AgentError, NotFound, RunBusy, RunHalted, StoreError, needs_extra
from fsm_agent.options import check_count
from fsm_agent.runner.background import Drive, retry_seconds
from fsm_agent.runner.deps import DepsFactory, builder
from fsm_agent.runner.session import log
from fsm_agent.store.store import Store, is_url

POLL_SECONDS = 0.5


async def work(agent: Agent[Any], *, deps: DepsFactory | None = None, concurrency: int = 20) -> None:
    """Drive the agent's runs until cancelled. The runs in hand then go on to their end or their next pause.

    `deps`, sync or async, is called each time that a run is taken up: with the run's id, if it needs an argument.
    """
    check_count("concurrency", concurrency)
    make_deps = builder(deps)
    store = await asyncio.to_thread(lambda: agent.store)
    drive = partial(_drive, agent, make_deps)
    if is_url(store.database.label):
        with needs_extra("postgres", "A worker on PostgreSQL"):
            from fsm_agent.runner import queueing
        await queueing.serve(store, agent.name, drive, concurrency)
    else:
        await _poll(store, agent.name, drive, concurrency)


async def _drive(agent: Agent[Any], make_deps: Callable[[str], Any], run_id: str) -> bool:
    try:
        # By now the run may have been finished, or paused by a fault, elsewhere.
        if await asyncio.to_thread(agent.store.resumable, agent.name, run_id):
            await agent.aresume(run_id, deps=await make_deps(run_id))
    except (RunBusy, NotFound) as error:
        log.info("Run %r was left: %s", run_id, error)
    except RunHalted as error:
        log.error("%s", error)
    except (Exception, SystemExit) as error:
        trace = not isinstance(error, AgentError)
        log.error("Run %r could not go on, and will be tried again: %s", run_id, error, exc_info=trace)
        return False
    return True


async def _poll(store: Store, agent: str, drive: Drive, concurrency: int) -> None:
    """SQLite has no queue to wait on, so look for the runs that `resume_all` would take."""
    in_hand: dict[str, asyncio.Task[None]] = {}
    failed: dict[str, tuple[int, float]] = {}
    room = asyncio.Semaphore(concurrency)

    async def attempt(run_id: str) -> None:
        failures, _ = failed.pop(run_id, (0, 0))
        try:
            if not await drive(run_id):
                failed[run_id] = failures + 1, time.monotonic() + retry_seconds(failures)
        finally:
            del in_hand[run_id]
            room.release()

    try:
        while True:
            try:
                runs = await asyncio.to_thread(store.resumable, agent)
            except StoreError as error:
                log.warning("%s", error)
                runs = []
            for run in runs:
                await room.acquire()
                if run.id in in_hand or failed.get(run.id, (0, 0))[1] > time.monotonic():
                    room.release()
                else:
                    in_hand[run.id] = asyncio.create_task(attempt(run.id))
            await asyncio.sleep(POLL_SECONDS)
    finally:
        await asyncio.gather(*in_hand.values())
