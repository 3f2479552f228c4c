"""Agents as tools."""

import asyncio

import pytest
from helpers import by_position, recorder, said

from fsm_agent import Agent, Limits, ModelError, Usage, UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.models import ModelFailure
from fsm_agent.testing import ScriptedModel, call


def helper(script, *tools):
    return Agent(ScriptedModel(script), tools=tools).as_tool("helper", "Helps.")


def test_sub_agents_run_side_by_side_as_linked_runs_and_their_tokens_count(make, location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrived = []

    async def child(request):
        arrived.append(1)
        while len(arrived) < 2:
            await asyncio.sleep(0.01)
        return Reply(request.messages[0].content.upper(), usage=Usage(500, 100))

    script = [
        Reply("", (call("helper", task="a"), call("helper", task="b")), Usage(10, 1)),
        Reply("Ok", usage=Usage(10, 1)),
    ]
    agent = make(script, helper(child), limits=Limits(token_budget=1000), store=location)
    run = agent.run("Go")
    assert (said(run, "observation"), run.usage, run.stop_reason) == (["A", "B"], Usage(1020, 202), "token_budget")
    assert sorted(child.answer for child in agent.store.runs(parent=run.id)) == ["A", "B"]
    assert not (tmp_path / ".fsm_agent").exists()


def test_an_approval_inside_a_sub_agent_surfaces_and_survives_a_restart(make, location):
    pay, effects = recorder(approval=True)

    def build():
        inner = helper(
            by_position(Reply("", (call("pay", amount=7),), Usage(100, 0)), Reply("Paid", usage=Usage(100, 0))), pay
        )
        middle = helper(
            by_position(Reply("", (call("helper", task="b"),), Usage(10, 0)), Reply("Ok", usage=Usage(10, 0))), inner
        )
        script = by_position(Reply("", (call("helper", task="a"),), Usage(1, 0)), Reply("Done", usage=Usage(1, 0)))
        return make(script, middle, store=location)

    run = build().run("Go", run_id="r")
    agent = build()
    [item] = agent.store.pending()
    assert (run.pending, item.run_id, item.tool, run.usage) == ([item], "r", "pay", Usage(111, 0))
    assert agent.store.get(item.origin).pending == [item]
    agent.store.approve(item.id)
    with pytest.raises(UsageError, match="'r'"):
        agent.resume(item.origin)
    run = agent.resume("r")
    assert (run.answer, effects, run.usage, len(agent.store.runs())) == ("Done", [7], Usage(222, 0), 3)


def test_a_cancel_reaches_the_sub_agents(make, location):
    agent = make(
        [call("helper", task="a")], helper([call("pay", amount=1)], recorder(approval=True)[0]), store=location
    )
    run = agent.run("Go")
    agent.store.cancel(run.id)
    assert [each.status for each in agent.store.runs()] == ["cancelled"] * 2 and agent.store.pending() == []
    assert agent.store.get(run.id).usage == run.usage
    agent.store.delete(run.id)
    assert agent.store.runs() == []


def test_a_sub_agents_model_failure_pauses_the_parent_and_is_resumed(make):
    pay, effects = recorder()
    agent = make([call("helper", task="a"), "Done"], helper([call("pay", amount=1), ModelFailure("down"), "Paid"], pay))
    with pytest.raises(ModelError, match=r"helper.*down") as caught:
        agent.run("Go", run_id="r")
    assert (caught.value.run_id, said(agent.resume("r"), "observation"), effects) == ("r", ["Paid"], [1])


def test_an_agent_that_calls_itself_is_stopped(make):
    agent = make(by_position(call("again", task="deeper"), "Done"))
    agent.add_tool(agent.as_tool("again", "Recurses."))
    assert agent.run("Go").answer == "Done" and len(agent.store.runs()) == 9
    assert "again" in agent.architecture().dot
