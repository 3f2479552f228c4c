"""Users' states, rows and guards, and the checks of a table."""

import pytest
from helpers import check_transcript, echo, guards, path, recorder, said

from fsm_agent import (
    AgentChanged,
    AgentError,
    AskModel,
    AskUser,
    InvalidMachine,
    Limits,
    Machine,
    ModelError,
    StateError,
    Tell,
)
from fsm_agent.models import ModelFailure
from fsm_agent.testing import call

REACT = Machine.react()


def passed(run, limits):
    return run.notes["Review"] == "pass"


def reviewed(review, **options):
    return (
        REACT.with_state("Review", review, **options)
        .reroute("CheckStop", "completed", to="Review")
        .with_transition("Review", "Done", when=passed)
        .with_transition("Review", "Nudge")
    )


def test_a_users_state_is_journaled_replayed_and_verified(make):
    async def review(run):
        return "pass" if run.answer == "Better" else "Too short."

    agent = make(["Bad", "Better"], machine=reviewed(review))
    run = agent.store.get(agent.run("Go").id)
    assert (run.answer, run.stop_reason, run.notes) == ("Better", "completed", {"Review": "pass"})
    assert "Too short." in agent.requests[1].messages[-1].content
    assert (said(run, "thought"), said(run, "answer")) == (["Bad"], ["Better"])
    assert [snapshot.state for snapshot in run.replay()].count("Review") == 2 and "Review" in run.diagram().dot
    agent.verify(run.id)
    assert "Review" not in REACT.names


def test_a_review_that_never_passes_ends_in_force_answer(make):
    run = make(lambda request: "Bad", machine=reviewed(lambda run: "no"), limits=Limits(3)).run("Go")
    assert (run.stop_reason, path(run).count("Review"), path(run)[-2:]) == (
        "iteration_limit",
        3,
        ["ForceAnswer", "Done"],
    )


def test_max_visits_bounds_a_cycle_of_its_own(make):
    machine = reviewed(lambda run: "no", max_visits=2).reroute("Review", to="Review")
    run = make(["Bad", "Forced"], machine=machine).run("Go")
    assert (path(run).count("Review"), guards(run)[-1], run.answer) == (2, "max_visits", "Forced")


def test_a_cycle_through_observe_that_never_asks_the_model_ends(make):
    machine = (
        REACT.with_state("Idle", lambda run: None).reroute("Observe", to="Idle").with_transition("Idle", "Observe")
    )
    assert make(["Forced"], machine=machine).run("Go").stop_reason == "iteration_limit"


def test_a_state_can_call_the_model_and_is_not_rerun_when_that_fails(make):
    ran = []
    machine = (
        REACT.with_state("Plan", lambda run: ran.append(1) or AskModel("Plan it.", share=True))
        .with_transition("Observe", "Plan", when=lambda run, limits: "Plan" not in run.notes)
        .with_transition("Plan", "Think")
    )
    agent = make([ModelFailure("busy", transient=True), ModelFailure("down"), "1. Answer", "Fine"], machine=machine)
    with pytest.raises(ModelError):
        agent.run("Go", run_id="r")
    run = agent.resume("r")
    assert (run.answer, run.notes, ran) == ("Fine", {"Plan": "1. Answer"}, [1])
    assert [message.content for message in agent.requests[-1].messages] == ["Go", "Plan:\n1. Answer"]
    agent.verify("r")


def test_a_state_can_pause_for_a_person(make):
    agent = make(["Draft"], machine=reviewed(lambda run: AskUser(f"Send {run.answer}?")))
    [item] = agent.run("Go", run_id="r").pending
    assert (item.kind, item.tool, item.reason) == ("question", "Review", "Send Draft?")
    agent.store.resolve(item.id, "pass")
    with pytest.raises(AgentChanged, match="the state Review"):
        make([]).resume("r")
    assert agent.resume("r").answer == "Draft"


