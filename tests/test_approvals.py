"""The inbox. These run on both databases."""

import datetime
from itertools import count

import pydantic
import pytest
from helpers import by_position, check_transcript, echo, recorder, said

from fsm_agent import AgentChanged, AlreadyDecided, NotFound, Store, UsageError, tool
from fsm_agent.machine.facts import Resumed
from fsm_agent.testing import call
from fsm_agent.tools import ask_user


def test_each_decision_reaches_its_own_call(make, location):
    pay, effects = recorder(approval=True)
    script = by_position([call("pay", amount=n) for n in (1, 2, 3)], "Done")
    run = make(script, pay, store=location).run("Go", run_id="r")
    assert (run.status, run.answer, effects) == ("paused", None, [])

    inbox = Store(location)
    first, second, third = inbox.pending()
    assert run.pending == [first, second, third]
    assert (first.run_id, first.kind, first.tool, first.arguments) == ("r", "approval", "pay", {"amount": 1})
    inbox.approve(third.id, {"amount": 30})
    inbox.reject(second.id, "Too much")
    agent = make(script, pay, store=location)
    assert (agent.resume("r").pending, agent.resume("r").seq, effects) == ([first], run.seq, [])
    inbox.approve(first.id)

    run = agent.resume("r")
    assert (run.answer, sorted(effects), inbox.pending()) == ("Done", [1, 30], [])
    results = [message.content for message in run.messages if message.role == "tool"]
    assert results[0] == "paid 1" and "Too much" in results[1] and "person changed" in results[2] and "30" in results[2]
    assert run.trace[2] == {"type": "action", "tool": "pay", "args": {"amount": 30}, "edited": True}
    [resumed] = [step for step in inbox.get("r").steps if isinstance(step.fact, Resumed)]
    assert [decision.verdict for decision in resumed.fact.decisions] == ["approve", "reject", "approve"]
    assert all(run.created_at <= decision.at <= resumed.at for decision in resumed.fact.decisions)
    check_transcript(run.messages)


def test_an_item_gets_one_decision_and_a_bad_one_costs_nothing(make, location):
    agent = make([call("pay", amount=1)], recorder(approval=True)[0], store=location)
    [item] = agent.run("Go").pending
    for edit in ({"amount": "lots"}, {}, [1], {"amount": float("nan")}):
        with pytest.raises(UsageError):
            agent.store.approve(item.id, edit)
    with pytest.raises(NotFound):
        agent.store.approve("nothing")
    agent.store.reject(item.id, "No")
    for again in (agent.store.approve, agent.store.reject, lambda item_id: agent.store.resolve(item_id, "x")):
        with pytest.raises(AlreadyDecided, match="rejected"):
            again(item.id)


def test_an_approval_covers_one_call(make, location):
    pay, effects = recorder(approval=True)
    agent = make([call("pay", amount=1), call("pay", amount=1)], pay, store=location)
    run = agent.run("Go")
    agent.store.approve(run.pending[0].id)
    again = agent.resume(run.id)
    assert effects == [1] and again.pending[0].id != run.pending[0].id


def test_a_predicate_sees_checked_arguments_and_fails_safe(make):
    seen = []

    def large(arguments):
        seen.append(arguments)
        return 100 / arguments["amount"] < 1

    @tool(approval=large)
    def pay(amount: float, unit: str = "usd") -> str:
        return "paid"

    assert make([call("pay", amount="5"), "Done"], pay).run("Go").status == "done"
    assert seen == [{"amount": 5.0, "unit": "usd"}]
    assert make([call("pay", amount=500)], pay).run("Go").pending[0].arguments == {"amount": 500, "unit": "usd"}
    assert "ZeroDivisionError" in make([call("pay", amount=0)], pay).run("Go").pending[0].reason


