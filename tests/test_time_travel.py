"""Forks, `verify`, and stored runs as regression tests."""

import pytest
from helpers import by_position, check_transcript, echo, recorder, said

from fsm_agent import Agent, Diverged, Limits, Machine, Prompts, UsageError, tool
from fsm_agent.machine.facts import CallFinished, CallStarted
from fsm_agent.testing import ScriptedModel, assert_replays, call

SCRIPT = by_position(call("echo", text="a"), call("pay", amount=1), "Done")


def step_of(run, kind, which=-1):
    return [step.seq for step in run.steps if isinstance(step.fact, kind)][which]


@pytest.mark.parametrize("approval", [False, True])
def test_a_fork_at_any_step_never_redoes_a_side_effect_unasked(make, location, approval):
    pay, effects = recorder(approval=approval)
    agent = make(SCRIPT, tool(echo, idempotent=True), pay, store=location)
    original = agent.run("Go", run_id="r")
    if approval:
        agent.store.approve(original.pending[0].id)
        original = agent.resume("r")
    for at in range(1, original.seq + 1):
        fork = agent.fork("r", at=at)
        assert (fork.steps, fork.forked_from) == (original.steps[:at], ("r", at))
        fork = agent.resume(fork.id)
        assert fork.status == ("done" if at >= step_of(original, CallFinished) else "paused")
        assert all("started" in item.reason for item in fork.pending) and effects == [1]
    assert agent.store.get("r").steps == original.steps


def test_a_fork_of_a_fork_remembers_and_outlives_its_original(make, location):
    pay, effects = recorder()
    agent = make(SCRIPT, tool(echo, idempotent=True), pay, store=location)
    agent.run("Go", run_id="r")
    second = agent.fork(agent.fork("r", at=5).id, at=2)
    agent.store.delete("r")
    agent.store.approve(agent.resume(second.id).pending[0].id)
    assert (agent.resume(second.id).answer, effects) == ("Done", [1, 1])


def test_a_fork_with_a_message_closes_open_calls_first(make):
    agent = make(SCRIPT, echo, recorder()[0])
    original = agent.run("Go", run_id="r")
    for at in range(1, original.seq + 1):
        other = make(["Changed"])
        assert other.resume(other.fork("r", at=at, message="Instead").id).answer == "Changed"
        check_transcript(other.requests[0].messages)
        assert other.requests[0].messages[-1].content == "Instead"
    for at in (0, original.seq + 1, "3"):
        with pytest.raises(UsageError, match="steps 1 to"):
            agent.fork("r", at=at)


def test_a_fork_does_not_restart_a_sub_agent_unasked(make):
    pay, effects = recorder()
    child = Agent(ScriptedModel(by_position(call("pay", amount=1), "Paid")), tools=[pay])
    agent = make(by_position(call("helper", task="a"), "Done"), child.as_tool("helper", "Helps."))
    run = agent.run("Go")
    assert agent.resume(agent.fork(run.id, at=step_of(run, CallStarted)).id).status == "paused" and effects == [1]


def test_verify_names_the_first_step_that_would_differ(make):
    run = make(SCRIPT, echo, recorder()[0]).run("Go")
    make([]).verify(run.id)
    with pytest.raises(Diverged, match=r"step 7 .* ForceAnswer \(iteration_limit\)") as caught:
        make([], limits=Limits(max_iterations=1)).verify(run.id)
    assert caught.value.seq == 7
    with pytest.raises(Diverged, match="Nudge"):
        make([], machine=Machine.react().with_guard("CheckStop", "repeating", lambda run, limits: True)).verify(run.id)


@pytest.fixture
def today(make, tmp_path):
    """Records a run with a nudge, a failure, an approval and a sub-agent. Gives a check of a changed agent."""

    def build(models=((), ()), bound=5, child_instructions="", extra=(), description=None, **options):
        pay, effects = recorder(approval=lambda arguments: arguments["amount"] > bound, description=description)
        child = Agent(ScriptedModel(models[1]), instructions=child_instructions).as_tool("helper", "Helps.")
        return make(models[0], pay, echo, child, *extra, **options), effects

    script = ["", call("nope"), call("pay", amount=1), call("pay", amount=9), call("helper", task="a")]
    agent, _ = build(([*script, call("echo", text="x" * 500), "Done"], ["Helped"]))
    run = agent.run("Go")
    agent.store.approve(run.pending[0].id)
    assert said(agent.resume(run.id), "observation")[3] == "Helped"
    agent.store.export(run.id, tmp_path / "run.json")

    def check(**changes):
        changed, effects = build(**changes)
        assert_replays(changed, tmp_path / "run.json")
        return changed.requests, effects

    return check


def test_a_stored_run_replays_with_no_model_and_no_tool(today):
    assert today() == ([], [])


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"instructions": "Be brief."}, r"(?s)system prompt.*\+Be brief"),
        ({"description": "Pays."}, r"(?s)schema of the tool pay.*Pays"),
        ({"extra": [tool(echo, name="more")]}, r"(?s)list of tools.*\+more"),
        ({"prompts": Prompts(no_answer="Well?")}, "prompt of Nudge"),
        ({"prompts": Prompts(tool_failed="Oops")}, "prompt of Recover"),
        ({"prompts": Prompts(unknown_tool="Eh?")}, "call of nope"),
        ({"bound": 0}, r"(?s)call of pay.*\+It waits"),
        ({"bound": 100}, r"(?s)call of pay.*\+It runs"),
        ({"limits": Limits(max_iterations=2)}, "ForceAnswer"),
        ({"limits": Limits(tool_result_chars=100)}, "transcript"),
        ({"child_instructions": "New."}, "sub-agent helper"),
    ],
)
def test_a_stored_run_reports_the_first_difference(today, change, report):
    with pytest.raises(Diverged, match=report):
        today(**change)


def test_a_replay_sees_a_changed_text_protocol(make):
    agent = make(["Final Answer: Hi"], protocol="text")
    exported = agent.store.export(agent.run("Go").id)
    assert_replays(agent, exported)
    for changed in (make([]), make([], protocol="text", prompts=Prompts(text_protocol="Other."))):
        with pytest.raises(Diverged, match="text protocol"):
            assert_replays(changed, exported)
