"""Which runs of a PostgreSQL store get a Procrastinate job, and when.

The run's row is the truth, and a job only says "look at this run". So a second job is harmless, and a missing one is
made up for by the next sweep. Jobs are queued only while the agent has a worker, so they cannot pile up without one.
"""

from collections.abc import Sequence

from fsm_agent.store.database import Database, Tx
from fsm_agent.store.records import RESUMABLE

TASK = "fsm_agent.drive"
JOBS_PER_SWEEP = 2_000
TABLE = "CREATE TABLE served (agent text PRIMARY KEY, queue text, swept_at timestamptz)"
"""The agents that have had a worker."""

_DEFER = f"""SELECT procrastinate_defer_jobs_v1(ARRAY(
    SELECT (?::text, '{TASK}', ?::int, NULL, NULL, jsonb_build_object('run_id', id), NULL)
        ::procrastinate_job_to_defer_v1 FROM unnest(?::text[]) AS id))"""

# A worker that has fetched a job gets a minute to claim the run. Once it has, its lock tells whether it lives.
_UNQUEUED = f"""WITH jobs AS MATERIALIZED (
        SELECT args ->> 'run_id' AS run_id, status = 'todo' AS waiting FROM procrastinate_jobs AS job
        WHERE queue_name = ? AND (status = 'todo' OR EXISTS (
            SELECT 1 FROM procrastinate_events WHERE job_id = job.id AND at > now() - interval '1 minute')))
    SELECT id, owner, epoch FROM runs WHERE agent = ? AND {RESUMABLE}
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE run_id = runs.id AND (waiting OR owner IS NULL)) ORDER BY number"""


def wake(tx: Tx, run_id: str) -> None:
    sql = f"""SELECT queue FROM runs JOIN served USING (agent)
        WHERE id = ? AND owner IS NULL AND swept_at > now() - interval '1 minute' AND {RESUMABLE}"""
    if served := tx.execute(sql, (run_id,)).fetchone():
        _defer(tx, served[0], [run_id])


def take_turn(db: Database, agent: str, queue: str, seconds: float) -> bool:
    """Say that the agent has a worker. True for one of its workers in that many seconds, which is then to sweep."""
    sql = """INSERT INTO served VALUES (?, ?, now()) ON CONFLICT (agent) DO UPDATE SET swept_at = now()
        WHERE served.swept_at NOT BETWEEN now() - make_interval(secs => ?) AND now() + interval '1 minute'"""
    return bool(db.write(lambda tx: tx.execute(sql, (agent, queue, seconds)).rowcount))


def sweep(db: Database, agent: str, queue: str) -> None:
    """Queue the runs that can go on and have no job. Those whose owner died go first."""

    def find(tx: Tx) -> list[tuple[str, str | None]]:
        # After a burst of submits the statistics still say "few", and the planner would compare each run with each job.
        tx.execute("SET LOCAL enable_nestloop = off")
        rows = tx.execute(_UNQUEUED, (queue, agent)).fetchall()
        return [(run_id, owner) for run_id, owner, epoch in rows if not db.is_driving(tx, owner, epoch)]

    def queue_all(tx: Tx) -> None:
        _defer(tx, queue, [run_id for run_id, owner in found if owner], priority=1)
        _defer(tx, queue, [run_id for run_id, owner in found if not owner][:JOBS_PER_SWEEP])

    if found := db.read(find):
        db.write(queue_all)


def _defer(tx: Tx, queue: str, run_ids: Sequence[str], priority: int = 0) -> None:
    """Through Procrastinate's SQL function, which joins our transaction and spares the application its import."""
    tx.execute(_DEFER, (queue, priority, run_ids))
