"""One core under the sync, async and streaming methods."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import by_position, echo, path, recorder, said
from loopback import Loopback, Say

from fsm_agent import Agent, CallDelta, Limits, ModelError, Retracted, Step, TextDelta, tool
from fsm_agent.models import ModelFailure
from fsm_agent.testing import call

PAYING = by_position(["I pay.", call("pay", amount=1)], ["Once more.", call("pay", amount=2)], "All paid.")


def test_the_sync_methods_work_inside_a_running_loop_and_inside_a_tool(make):
    innermost = make(lambda request: "inner")
    inner = make([call("ask"), "inner"], tool(lambda: innermost.run("Go").answer, name="ask"))

    async def nested() -> str:
        return inner.run("Go").answer

    async def cell():
        return make([call("nested"), "outer"], nested).run("Go")

    assert said(asyncio.run(cell()), "observation") == ["inner"]


def test_many_threads_share_one_agent(make):
    agent = make(
        lambda r: r.messages[-1].content if len(r.messages) > 1 else call("echo", text=r.messages[0].content), echo
    )
    tasks = [f"task {n}" for n in range(64)]
    with ThreadPoolExecutor(16) as pool:
        assert [run.answer for run in pool.map(agent.run, tasks)] == tasks


@pytest.mark.parametrize("calls", [1, 2])
def test_a_keyboard_interrupt_in_a_tool_reaches_the_caller_and_the_run_resumes(make, calls):
    def stop() -> None:
        raise KeyboardInterrupt

    agent = make([[call("stop")] * calls], stop)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go", run_id="r")
    assert [item.kind for item in agent.resume("r").pending] == ["interrupted"] * calls


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_agent_made_before_a_fork_works_on_both_sides(make):
    agent = make(lambda request: "Fine")
    agent.run("Go", run_id="before")
    child = multiprocessing.get_context("fork").Process(target=agent.run, args=["Go"], kwargs={"run_id": "child"})
    child.start()
    child.join(60)
    agent.run("Go", run_id="after")
    assert [(run.id, run.answer) for run in agent.store.runs()] == [
        (name, "Fine") for name in ("after", "child", "before")
    ]


async def collect(stream):
    return [event async for event in stream]


@pytest.mark.parametrize("sync", [True, False])
def test_a_stream_gives_the_same_run(make, sync):
    agent = make(PAYING, recorder()[0])
    stream = agent.stream("Go") if sync else agent.astream("Go")
    events = list(stream) if sync else asyncio.run(collect(stream))
    plain = agent.run("Go")
    assert (stream.run.trace, stream.run.usage, path(stream.run)) == (plain.trace, plain.usage, path(plain))
    assert [event for event in events if isinstance(event, Step)] == stream.run.steps
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "I pay.Once more.All paid."
    assert [event.tool for event in events if isinstance(event, CallDelta)] == ["pay", "pay"]


@pytest.mark.parametrize("sync", [True, False])
def test_a_reader_may_stop_at_any_event(make, sync):
    total = len(list(make(PAYING, recorder()[0]).stream("Go")))

    async def stop_async(agent, at):
        async for _ in agent.astream("Go", run_id=f"r{at}"):
            if not (at := at - 1):
                break

    async def stop_then_resume(agent, at):
        await stop_async(agent, at)
        return await agent.aresume(f"r{at}")

    for at in range(1, total + 1):
        pay, effects = recorder()
        agent = make(PAYING, pay)
        if sync:
            for number, _ in enumerate(agent.stream("Go", run_id=f"r{at}"), 1):
                if number == at:
                    break
            assert at > 5 or effects == []
            run = agent.resume(f"r{at}")
        else:
            run = asyncio.run(stop_then_resume(agent, at))
        assert (run.answer, effects) == ("All paid.", [1, 2])


def test_closing_a_stream_breaks_off_a_slow_model_call(make):
    async def slow(request):
        await asyncio.sleep(120)

    agent = make([slow, "Fine"])
    with agent.stream("Go") as stream:
        next(stream)
    assert (stream.run.status, stream.run.active) == ("running", False)


def test_a_reply_that_breaks_off_is_retracted_and_never_acted_on():
    pay, effects = recorder()
    with Loopback(Say("Paying now", [("pay", {"amount": 1})], events=-3), "Nothing to pay.") as server:
        stream = Agent("any", base_url=server.url, tools=[pay], store=":memory:", limits=Limits(backoff=0)).stream("Go")
        text = ""
        for event in stream:
            text = "" if isinstance(event, Retracted) else text + getattr(event, "text", "")
    assert (text, stream.run.answer, effects, stream.run.usage.input_tokens) == ("Nothing to pay.",) * 2 + ([], 10)


def test_send_and_resume_stream_too(make):
    agent = make([ModelFailure("down"), "One", "Two"], tool(echo))
    with pytest.raises(ModelError):
        list(agent.stream("Go", run_id="r"))
    assert TextDelta("One") in list(agent.stream_resume("r"))
    assert TextDelta("Two") in asyncio.run(collect(agent.astream_send("r", "More")))
