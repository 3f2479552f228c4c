import pytest
from helpers import by_position, recorder

from fsm_agent import Machine, ModelError, UsageError
from fsm_agent.models import ModelFailure
from fsm_agent.testing import call


def test_a_submitted_run_waits_and_is_driven_once(make, location):
    agent = make(lambda request: "Hi", store=location)
    assert agent.submit("Go", run_id="r") == agent.submit("Go", run_id="r") == "r"
    with pytest.raises(UsageError, match="another task"):
        agent.submit("Stop", run_id="r")
    assert (agent.store.get("r").status, agent.requests) == ("running", [])
    assert make([], store=location, name="another").resume_all() == []
    assert [run.answer for run in agent.resume_all()] == ["Hi"]
    assert agent.resume_all() == []


def test_a_submitted_message_is_one_turn_for_each_key(make, location):
    agent = make(["One", "Two"], store=location)
    agent.run("Go", run_id="r")
    agent.submit_send("r", "More", key="k")
    agent.submit_send("r", "More", key="k")
    with pytest.raises(UsageError, match="middle of a turn"):
        agent.submit_send("r", "Yet more")
    assert [run.answer for run in agent.resume_all()] == ["Two"]


def test_a_paused_run_is_resumed_once_all_its_decisions_are_in(make, location):
    pay, effects = recorder(approval=True)
    agent = make(by_position([call("pay", amount=1), call("pay", amount=2)], "Paid"), pay, store=location)
    first, second = agent.run("Go").pending
    agent.store.approve(first.id)
    assert agent.resume_all() == []
    agent.store.reject(second.id)
    assert ([run.answer for run in agent.resume_all()], effects) == (["Paid"], [1])


def test_a_run_that_a_fault_paused_is_left_for_a_person(make, location):
    agent = make([ModelFailure("no such model")], store=location)
    with pytest.raises(ModelError):
        agent.run("Go")
    assert agent.resume_all() == []


def test_one_run_that_fails_keeps_no_other_from_going_on(make, location, caplog):
    def picky(run, limits):
        return {"good": True}[run.task]

    machine = (
        Machine.react()
        .with_state("Review", lambda run: None)
        .reroute("CheckStop", "completed", to="Review")
        .with_transition("Review", "Done", when=picky)
        .with_transition("Review", "Nudge")
    )
    agent = make(lambda request: "Hi", store=location, machine=machine)
    for task in ("bad", "good"):
        agent.submit(task, run_id=task)
    assert [run.id for run in agent.resume_all(concurrency=1) if run.status == "done"] == ["good"]
    assert "'bad'" in caplog.text
