"""Feeds a worker from Procrastinate, whose tables live in the store's schema. `store.waking` queues the jobs."""

import asyncio
import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job
from procrastinate.schema import SchemaManager

from fsm_agent.errors import AgentError, NotFound, StoreError
from fsm_agent.runner.background import Drive, retry_seconds
from fsm_agent.runner.session import log
from fsm_agent.store import waking
from fsm_agent.store.database import Tx
from fsm_agent.store.postgres import Postgres
from fsm_agent.store.postgres_connection import PLANNING
from fsm_agent.store.store import Store

SWEEP_SECONDS = 1.0
STALLED_SECONDS = 5.0
RECONNECT_SECONDS = 1.0
CONNECTIONS = 2

_OUTAGES = (StoreError, ConnectorException, psycopg.Error)


class _Backoff(procrastinate.BaseRetryStrategy):
    def get_retry_decision(self, *, exception: BaseException, job: Job) -> procrastinate.RetryDecision:
        return procrastinate.RetryDecision(retry_in={"seconds": retry_seconds(job.attempts)})


async def serve(store: Store, agent: str, drive: Drive, concurrency: int) -> None:
    """Until cancelled. Procrastinate's worker ends when it loses the database, so another is started."""
    db, me = cast(Postgres, store.database), asyncio.current_task()
    assert me
    while not me.cancelling():
        try:
            await _serve_once(store, agent, drive, concurrency)
        except _OUTAGES as error:
            log.warning("The worker cannot use %s, and will try again: %s", db.label, error.__cause__ or error)
        if not me.cancelling():
            await asyncio.sleep(RECONNECT_SECONDS)
    raise asyncio.CancelledError


def _install(db: Postgres, tx: Tx) -> None:
    """Procrastinate keeps no record of its migrations, so a comment on its table names the last that was applied."""
    migrations = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
    db.lock_schema(tx)
    (applied,) = tx.execute("SELECT obj_description(to_regclass('procrastinate_jobs'), 'pg_class')").fetchone()
    if applied is None:
        scripts = [str(SchemaManager.get_schema())]
    else:
        scripts = [path.read_text(encoding="utf-8") for path in migrations if path.name > applied]
    for script in scripts:
        tx.execute(script)
    if scripts:
        tx.execute(f"COMMENT ON TABLE procrastinate_jobs IS '{migrations[-1].name}'")


async def _configure(connection: psycopg.AsyncConnection[Any]) -> None:
    await connection.set_autocommit(True)
    await connection.execute(f"{PLANNING}; SET synchronous_commit = off")  # A sweep remakes lost jobs.


async def _serve_once(store: Store, agent: str, drive: Drive, concurrency: int) -> None:
    db = cast(Postgres, store.database)
    queue = hashlib.sha256(agent.encode()).hexdigest()[:32]  # It is part of a channel's name, which has 63 bytes.
    # While the server is away this fails at once, where Procrastinate's pool would wait longer and longer.
    await asyncio.to_thread(db.write, lambda tx: _install(db, tx))
    connector = procrastinate.PsycopgConnector(
        kwargs=db.address.parameters, configure=_configure, min_size=1, max_size=CONNECTIONS, timeout=STALLED_SECONDS
    )
    app = procrastinate.App(connector=connector)

    @app.task(name=waking.TASK, retry=_Backoff())
    async def job(run_id: str) -> None:
        if not await drive(run_id):
            raise AgentError(f"Run {run_id!r} could not go on.")

    sweeping = asyncio.create_task(_keep_sweeping(app, store, agent, queue))
    try:
        await app.open_async()
        await app.run_worker_async(
            queues=[queue],
            concurrency=concurrency,
            delete_jobs="always",
            fetch_job_polling_interval=SWEEP_SECONDS,
            update_heartbeat_interval=SWEEP_SECONDS,
            install_signal_handlers=False,
        )
    finally:
        sweeping.cancel()
        await app.close_async()


async def _keep_sweeping(app: procrastinate.App, store: Store, agent: str, queue: str) -> None:
    db = store.database
    while True:
        began = time.monotonic()
        try:
            if await asyncio.to_thread(waking.take_turn, db, agent, queue, SWEEP_SECONDS):
                await asyncio.to_thread(waking.sweep, db, agent, queue)
                await _retry_stalled(app, store, queue)
        except (*_OUTAGES, procrastinate.exceptions.AppNotOpen) as error:
            log.warning("The worker could not look for runs: %s", error.__cause__ or error)
        # With a long backlog, sweeping must not become the database's main work.
        await asyncio.sleep(min(max(SWEEP_SECONDS, 4 * (time.monotonic() - began)), 10))


async def _retry_stalled(app: procrastinate.App, store: Store, queue: str) -> None:
    """A worker that drains, or whose loop is blocked, sends no heartbeat either. Its lock tells it from a dead one."""
    for job in await app.job_manager.get_stalled_jobs(queue=queue, seconds_since_heartbeat=STALLED_SECONDS):
        with suppress(NotFound):
            if (await asyncio.to_thread(store.peek, str(job.task_kwargs["run_id"]))).active:
                continue
        with suppress(ConnectorException):  # It has just ended.
            await app.job_manager.retry_job(job)
