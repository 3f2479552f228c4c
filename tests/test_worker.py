import asyncio
import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
from conftest import postgres_database
from helpers import by_position, eventually, recorder
from postgres_cluster import programs

from fsm_agent import Context, Store, UsageError
from fsm_agent.models import ModelFailure
from fsm_agent.runner import queueing
from fsm_agent.store import waking
from fsm_agent.testing import call
from fsm_agent.worker import work

APP = '''
import os, time
from pathlib import Path
from fsm_agent import Agent, Context
from fsm_agent.testing import ScriptedModel, call

def pay(ctx: Context[str]) -> str:
    """Waits for the test's word."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{os.getpid()}\\n")
    while not Path("go").exists():
        time.sleep(0.01)
    return ctx.deps

def script(request):
    last = request.messages[-1]
    return last.content if last.role == "tool" else call("pay")

def make_deps(run_id):
    return f"deps of {run_id}"

agent = Agent(ScriptedModel(script), name="app", tools=[pay])
'''


@contextmanager
def working(agent, **options):
    """A worker on a thread of this process."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work(agent, **options))
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
        with suppress(asyncio.CancelledError):
            task.result()


@pytest.fixture
def url():
    with postgres_database() as url:
        yield url


@pytest.fixture
def spawn(tmp_path):
    """Starts `fsm-agent worker` on the agent of `APP`."""
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "ledger").touch()
    started = []

    def spawn(location):
        words = ["worker", "--agent", "app:agent", "--deps", "app:make_deps", "--store", location]
        command = [sys.executable, "-m", "fsm_agent", *words]
        started.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        assert "Driving the runs of 'app'" in started[-1].stderr.readline()
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()


def answer(agent, run_id):
    return eventually(lambda: agent.store.get(run_id).answer)


def jobs(url):
    with psycopg.connect(url) as connection:
        return [
            run_id for (run_id,) in connection.execute("SELECT args ->> 'run_id' FROM fsm_agent.procrastinate_jobs")
        ]


def test_a_submit_a_decision_and_a_message_each_wake_the_run(make, location):
    pay, effects = recorder(approval=True)
    agent = make(by_position(call("pay", amount=1), "Paid", "Again"), pay, store=location)
    stranger = make([], store=location, name="stranger").submit("Not yours")
    agent.submit("Before there is a worker", run_id="r")
    with working(agent):
        agent.store.approve(eventually(agent.store.pending)[0].id)
        assert (answer(agent, "r"), effects) == ("Paid", [1])
        agent.submit_send("r", "More")
        assert answer(agent, "r") == "Again"
    assert agent.store.get(stranger).seq == 1


def test_deps_are_built_for_each_run_and_a_failure_is_tried_again(make, location):
    def whose(ctx: Context[str]) -> int:
        return len(ctx.deps)

    async def factory(run_id):
        built.append(run_id)
        if len(built) == 1:
            raise OSError("not yet")
        return "SECRET"

    agent, built = make(by_position(call("whose"), "Done"), whose, store=location), []
    with working(agent, deps=factory):
        answer(agent, agent.submit("Go", run_id="r"))
    assert built == ["r", "r"]
    assert agent.store.get("r").messages[2].content == "6"
    assert "SECRET" not in json.dumps(agent.store.export("r"))


@pytest.mark.parametrize("options", [{"deps": "no factory"}, {"deps": lambda a, b: None}, {"concurrency": 0}])
def test_wrong_options_are_refused_at_the_start(make, options):
    with pytest.raises(UsageError):
        asyncio.run(work(make([]), **options))


def test_a_model_error_leaves_the_run_paused(make, location):
    agent = make(lambda request: ModelFailure("no") if request.messages[0].content == "bad" else "Hi", store=location)
    with working(agent):
        agent.submit("bad", run_id="bad")
        eventually(lambda: agent.store.get("bad").error)
        answer(agent, agent.submit("good"))
    assert (agent.store.get("bad").status, len(agent.requests)) == ("paused", 2)


def test_sigterm_lets_the_run_in_hand_end_and_takes_no_other(make, location, spawn, tmp_path):
    agent = make([], store=location, name="app")
    agent.submit("Go", run_id="first")
    worker = spawn(location)
    eventually((tmp_path / "ledger").read_text)
    worker.send_signal(signal.SIGTERM)
    assert "Finishing" in worker.stderr.readline()
    (tmp_path / "go").touch()
    assert answer(agent, "first") == "deps of first"
    agent.submit("Go", run_id="second")
    assert worker.wait() == 0
    assert agent.store.get("second").seq == 1


def test_a_dead_workers_run_is_taken_up_and_its_call_is_not_repeated(make, location, spawn, tmp_path):
    agent = make([], store=location, name="app")
    agent.submit("Go", run_id="r")
    first = spawn(location)
    eventually((tmp_path / "ledger").read_text)
    spawn(location)
    first.kill()
    [item] = eventually(agent.store.pending)
    agent.store.resolve(item.id, "It went through")
    assert (item.kind, answer(agent, "r")) == ("interrupted", "It went through")
    assert (tmp_path / "ledger").read_text() == f"{first.pid}\n"
    if "://" in location:
        eventually(lambda: not jobs(location))


def served(agent):
    """The agent has a worker as far as the store can tell, but nobody takes jobs or sweeps."""
    db = agent.store.database
    db.write(lambda tx: queueing._install(db, tx))
    waking.take_turn(db, agent.name, "queue", 1)
    return agent


def test_a_job_is_queued_with_the_change_that_needs_it(make, url):
    pay, _ = recorder(approval=True)
    agent = served(make(by_position([call("pay", amount=1), call("pay", amount=2)], "Paid"), pay, store=url))
    first, second = agent.run("Go", run_id="r").pending
    agent.store.approve(first.id)
    assert jobs(url) == []
    agent.store.approve(second.id)
    assert jobs(url) == ["r"]
    agent.resume("r")
    agent.submit_send("r", "More")
    agent.submit("Go", run_id="s")
    agent.submit("Go", run_id="s")
    waking.sweep(agent.store.database, agent.name, "queue")
    assert sorted(jobs(url)) == ["r", "r", "s"]


@pytest.mark.parametrize("when", ["before the parent pauses", "after"])
@pytest.mark.parametrize("how", ["approve", "cancel"])
def test_a_sub_agent_that_can_go_on_wakes_its_parent(make, url, how, when):
    store = Store(url)

    def unblock():
        [item] = eventually(store.pending)
        store.approve(item.id) if how == "approve" else store.cancel(item.origin)

    ask = make([call("pay", amount=1)], recorder(approval=True)[0]).as_tool("ask", "Ask.")
    calls = [call("ask", task="Pay"), *[call("unblock")] * (when != "after")]
    served(make([calls], ask, unblock, store=store)).run("Go", run_id="r")
    if when == "after":
        assert jobs(url) == []
        unblock()
    assert jobs(url) == ["r"]


def test_no_job_is_queued_for_an_agent_whose_workers_are_gone(make, url):
    agent = served(make([], store=url))
    agent.store.database.write(lambda tx: tx.execute("UPDATE served SET swept_at = now() - interval '1 hour'"))
    agent.submit("Go")
    make([], store=url, name="never served").submit("Go")
    assert jobs(url) == []


def test_the_queue_of_an_older_procrastinate_is_migrated(make, url):
    agent = make(["Hi"], store=Store(url))
    *older, _, _ = sorted(Path(queueing.SchemaManager.get_migrations_path()).glob("*.sql"))
    with psycopg.connect(url, autocommit=True, options="-csearch_path=fsm_agent") as connection:
        for migration in older:
            connection.execute(migration.read_text())
        connection.execute(f"COMMENT ON TABLE procrastinate_jobs IS '{older[-1].name}'")
        with working(agent):
            assert answer(agent, agent.submit("Go")) == "Hi"
        assert connection.execute("SELECT to_regproc('procrastinate_retry_job_v2')").fetchone()[0]


@pytest.mark.skipif(not programs(), reason="PostgreSQL: install the server")
@pytest.mark.usefixtures("url")
def test_workers_that_are_killed_and_lose_the_database_lose_no_run():
    script = Path(__file__).parents[1] / "benchmarks" / "load.py"
    words = ["--runs", "100", "--workers", "2", "--only", "kills"]
    done = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["database_crashes"] == 1


def test_the_copy_command_moves_a_store_to_the_server(make, url, tmp_path):
    make(["Hi"]).run("Go", run_id="r")
    command = [sys.executable, "-m", "fsm_agent", "copy", tmp_path / "runs.db", url, "--json"]
    assert json.loads(subprocess.check_output(command))["runs"] == 1
    assert Store(url).get("r").answer == "Hi"
