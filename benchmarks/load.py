"""Drive many runs on worker processes and a private PostgreSQL, and check that none is lost or acts twice.

    python benchmarks/load.py [--runs 1000] [--workers 4] [--only calm|kills]

It makes two passes: a calm one, and one that kills workers at random and crashes the database once. It needs the
extra `postgres` and PostgreSQL's server programs. The exit status is 1 if a check fails.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psycopg

from fsm_agent import Agent, Context, Store, tool
from fsm_agent.testing import ScriptedModel, call

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from postgres_cluster import Cluster, programs

EFFECT_SECONDS = 0.02


def lookup(order: int) -> str:
    return f"Order {order}: " + "x" * 1_000


def act(ctx: Context[Path], what: str) -> str:
    """Each line of the ledger is a side effect. A kill can fall before it or after it."""
    time.sleep(EFFECT_SECONDS / 2)
    with ctx.deps.open("a") as ledger:
        ledger.write(f"{ctx.run_id} {what}\n")
    time.sleep(EFFECT_SECONDS / 2)
    return "ok"


def effects_of(order: int) -> list[str]:
    return ["charge", "refund" if order % 10 == 0 else "ship", "notify"]


def script(request):
    order = int(request.messages[0].content)
    lines = [call("lookup", order=order), *(call("act", what=what) for what in effects_of(order)), "Handled."]
    model.requests.clear()
    return lines[sum(message.role == "assistant" for message in request.messages)]


def ledger_path() -> Path:
    return Path(os.environ["LOAD_LEDGER"])


model = ScriptedModel(script)
tools = [tool(lookup, idempotent=True), tool(act, approval=lambda arguments: arguments["what"] == "refund")]
agent = Agent(model, name="load", tools=tools)


class Workers:
    def __init__(self, count: int, url: str, folder: Path) -> None:
        self._command = [sys.executable, "-m", "fsm_agent", "worker", "--store", url]
        self._command += ["--agent", f"{__file__}:agent", "--deps", f"{__file__}:ledger_path"]
        self._env = os.environ | {"LOAD_LEDGER": str(folder / "ledger")}
        self.logs = [folder / f"worker-{place}.log" for place in range(count)]
        self.processes = [self._start(place) for place in range(count)]
        self.quit = 0

    def _start(self, place: int) -> subprocess.Popen:
        with self.logs[place].open("w") as log:
            return subprocess.Popen(self._command, env=self._env, stderr=log)

    def replace(self, place: int) -> None:
        self.processes[place].kill()
        self.processes[place].wait()
        self.processes[place] = self._start(place)

    def supervise(self) -> None:
        """A worker cannot start while the database is down. One that had started has no reason to quit."""
        for place, process in enumerate(self.processes):
            if process.poll() is not None:
                if "Driving the runs" in (log := self.logs[place].read_text()):
                    print(log[-4_000:], file=sys.stderr)
                    self.quit += 1
                self.replace(place)

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


def count(url: str, sql: str) -> int:
    with psycopg.connect(url) as connection, suppress(psycopg.errors.UndefinedTable):
        return connection.execute(sql).fetchone()[0]
    return 0


def drive(cluster: Cluster, workers: Workers, options: argparse.Namespace, kills: bool) -> dict:
    """Submit the runs, approve what asks for it, and make trouble, until each run has ended or needs a person."""
    store, chance, deadline = agent.store, random.Random(options.seed), time.monotonic() + options.seconds
    while count(cluster.url, "SELECT count(*) FROM fsm_agent.procrastinate_workers") < options.workers:
        if time.monotonic() > deadline or any(process.poll() is not None for process in workers.processes):
            sys.exit("The workers did not start.")
        time.sleep(0.1)
    began = next_kill = time.monotonic()
    submitted = killed = crashes = at_rest = 0
    while at_rest < options.runs and time.monotonic() < deadline:
        for order in range(submitted, min(submitted + 100, options.runs)):
            agent.submit(str(order), run_id=f"order-{order}")
            submitted += 1
        time.sleep(0.1 * (submitted == options.runs))
        if kills and time.monotonic() >= next_kill:
            workers.replace(chance.randrange(options.workers))
            killed, next_kill = killed + 1, time.monotonic() + chance.uniform(1, 2)
        workers.supervise()
        pending = store.pending()
        for item in pending:
            if item.kind == "approval":
                store.approve(item.id)
        done = store.database.read(lambda tx: tx.execute("SELECT count(*) FROM runs WHERE status = 'done'").fetchone())
        at_rest = done[0] + len({item.run_id for item in pending if item.kind == "interrupted"})
        if kills and not crashes and at_rest >= options.runs / 3:
            cluster.crash()
            cluster.start()
            crashes = 1
    return {"kills": killed, "database_crashes": crashes, "seconds": round(time.monotonic() - began, 1)}


def check(store: Store, ledger: Path, runs: int) -> dict:
    effects = Counter(ledger.read_text().splitlines())
    stored = {run.id: run for run in store.runs()}
    waiting = {item.run_id for item in store.pending() if item.kind == "interrupted"}
    done = [run for run in stored.values() if run.status == "done" and run.answer == "Handled."]
    for run_id in stored:
        agent.verify(run_id)
    return {
        "runs": runs,
        "done": len(done),
        "interrupted": len(waiting),
        "lost": runs - len(done) - len(waiting),
        "effects": effects.total(),
        "repeated": effects.total() - len(effects),
        "missing": sum(f"{run.id} {what}" not in effects for run in done for what in effects_of(int(run.title))),
        "steps": sum(run.seq for run in stored.values()),
    }


def one_pass(options: argparse.Namespace, kills: bool) -> dict:
    with Cluster() as cluster, tempfile.TemporaryDirectory() as name:
        folder, agent.store = Path(name), Store(cluster.url)
        (folder / "ledger").touch()
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with Workers(options.workers, cluster.url, folder) as workers:
            result = drive(cluster, workers, options, kills)
            result["workers_that_quit"] = workers.quit
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        result |= check(agent.store, folder / "ledger", options.runs)
        result["steps_a_second"] = round(result["steps"] / result["seconds"])
        result["worker_cpu_seconds"] = round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1)
        faults = ["lost", "repeated", "missing", "workers_that_quit", *["interrupted"] * (not kills)]
        result["passed"] = not any(result[fault] for fault in faults)
        if not result["passed"]:
            print(*(log.read_text()[-2_000:] for log in workers.logs), file=sys.stderr)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1_000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--only", choices=["calm", "kills"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=300, help="The longest that a pass may take.")
    options = parser.parse_args()
    if not programs():
        sys.exit("PostgreSQL's initdb was not found. On Debian: apt-get install postgresql")
    passed = True
    for name in [options.only] if options.only else ["calm", "kills"]:
        result = one_pass(options, kills=name == "kills")
        print(json.dumps({"pass": name, **result}), flush=True)
        passed &= result["passed"]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
