"""Kill a process that drives runs, again and again, and check that nothing is repeated or lost.

python tests/soak.py [KILLS]
"""

import itertools
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from crashing import Job, fork

from fsm_agent.machine.facts import CallInterrupted


def work(job, first):
    for number in itertools.count(first):
        job.finish(f"run-{number}")


def started(job):
    return [run.id for run in job.agent.store.runs(search="run-")]


def soak(location, ledger, kills):
    """Returns the ids of the runs, which must all have the same answer and each side effect once."""
    job, timing = Job(location, ledger, pause=0.003), random.Random(kills)
    answer = job.finish("run-0").answer
    for _ in range(kills):
        victim = fork(work, job, len(started(job)) - 1)
        time.sleep(timing.uniform(0.005, 0.08))
        victim.kill()
        victim.join()
        assert victim.exitcode == -9
    run_ids = started(job)
    assert {job.finish(run_id).answer for run_id in run_ids} == {answer}
    assert job.done() == job.each_once(*run_ids)
    return [job.agent.store.get(run.id) for run in job.agent.store.runs()], run_ids


def main():
    kills = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as folder:
        runs, run_ids = soak(Path(folder, "runs.db"), Path(folder, "ledger"), kills)
        with closing(sqlite3.connect(Path(folder, "runs.db"))) as db:
            [(integrity,)] = db.execute("PRAGMA integrity_check")
    interrupted = sum(isinstance(step.fact, CallInterrupted) for run in runs for step in run.steps)
    print(f"{kills} kills, {len(run_ids)} runs, {interrupted} calls found interrupted.")
    print(f"No side effect repeated, no run lost. Integrity check: {integrity}.")
    sys.exit(integrity != "ok")


if __name__ == "__main__":
    main()
