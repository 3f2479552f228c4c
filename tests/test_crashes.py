"""Real processes that die, and real processes that race. These run on both databases."""

import itertools
import multiprocessing
import os
import signal
import time

import pytest
from crashing import Job, fork
from helpers import by_position, check_transcript, eventually, said
from soak import soak

from fsm_agent import AlreadyDecided, Context, RunBusy, Store, tool
from fsm_agent.store.database import Database
from fsm_agent.testing import call

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def finish_or_die(job, run_id, write, before):
    """Dies just before that write, or after its commit and before anyone has heard of it."""
    submit, writes = Database.submit, itertools.count()

    def fatal(database, queued):
        if next(writes) == write:
            queued = queued._replace(**({"work": lambda tx: die()} if before else {"done": lambda *outcome: die()}))
        submit(database, queued)

    Database.submit = fatal
    job.finish(run_id)


@pytest.mark.parametrize(("before", "seed"), [(True, 1), (False, 2)])
def test_a_crash_at_every_write_gives_the_same_answer_and_each_effect_once(location, tmp_path, before, seed):
    job = Job(location, tmp_path / "ledger", seed)
    answer, run_ids = job.finish("whole").answer, ["whole"]
    for write in itertools.count():
        run_ids.append(f"r{write}")
        victim = fork(finish_or_die, job, run_ids[-1], write, before)
        victim.join()
        run = job.finish(run_ids[-1])
        assert (run.answer, job.done()) == (answer, job.each_once(*run_ids))
        check_transcript(run.messages)
        if victim.exitcode == 0:
            break
    assert write > 15


def test_kills_at_random_instants_repeat_nothing(location, tmp_path):
    runs, _ = soak(location, tmp_path / "ledger", kills=20)
    assert {run.status for run in runs} == {"done"}


@pytest.fixture
def killed(make, location, tmp_path):
    """A run whose process was killed inside a call. Gives the agent and the keys of the call's attempts."""
    ledger = tmp_path / "ledger"

    def kill_in_call(**options):
        def pay(ctx: Context) -> str:
            with ledger.open("a") as file:
                file.write(ctx.call_key + "\n")
            time.sleep(120 if ctx.deps else 0)
            return "paid"

        agent = make(by_position(call("pay"), "Done"), tool(pay, **options), store=location)
        if options.get("approval"):
            agent.store.approve(agent.run("Go", run_id="r").pending[0].id)
        victim = fork(lambda: agent.run("Go", run_id="r", deps="hang"))
        eventually(lambda: ledger.exists() and ledger.read_text())
        assert agent.store.get("r").active
        with pytest.raises(RunBusy):
            agent.resume("r")
        victim.kill()
        victim.join()
        if "://" in location:  # The server frees the lock when it sees the connection close.
            eventually(lambda: not agent.store.get("r").active)
        assert [(run.status, run.active) for run in agent.store.runs()] == [("running", False)]
        return agent, lambda: ledger.read_text().split()

    return kill_in_call


def test_an_idempotent_call_is_rerun_with_the_same_key(killed):
    agent, keys = killed(idempotent=True)
    assert agent.resume("r", deps=False).answer == "Done" and keys() == keys()[:1] * 2


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize(
    ("decide", "attempts", "told"),
    [
        (lambda store, item: store.approve(item), 2, "paid"),
        (lambda store, item: store.resolve(item, {"paid": True}), 1, '{"paid": true}'),
        (lambda store, item: store.reject(item, "Who knows"), 1, "outcome is unknown"),
    ],
    ids=["approve", "resolve", "reject"],
)
def test_any_other_call_waits_for_a_person(killed, approval, decide, attempts, told):
    agent, keys = killed(approval=approval)
    [item] = agent.resume("r").pending
    assert (item.kind, item.tool, len(keys())) == ("interrupted", "pay", 1)
    decide(agent.store, item.id)
    assert told in said(agent.resume("r", deps=False), "observation")[0] and keys() == keys()[:1] * attempts


def test_a_dead_run_can_be_cancelled(killed):
    agent, keys = killed()
    agent.store.cancel("r")
    assert "unknown" in said(agent.resume("r"), "observation")[0] and len(keys()) == 1


def test_a_result_and_a_reply_that_were_stored_are_not_redone(make, location, tmp_path):
    job = Job(location, tmp_path / "ledger")
    pay = tool(lambda: job.do("r", "pay"), name="pay", idempotent=True)
    victim = fork(make([call("pay"), lambda request: die()], pay, store=location).run, "Go")
    victim.join()
    agent = make(["Done"], pay, store=location)
    [run] = eventually(agent.resume_all)
    assert (run.answer, job.done(), len(agent.requests)) == ("Done", {("r", "pay"): 1}, 1)


def race(count, action):
    start = multiprocessing.get_context("fork").Barrier(count)
    racers = [fork(lambda: (start.wait(60), action())) for _ in range(count)]
    for racer in racers:
        racer.join()
    return sorted(racer.exitcode for racer in racers)


def test_processes_that_race_to_open_run_approve_and_resume_do_each_effect_once(location, tmp_path):
    job = Job(location, tmp_path / "ledger", pause=0.002)
    run_ids = [f"r{n}" for n in range(4)]
    assert race(5, lambda: [job.finish(run_id) for run_id in run_ids]) == [0] * 5
    assert job.done() == job.each_once(*run_ids)


def test_of_processes_that_race_to_decide_one_wins(location, tmp_path):
    [item] = Job(location, tmp_path / "ledger").agent.run("Go", deps="r").pending

    def approve():
        try:
            Store(location).approve(item.id)
        except AlreadyDecided:
            os._exit(3)

    assert race(5, approve) == [0, 3, 3, 3, 3]


def test_a_cancel_from_another_process_stops_a_slow_call(make, location):
    agent = make([call("wait")], tool(lambda: time.sleep(120), name="wait"), store=location)
    driver = fork(lambda: os._exit(agent.run("Go", run_id="r").status != "cancelled"))
    eventually(lambda: any(run.seq == 4 for run in agent.store.runs()))
    agent.store.cancel("r")
    driver.join(60)
    assert driver.exitcode == 0