@pytest.mark.parametrize("then", ["Act", "Nudge"])
@pytest.mark.parametrize("result", [Tell("Careful."), AskModel("Is that safe?", share=True)])
def test_a_state_between_think_and_act_keeps_the_transcript_valid(make, then, result):
    pay, effects = recorder()
    machine = (
        REACT.with_state("Screen", lambda run: result)
        .with_transition("Think", "Screen", when=lambda run, limits: run.calls)
        .with_transition("Screen", then)
    )
    agent = make([call("pay", amount=1), "Fine", "Fine"], pay, machine=machine)
    assert agent.run("Go").answer == "Fine" and effects == [1] * (then == "Act")
    for request in agent.requests:
        check_transcript(request.messages)


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_state_has_the_crash_rule_of_a_tool(make, idempotent, error):
    seen = []

    def review(run, ctx):
        seen.append((ctx.deps, ctx.call_key))
        if len(seen) == 1:
            raise error("boom")
        return "pass"

    agent = make(["Fine"], machine=reviewed(review, idempotent=idempotent))
    with pytest.raises(StateError if error is ValueError else error):
        agent.run("Go", run_id="r", deps="d")
    if not idempotent:
        [item] = agent.resume("r").pending
        assert (item.kind, item.tool, len(seen)) == ("interrupted", "Review", 1)
        agent.store.approve(item.id)
    assert agent.resume("r", deps="d").answer == "Fine" and seen[0] == seen[1]


def test_a_fork_does_not_redo_a_state_unasked(make):
    ran = []
    agent = make(lambda request: "Fine", machine=reviewed(lambda run: ran.append(1) or "pass"))
    run = agent.run("Go")
    assert {agent.resume(agent.fork(run.id, at=at).id).status for at in range(1, run.seq)} == {"paused"} and ran == [1]


def test_a_stop_condition_of_ones_own_is_the_stop_reason(make):
    def enough(run, limits):
        return run.iteration == 2

    machine = REACT.with_transition("CheckStop", "ForceAnswer", when=enough)
    run = make([call("echo", text="a"), call("echo", text="b"), "Forced"], echo, machine=machine).run("Go")
    assert (run.stop_reason, run.answer) == ("enough", "Forced")


def test_a_guard_that_raises_is_named_and_loses_nothing(make):
    pay, effects = recorder()
    machine = REACT.with_transition("CheckStop", "Nudge", when=lambda run, limits: 1 / 0, name="broken")
    with pytest.raises(AgentError, match="broken of CheckStop"):
        make([call("pay", amount=1)], pay, machine=machine).run("Go", run_id="r")
    assert (make(["Fine"], pay).resume("r").answer, effects) == ("Fine", [1])


def always(run, limits):
    return True


WITH_A = REACT.with_state("A", print)
INTO_A = WITH_A.reroute("CheckStop", "completed", to="A")


@pytest.mark.parametrize(
    ("machine", "complaint"),
    [
        (REACT.reroute("CheckStop", "completed", to="Reveiw"), "unknown state Reveiw"),
        (WITH_A.with_transition("A", "Done"), "No path leads to A"),
        (INTO_A.with_transition("A", "Done", when=always), 'A has no "otherwise"'),
        (INTO_A.with_transition("A", "A"), "Done cannot be reached from A"),
        (INTO_A.with_transition("A", "Done", when=always).with_transition("A", "Think"), "cycle .*A"),
        (REACT.reroute("Nudge", to="Think"), "cycle .*Nudge"),
        (WITH_A.reroute("ForceAnswer", to="A").with_transition("A", "Done"), "ForceAnswer"),
        (REACT.with_guard("Observe", "must_answer", always), "Observe"),
        (REACT.with_transition("Act", "Done", when=always, before="needs_decision"), "Act"),
        (REACT.with_transition("CheckStop", "Paused", when=always), "CheckStop"),
    ],
)
def test_a_table_that_could_hang_or_loop_is_refused(make, machine, complaint):
    with pytest.raises(InvalidMachine, match=complaint):
        make([], machine=machine)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: REACT.reroute("CheckStop", "complete", to="Done"),
        lambda: REACT.with_state("Think", print),
        lambda: REACT.with_state("A", lambda: None),
        lambda: REACT.with_transition("CheckStop", "Done", when=lambda run: True),
        lambda: REACT.with_state("A", print, max_visits=0),
        lambda: REACT.with_transition("Nudge", "Done"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(mistake):
    with pytest.raises(InvalidMachine):
        mistake()


def test_the_reason_for_a_rejection_reaches_the_model_and_another_table_leaves_the_run_alone(make):
    agent = make(["Rude", "Polite"], machine=reviewed(lambda run: AskUser("Send?")))
    agent.store.reject(agent.run("Go").pending[0].id, "Apologise first")
    assert make([]).resume_all() == []
    agent.resume_all()
    assert "Apologise first" in agent.requests[1].messages[-2].content
