"""Conversations, repeated requests, cancels and owners. These run on both databases."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import check_transcript, echo, recorder, said

from fsm_agent import AlreadyDecided, Limits, NotFound, RunBusy, Store, UsageError, tool
from fsm_agent.testing import call


def test_each_turn_has_its_own_limits_and_sees_the_earlier_ones(make, location):
    script = [call("echo", text="a"), "One", call("echo", text="a"), "Two"]
    agent = make(script, echo, limits=Limits(max_iterations=2), store=location)
    agent.run("First", run_id="r")
    run = agent.send("r", "Second")
    assert (run.answer, run.stop_reason, said(run, "answer")) == ("Two", "completed", ["One", "Two"])
    assert [message.content for message in agent.requests[2].messages] == ["First", "", "a", "One", "Second"]


def test_a_repeated_request_gets_the_result_of_its_own_turn(make, location):
    agent = make(["One", "Two", "Three"], store=location)
    agent.run("First", run_id="r")
    agent.send("r", "Second", key="k")
    agent.send("r", "Third")
    assert (agent.run("First", run_id="r").answer, agent.send("r", "Second", key="k").answer) == ("One", "Two")
    assert (agent.resume("r").answer, len(agent.requests)) == ("Three", 3)
    with pytest.raises(UsageError, match="send"):
        agent.run("Another", run_id="r")
    with pytest.raises(UsageError, match="key"):
        agent.send("r", "Another", key="k")
    with pytest.raises(NotFound):
        agent.send("missing", "Hello")


def test_a_paused_run_refuses_a_message_and_can_be_cancelled(make, location):
    pay, effects = recorder(approval=True)
    agent = make([call("pay", amount=1), "Fine"], pay, store=location)
    [item] = agent.run("Go", run_id="r").pending
    with pytest.raises(UsageError, match="pending"):
        agent.send("r", "Hello?")
    assert agent.store.pending() == [item]
    agent.store.cancel("r")
    with pytest.raises(AlreadyDecided):
        agent.store.approve(item.id)
    for run in (agent.resume("r"), agent.run("Go", run_id="r")):
        assert (run.status, run.stop_reason, run.answer, run.pending) == ("cancelled", "cancelled", None, [])
    done = agent.send("r", "Never mind")
    agent.store.cancel("r")
    assert (agent.store.get("r").steps, done.answer, effects) == (done.steps, "Fine", [])
    check_transcript(done.messages)
    agent.verify("r")


@pytest.mark.parametrize("slow", ["model", "sync tool", "async tool"])
def test_a_cancel_takes_effect_during_a_slow_call(make, location, slow):
    began, never = threading.Event(), threading.Event()

    def block() -> None:
        began.set()
        never.wait(120)

    async def sleep(request: int = 0) -> None:
        began.set()
        await asyncio.sleep(120)

    first = sleep if slow == "model" else call("block" if slow == "sync tool" else "sleep")
    agent = make([first, "Fine"], block, sleep, store=location)
    with ThreadPoolExecutor() as pool:
        driving = pool.submit(agent.run, "Go", run_id="r")
        assert began.wait(60)
        assert [run.active for run in Store(location).runs()] == [True]
        for attempt in (
            agent.resume,
            agent.store.delete,
            lambda r: agent.run("Go", run_id=r),
            lambda r: agent.send(r, "x"),
        ):
            with pytest.raises(RunBusy):
                attempt("r")
        Store(location).cancel("r")
        run = driving.result(60)
    never.set()
    assert run.status == "cancelled" and (slow == "model" or "unknown" in said(run, "observation")[0])
    check_transcript(agent.send("r", "Go on").messages)


def test_no_tool_starts_after_a_cancel(make, location):
    pay, effects = recorder()

    async def cancel_then_call(request):
        await asyncio.to_thread(Store(location).cancel, "r")
        return call("pay", amount=1)

    assert (make([cancel_then_call], pay, store=location).run("Go", run_id="r").status, effects) == ("cancelled", [])


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_cancelled_task_leaves_a_run_that_resumes(make, location, idempotent):
    attempts = []

    async def slow() -> str:
        attempts.append(1)
        await asyncio.sleep(120 if len(attempts) == 1 else 0)
        return "ok"

    agent = make(
        [[call("echo", text="kept"), call("slow")], "Fine"], echo, tool(slow, idempotent=idempotent), store=location
    )

    async def main():
        task = asyncio.create_task(agent.arun("Go", run_id="r"))
        while not (attempts and "kept" in said(agent.store.get("r"), "observation")):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [(run.status, run.active) for run in agent.store.runs()] == [("running", False)]
        return await agent.aresume("r")

    run = asyncio.run(main())
    assert (run.status, len(attempts)) == (("done", 2) if idempotent else ("paused", 1))


def test_one_of_many_threads_and_tasks_drives_a_run(make, location):
    pay, effects = recorder()
    agent = make(lambda request: "Done" if len(request.messages) > 1 else call("pay", amount=1), pay, store=location)

    def attempt(_):
        try:
            return agent.run("Go", run_id="threads").answer
        except RunBusy:
            return "Done"

    async def tasks():
        return await asyncio.gather(*(agent.arun("Go", run_id="tasks") for _ in range(8)), return_exceptions=True)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(attempt, range(8))) == {"Done"}
    assert all(isinstance(outcome, RunBusy) or outcome.answer == "Done" for outcome in asyncio.run(tasks()))
    assert effects == [1, 1]