def test_only_idempotent_calls_run_while_another_waits(make):
    (pay, paid), (mail, mailed), (look, looked) = (
        recorder(approval=True),
        recorder("mail"),
        recorder("look", idempotent=True),
    )
    agent = make([[call(name, amount=1) for name in ("mail", "pay", "look")], "Done"], pay, mail, look)
    run = agent.run("Go")
    assert (paid, mailed, looked) == ([], [], [1])
    agent.store.approve(run.pending[0].id)
    agent.resume(run.id)
    assert (paid, mailed, looked) == ([1], [1], [1])


def test_a_tool_can_ask_the_user(make, location):
    agent = make([call("ask_user", question="Which order?"), "Done"], ask_user, store=location)
    run = agent.run("Go")
    [item] = run.pending
    assert (item.kind, item.reason) == ("question", "Which order?")
    with pytest.raises(UsageError, match="resolve"):
        agent.store.approve(item.id)
    agent.store.resolve(item.id, "Number 42")
    assert said(agent.resume(run.id), "observation") == ["Number 42"]


def test_a_run_whose_tool_is_gone_opens_and_loses_nothing(make, location):
    pay, effects = recorder(approval=True)
    run = make([call("pay", amount=1)], pay, store=location).run("Go")
    changed = make(["Done"], echo, store=location)
    changed.store.approve(run.pending[0].id)
    with pytest.raises(AgentChanged, match="the tool pay"):
        changed.resume(run.id)
    assert changed.store.get(run.id).steps == run.steps
    changed.add_tool(pay)
    assert (changed.resume(run.id).answer, effects) == ("Done", [1])


@pytest.mark.parametrize("edit", [None, {"n": 2}])
def test_an_approved_call_gets_the_real_defaults_and_what_was_shown(make, edit):
    got, tickets = [], count()

    @tool(approval=True)
    def send(
        n: int,
        key: pydantic.SecretStr = pydantic.SecretStr("hunter2"),  # noqa: B008
        day=datetime.date(2027, 1, 2),
        ticket: int = pydantic.Field(default_factory=lambda: next(tickets)),
        limit: int = None,  # noqa: RUF013
    ) -> None:
        got.append((n, key.get_secret_value(), day, ticket, limit))

    agent = make([call("send", n=1), "Done"], send)
    [item] = agent.run("Go", run_id="r").pending
    agent.store.approve(item.id, edit and item.arguments | edit)
    agent.resume("r")
    assert got == [(2 if edit else 1, "hunter2", datetime.date(2027, 1, 2), item.arguments["ticket"], None)]
    assert "hunter2" not in str(agent.store.export("r"))


def test_forgetting_the_deps_does_not_use_up_an_approval(make):
    agent = make([call("pay"), "Done"], tool(lambda ctx: ctx.deps["reply"], name="pay", approval=True))
    agent.store.approve(agent.run("Go", run_id="r", deps={}).pending[0].id)
    with pytest.raises(UsageError, match="deps"):
        agent.resume("r")
    assert said(agent.resume("r", deps={"reply": "paid"}), "observation") == ["paid"]


def test_a_run_that_was_left_before_its_first_reply_still_needs_its_deps(make):
    agent = make([call("pay"), "Done"], tool(lambda ctx: ctx.deps["reply"], name="pay"))
    with agent.stream("Go", run_id="r", deps={}) as stream:
        next(iter(stream))
    with pytest.raises(UsageError, match="Pass deps="):
        agent.resume("r")
    assert said(agent.resume("r", deps={"reply": "paid"}), "observation") == ["paid"]


def test_a_submitted_run_needs_the_deps_that_it_was_driven_with(make):
    agent = make([call("pay"), "Done"], tool(lambda ctx: ctx.deps["reply"], name="pay", approval=True))
    agent.submit("Go", run_id="r")
    agent.store.approve(agent.resume("r", deps={}).pending[0].id)
    with pytest.raises(UsageError, match="Pass deps="):
        agent.resume("r")
    assert said(agent.resume("r", deps={"reply": "paid"}), "observation") == ["paid"]
