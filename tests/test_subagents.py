"""Agents as tools."""

import asyncio

import pytest
from helpers import by_position, recorder, said

from fsm_agent import Agent, AgentChanged, Diverged, Limits, Machine, ModelError, RunHalted, Usage, UsageError, tool
from fsm_agent.machine.facts import Reply
from fsm_agent.models import ModelFailure
from fsm_agent.testing import ScriptedModel, assert_replays, call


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


def test_an_unknown_outcome_holds_for_the_next_sub_agent_too(make):
    paid = []

    def pay(amount: int) -> None:
        paid.append(amount)
        raise TimeoutError

    child = helper(by_position(call("pay", amount=1), "It timed out."), pay)
    agent = make([call("helper", task="Pay"), call("helper", task="Pay, please")], child)
    run = agent.run("Go")
    assert ([(item.kind, item.tool) for item in run.pending], paid) == ([("interrupted", "pay")], [1])


def test_a_fork_knows_what_the_originals_sub_agents_did(make):
    pay, effects = recorder()
    child = helper(by_position(call("pay", amount=1), "Paid"), pay)
    agent = make([call("helper", task="Pay"), "Done", call("helper", task="Pay, in other words")], child)
    fork = agent.resume(agent.fork(agent.run("Go").id, at=2).id)
    assert ([item.tool for item in fork.pending], effects) == (["pay"], [1])


def test_an_approved_sub_agent_is_resumed_after_a_crash(make):
    pay, effects = recorder()
    child = Agent(ScriptedModel([call("pay", amount=1), KeyboardInterrupt(), "Paid"]), tools=[pay])
    agent = make([call("helper", task="Pay"), "Done"], child.as_tool("helper", "Helps.", approval=True))
    agent.store.approve(agent.run("Go", run_id="r").pending[0].id)
    with pytest.raises(KeyboardInterrupt):
        agent.resume("r")
    assert (agent.resume("r").answer, effects) == ("Done", [1])


def test_a_sub_agent_spends_no_more_than_its_parent_has_left(make):
    pay, effects = recorder()
    child = helper(lambda request: Reply("", (call("pay", amount=len(effects)),), Usage(200, 0)), pay)
    script = [Reply("", (call("helper", task="Pay"),), Usage(10, 0)), "Done"]
    agent = make(script, child, limits=Limits(token_budget=500))
    run = agent.run("Go")
    assert (run.stop_reason, effects) == ("token_budget", [0, 1, 2])
    assert_replays(agent, agent.store.export(run.id))


def test_a_fault_in_a_sub_agent_pauses_the_parent_once_its_other_calls_have_ended(make):
    async def mail() -> str:
        await asyncio.sleep(0.05)
        return "sent"

    broken = Machine.react().with_transition("Think", "Nudge", when=lambda run, limits: 1 / 0)
    child = Agent(ScriptedModel(["Hi"]), machine=broken).as_tool("helper", "Helps.")
    with pytest.raises(RunHalted, match="ZeroDivision"):
        make([[call("helper", task="a"), call("mail")]], child, mail).run("Go", run_id="r")
    assert said(make(["Done"], helper(["Hi"]), mail).resume("r"), "observation") == ["Hi", "sent"]


def test_a_sub_agent_whose_tool_is_gone_changes_nothing(make):
    run = make([call("helper", task="a")], helper([call("pay", amount=1)], recorder(approval=True)[0])).run("Go")
    changed = make([], helper([]))
    changed.store.approve(run.pending[0].id)
    with pytest.raises(AgentChanged, match="the tool pay in the sub-agent helper"):
        changed.resume(run.id)
    assert changed.store.get(run.id).steps == run.steps


def test_parallel_sub_agents_share_the_budget(make):
    def spending(request):
        return Reply("", (call("note", n=len(request.messages)),), Usage(100, 0))

    calls = tuple(call("helper", task=f"Part {n}") for n in range(4))
    script = [Reply("", calls, Usage(200, 0)), Reply("Done", usage=Usage(1, 0))]
    agent = make(script, helper(spending, tool(lambda n: n, name="note")), limits=Limits(token_budget=1000))
    run = agent.run("Go")
    assert run.usage.total_tokens == 200 + 4 * (200 + 100) + 1  # Each has a share, and then its forced answer.
    assert all("did not finish (token_budget)" in result for result in said(run, "observation"))
    assert_replays(agent, agent.store.export(run.id))


def test_a_replay_compares_a_sub_agent_that_is_paused(make):
    agent = make([call("helper", task="a")], helper([call("pay", amount=1)], recorder(approval=True)[0]))
    run = agent.run("Go")
    assert_replays(agent, agent.store.export(run.id))
    with pytest.raises(Diverged, match="In the sub-agent helper"):
        assert_replays(make([], helper([], recorder()[0])), agent.store.export(run.id))
