"""Huge results and compaction."""

import json

import pytest
from helpers import check_transcript, echo, guards, said
from loopback import Loopback, Raw, Say

from fsm_agent import Agent, Limits, ModelError
from fsm_agent.machine.facts import Compacted
from fsm_agent.models import ModelFailure
from fsm_agent.testing import call


def page(n: int, size: int = 1000) -> str:
    return f"page {n} ".ljust(size, ".")


def reading(pages, size=1000):
    numbers = iter(range(pages))

    def script(request):
        if not request.tools:
            return "SUMMARY of the pages"
        n = next(numbers, None)
        return "Read" if n is None else [call("page", n=n, size=size), call("page", n=-n - 1, size=size)]

    return script


def size_of(request):
    return len(request.system) // 4 + sum(message.tokens for message in request.messages)


def test_a_huge_result_is_an_excerpt_that_the_model_can_read_on_from(tmp_path):
    huge = "é" * 2_500_000 + "NEEDLE" + "x" * 2_500_000

    def dump() -> str:
        return huge

    with Loopback(
        Say(calls=[("dump", {})]), Say(calls=[("read_stored_result", {"result_id": 5, "find": "NEEDLE"})]), "Found"
    ) as server:
        agent = Agent("any", base_url=server.url, tools=[dump], store=tmp_path / "runs.db")
        run = agent.run("Go")
    first, second, third = (request.body for request in server.requests)
    assert [len(body["tools"]) for body in (first, second)] == [1, 2]
    assert len(json.dumps(second)) < 200_000 and "result_id=5" in second["messages"][-1]["content"]
    assert "NEEDLE" in third["messages"][-1]["content"] and "Excerpt" not in third["messages"][-1]["content"]
    assert said(agent.store.get(run.id), "observation")[0] == huge
    agent.store.close()
    assert (tmp_path / "runs.db").stat().st_size < 1.1 * len(huge.encode())


@pytest.mark.parametrize("compaction", ["trim", "summarize"])
def test_compaction_keeps_the_task_and_the_latest_exchange(make, compaction):
    agent = make(reading(30), page, limits=Limits(max_iterations=50, context_tokens=3000), compaction=compaction)
    run = agent.run("The task")
    assert run.answer == "Read" and len(said(run, "observation")) == 60
    assert 3 < guards(run).count("context_full") < 15
    turns = [request for request in agent.requests if request.tools]
    for n, request in enumerate(turns):
        check_transcript(request.messages)
        assert request.messages[0].content == "The task" and (n == 0 or request.messages[-2].content == page(n - 1))
    assert all(size_of(request) <= 3000 for request in agent.requests)
    assert ("SUMMARY" in turns[-1].messages[1].content) == (compaction == "summarize")
    assert agent.store.get(run.id).messages == run.messages
    agent.verify(run.id)


def test_in_a_conversation_the_latest_message_is_the_task_that_is_kept(make):
    agent = make(lambda request: "word " * 200, limits=Limits(context_tokens=1000))
    agent.run("Message 0", run_id="r")
    for n in range(1, 12):
        agent.send("r", f"Message {n}")
        assert agent.requests[-1].messages[-1].content == f"Message {n}" and size_of(agent.requests[-1]) <= 1000
        check_transcript(agent.requests[-1].messages)


def test_results_that_do_not_fit_become_shorter_excerpts(make):
    agent = make(reading(2, 15_000), page, limits=Limits(context_tokens=2000))
    assert agent.run("Go").answer == "Read"
    assert "Excerpt" in agent.requests[1].messages[-1].content and size_of(agent.requests[1]) <= 2000
    assert agent.requests[1].tools[-1].name == "read_stored_result"


def test_the_forced_answer_gets_room_too(make):
    agent = make([call("page", n=1, size=15_000), "Enough"], page, limits=Limits(1, context_tokens=2000))
    run = agent.run("Go")
    assert (run.answer, run.stop_reason) == ("Enough", "iteration_limit") and "needs_room" in guards(run)


def test_an_overflow_that_the_provider_reports_compacts_again():
    overflow = Raw({"error": {"code": "context_length_exceeded", "message": "too long"}}, 400)

    def script(seen):
        if len(json.dumps(seen.body)) > 6000:
            return overflow
        done = int(seen.body["messages"][-1]["content"].split()[1]) if len(seen.body["messages"]) > 2 else 0
        return "Read" if done == 12 else Say(calls=[("page", {"n": done + 1})])

    with Loopback(script) as server:
        run = Agent("any", base_url=server.url, tools=[page], store=":memory:", limits=Limits(20)).run("Go")
    assert run.answer == "Read" and sum(isinstance(step.fact, Compacted) for step in run.steps) >= 2


def test_a_run_that_cannot_shrink_pauses_and_resumes_with_more_room(make):
    with pytest.raises(ModelError, match="context_tokens is 500") as caught:
        make([], echo, limits=Limits(context_tokens=500)).run("word " * 1000)
    run = make(["Fine"], echo).resume(caught.value.run_id)
    assert run.answer == "Fine" and "cannot_shrink" in guards(run)


def test_a_provider_that_always_overflows_ends_in_a_pause(make):
    with pytest.raises(ModelError, match="too long"):
        make([call("page", n=1, size=9000), *[ModelFailure("too long", overflow=True)] * 50], page).run("Go")


def test_a_summary_that_fails_is_tried_again(make):
    script = [call("page", n=n) for n in range(4)] + [ModelFailure("busy", transient=True), "SUMMARY", "Read"]
    run = make(script, page, limits=Limits(context_tokens=1100, backoff=0), compaction="summarize").run("Go")
    assert run.answer == "Read" and ("Compact", "Recover") in [(step.source, step.dest) for step in run.steps]
