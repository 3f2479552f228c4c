"""Workers: processes that drive an agent's submitted, decided and orphaned runs. See docs/deploying.md."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fsm_agent.agent import Agent
from fsm_agent.errors import AgentError, NotFound, RunBusy, RunHalted, StoreError, UsageError, needs_extra
from fsm_agent.runner.background import Drive, check_concurrency, retry_seconds
from fsm_agent.runner.session import log
from fsm_agent.store.store import Store
from fsm_agent.toolkit.invoke import invoke

POLL_SECONDS = 0.5

DepsFactory = Callable[[], Any] | Callable[[str], Any]


async def work(agent: Agent[Any], *, deps: DepsFactory | None = None, concurrency: int = 20) -> None:
    """Drive the agent's runs until cancelled. The runs in hand then go on to their end or their next pause.

    `deps`, sync or async, is called each time that a run is taken up: with the run's id, if it needs an argument.
    """
    check_concurrency(concurrency)
    make_deps = _for_run(deps)
    store = await asyncio.to_thread(lambda: agent.store)
    drive = partial(_drive, agent, make_deps)
    if "://" in store.database.label:
        with needs_extra("postgres", "A worker on PostgreSQL"):
            from fsm_agent.runner import queueing
        await queueing.serve(store, agent.name, drive, concurrency)
    else:
        await _poll(store, agent.name, drive, concurrency)


def _for_run(factory: Any) -> Callable[[str], Any]:
    """The factory as a function of the run's id, bound so that an async one still looks async."""
    if factory is None:
        return lambda run_id: None
    if not callable(factory):
        raise UsageError(f"A worker's deps must be a function that builds them, not a {type(factory).__name__}.")
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # A built-in, such as dict.
        return lambda run_id: factory
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    match [each for each in named if each.default is each.empty or each.name == "run_id"]:
        case []:
            return lambda run_id: factory
        case [only] if only.kind is only.POSITIONAL_ONLY:
            return lambda run_id: partial(factory, run_id)
        case [only]:
            return lambda run_id: partial(factory, **{only.name: run_id})
    raise UsageError("A worker's deps factory takes the run's id or nothing.")


async def _drive(agent: Agent[Any], make_deps: Callable[[str], Any], run_id: str) -> bool:
    try:
        # By now the run may have been finished, or paused by a fault, elsewhere.
        if await asyncio.to_thread(agent.store.resumable, agent.name, run_id):
            build = make_deps(run_id)
            await agent.aresume(run_id, deps=build and await invoke(build))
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
