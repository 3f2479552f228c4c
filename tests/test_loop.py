"""The rows of the table, taken through the public interface."""

import json
from dataclasses import dataclass
from itertools import count, cycle

import attrs
import pydantic
import pytest
from helpers import check_transcript, echo, guards, path, said
from loopback import Loopback, Raw, Say

from fsm_agent import Agent, Image, Limits, ModelError, NoOutput, Prompts, Store, Usage, UsageError, tool
from fsm_agent.machine.facts import BackedOff, ModelFailed, Reply
from fsm_agent.machine.messages import ToolCall
from fsm_agent.models import ModelFailure
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.tools import calculator

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def test_a_task_of_several_steps_is_stored_and_replayed(tmp_path, capsys):
    script = [
        Say("First the sum.", [("calculator", {"expression": "19 + 23"})]),
        Say("Now double it.", [("calculator", {"expression": "42 * 2"})]),
        "That is all. FINAL ANSWER: 84",
    ]
    with Loopback(*script) as server:
        run = Agent("any", base_url=server.url, tools=[calculator], store=tmp_path / "runs.db").run("Go", run_id="r")
    assert (run.status, run.answer, run.output, run.stop_reason) == ("done", "84", "84", "completed")
    assert run.usage == Usage(30, 15)
    assert run.trace == [
        {"type": "thought", "content": "First the sum."},
        {"type": "action", "tool": "calculator", "args": {"expression": "19 + 23"}},
        {"type": "observation", "content": "42"},
        {"type": "thought", "content": "Now double it."},
        {"type": "action", "tool": "calculator", "args": {"expression": "42 * 2"}},
        {"type": "observation", "content": "84"},
        {"type": "thought", "content": "That is all."},
        {"type": "answer", "content": "84"},
    ]
    lap = ["Observe", "Think", "Act", "Act", "Act", "CheckStop"]
    assert path(run) == [*lap, *lap, "Observe", "Think", "Act", "CheckStop", "Done"]
    stored = Store(tmp_path / "runs.db").get("r")
    assert (stored.steps, stored.trace, stored.usage) == (run.steps, run.trace, run.usage)
    snapshots = stored.replay()
    assert [snapshot.state for snapshot in snapshots] == path(run)
    assert [(s.iteration, len(s.messages), s.usage.input_tokens) for s in snapshots[1:5]] == [
        (0, 1, 0), (1, 2, 10), (1, 2, 10), (1, 3, 10)
    ]  # fmt: skip
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Thought: easy.\nFINAL ANSWER: 4", "4"),
        ("**Final Answer:** 4", "4"),
        ("Thought: easy.\nAnswer: 4", "4"),
        ("FINAL ANSWER: **4**", "**4**"),
        ('It looks for "FINAL ANSWER:" here.', 'It looks for "FINAL ANSWER:" here.'),
        ("Use:\n```\nFinal Answer: x\n```", "Use:\n```\nFinal Answer: x\n```"),
        ("The jury's final answer: guilty.", "The jury's final answer: guilty."),
        ('{"note": "FINAL ANSWER: no"}', '{"note": "FINAL ANSWER: no"}'),
    ],
)
def test_the_answer_is_cut_from_its_label(make, text, answer):
    assert make([text]).run("Go").answer == answer


@pytest.mark.parametrize(
    "reply", ["", " \n", "Thought: I wonder.", "FINAL ANSWER:", Reply("The capital of Fra", finish="length")]
)
def test_a_reply_that_is_no_answer_is_nudged(make, reply):
    agent = make([reply, "Paris"])
    run = agent.run("Go")
    assert (run.answer, guards(run)) == ("Paris", ["no_answer", "completed"])
    assert "whole" in agent.requests[1].messages[-1].content
    assert said(run, "answer") == ["Paris"]
    check_transcript(agent.requests[1].messages)


def test_a_reply_that_answers_and_calls_runs_the_call(make):
    run = make([["FINAL ANSWER: a guess", call("echo", text="fact")], "fact"], echo).run("Go")
    assert (run.answer, said(run, "observation")) == ("fact", ["fact"])


def test_a_refusal_is_the_answer(make):
    run = make([Reply("I cannot help.", finish="refusal")]).run("Go")
    assert (run.answer, run.stop_reason) == ("I cannot help.", "refused")
    with pytest.raises(NoOutput):
        _ = run.output


def test_a_failed_tool_leads_through_recover(make):
    agent = make([call("calculator", expression="1/0"), call("calculator", expression="1/2"), "0.5"], calculator)
    run = agent.run("Go")
    assert run.answer == "0.5" and "tool_failed" in guards(run) and "Recover" in path(run)
    result, advice = agent.requests[1].messages[-2:]
    assert result.failed and "zero" in result.content and "pretend" in advice.content


def forever(*lines):
    lines = cycle(lines)
    return lambda request: next(lines) if request.allow_calls else "My best guess."


def test_a_model_that_repeats_itself_is_nudged_at_three_and_answered_by_five(make):
    def add(a: int, b: float) -> float:
        return a + b

    spellings = ['{"a": 1, "b": 2}', '{"b":2.0,"a":1}', '```json\n{ "a" : 1, "b" : 2 }\n```']
    agent = make(forever(*(ToolCall("", "add", text) for text in spellings)), add)
    run = agent.run("Go")
    assert (run.stop_reason, len(said(run, "observation"))) == ("stuck", 5)
    assert ["different approach" in r.messages[-1].content for r in agent.requests] == [0, 0, 0, 1, 0, 0]
    assert run.trace[-1] == {"type": "forced_answer", "content": "My best guess."}


def test_a_short_cycle_counts_as_repeating(make):
    run = make(forever(call("echo", text="a"), call("echo", text="b")), echo).run("Go")
    assert (run.stop_reason, len(said(run, "observation")), guards(run).count("repeating")) == ("stuck", 8, 1)


def test_a_wide_reply_that_comes_again_counts_as_repeating(make):
    run = make(forever([call("echo", text=str(n)) for n in range(7)]), echo).run("Go")
    assert (run.stop_reason, len(said(run, "observation"))) == ("stuck", 28)


def test_results_that_change_get_one_nudge_and_no_stop(make):
    ticks = count()
    run = make([call("clock")] * 8 + ["Late"], tool(lambda: next(ticks), name="clock")).run("Go")
    assert (run.stop_reason, guards(run).count("repeating")) == ("completed", 1)


def test_a_polling_tool_is_exempt(make):
    run = make([call("echo", text="a")] * 8 + ["Done"], tool(echo, polling=True)).run("Go")
    assert run.stop_reason == "completed" and "Nudge" not in path(run)


def test_the_iteration_limit_counts_nudged_replies_too(make):
    agent = make([call("echo", text="a"), "", "", "Enough"], echo, limits=Limits(max_iterations=3))
    run = agent.run("Go")
    assert (run.stop_reason, run.answer) == ("iteration_limit", "Enough")
    assert [request.allow_calls for request in agent.requests] == [True, True, True, False]


def test_the_token_budget_uses_the_providers_count_or_else_an_estimate(make):
    counted = [Reply("", (call("echo", text=str(n)),), Usage(400, 100)) for n in range(2)]
    run = make([*counted, "Enough"], echo, limits=Limits(token_budget=1000)).run("Go")
    assert (run.stop_reason, len(said(run, "observation"))) == ("token_budget", 2)
    run = make([call("echo", text="a"), "Enough"], echo, limits=Limits(token_budget=1000)).run("word " * 800)
    assert run.stop_reason == "token_budget" and 2000 < run.usage.input_tokens < 2600


def test_force_answer_runs_no_tool_and_admits_to_having_no_answer(make):
    agent = make(lambda request: call("echo", text="a"), echo, limits=Limits(max_iterations=1))
    run = agent.run("Go")
    assert len(said(run, "observation")) == 1 and "No answer was reached" in run.answer
    with pytest.raises(NoOutput, match="iteration_limit"):
        _ = run.output
    check_transcript(run.messages)


def test_the_reason_for_forcing_outlives_failures_and_resumes(make):
    script = [call("echo", text="a")] * 5 + [ModelFailure("down"), "At last"]
    agent = make(script, echo)
    with pytest.raises(ModelError) as caught:
        agent.run("Go")
    run = agent.resume(caught.value.run_id)
    assert (run.answer, run.stop_reason, guards(run)[-1]) == ("At last", "stuck", "must_answer")


def test_transient_failures_use_no_iteration_and_are_in_the_journal(make):
    busy = ModelFailure("busy", transient=True)
    run = make([busy, busy, call("echo", text="a"), busy, busy, "Fine"], echo, limits=Limits(2, backoff=0)).run("Go")
    assert (run.answer, run.stop_reason) == ("Fine", "completed")
    assert [step.fact.error for step in run.steps if isinstance(step.fact, ModelFailed)] == ["busy"] * 4


def test_the_next_model_takes_over_after_three_failures_or_one_for_good(tmp_path):
    flaky = ScriptedModel(lambda request: ConnectionError("reset"), name="flaky")
    locked = ScriptedModel(lambda request: ModelFailure("bad key"), name="locked")
    models = [flaky, locked, ScriptedModel(["Fine"], name="spare")]
    run = Agent(models, store=":memory:", limits=Limits(backoff=0)).run("Go")
    assert (run.answer, len(flaky.requests), len(locked.requests)) == ("Fine", 3, 1)
    assert [s.fact.model for s in run.steps if isinstance(s.fact, BackedOff)] == ["flaky", "flaky", "locked", "spare"]


def test_retry_after_is_obeyed_and_a_refusal_keeps_the_run(tmp_path):
    script = [
        Raw({"error": {"message": "slow"}}, 429, {"retry-after-ms": "30"}),
        Raw({"error": {"message": "no"}}, 401),
    ]
    with Loopback(*script, "Fine") as server:
        agent = Agent("any", base_url=server.url, store=tmp_path / "runs.db")
        with pytest.raises(ModelError, match="no"):
            agent.run("Go", run_id="r")
        paused = agent.store.get("r")
        assert (paused.status, paused.pending, guards(paused)[-1]) == ("paused", [], "gave_up")
        assert [step.fact.seconds for step in paused.steps if isinstance(step.fact, BackedOff)] == [0.03]
        assert agent.resume("r").answer == "Fine"


def test_instructions_add_to_the_prompts_and_prompts_can_be_replaced(make):
    agent = make(["", "Hi"], instructions="Be {kind}.", prompts=Prompts(system="Mine.", no_answer="Well, $5?"))
    agent.run("Go")
    assert (agent.requests[1].system, agent.requests[1].messages[-1].content) == ("Mine.\n\nBe {kind}.", "Well, $5?")


@dataclass
class Plain:
    city: str
    people: int


@attrs.frozen
class Frozen:
    city: str
    people: int


class Validated(pydantic.BaseModel):
    city: str
    people: int


@pytest.mark.parametrize("kind", [Plain, Frozen, Validated])
def test_a_wrong_typed_answer_is_nudged_with_the_reason(make, kind):
    right = {"city": "Oslo", "people": 7}
    agent = make(
        ["Oslo", '{"city": "Oslo", "people": "many"}', f"Here:\n```json\n{json.dumps(right)}\n```"], output=kind
    )
    run = agent.run("Go", run_id="r")
    assert run.output == kind(**right) == agent.resume("r").output
    assert agent.store.get("r").output == right
    assert (
        '"people"' in agent.requests[0].system and "people: Input should be" in agent.requests[2].messages[-1].content
    )


def test_a_typed_answer_that_never_validates_raises(make):
    run = make(lambda request: "{}", output=Plain, limits=Limits(max_iterations=2)).run("Go")
    with pytest.raises(NoOutput, match="city"):
        _ = run.output


def test_images_reach_the_model_and_the_store(make):
    picture = Image.from_bytes(PNG)
    agent = make([call("look"), "A dot"], tool(lambda: ["Here", picture], name="look"))
    run = agent.run(["What is this?", picture])
    assert [message.images for message in agent.store.get(run.id).messages] == [(picture,), (), (picture,), ()]


def test_verbose_prints_each_step_and_no_control_character(make, capsys):
    make([call("echo", text="\x1b[2Jgone\n  9  Act -> Done"), "Fine"], echo, verbose=True).run("Go")
    printed = capsys.readouterr().out
    assert "CheckStop -> Done [completed]" in printed and "\x1b" not in printed and "\n  9  Act -> Done" not in printed


@pytest.mark.parametrize(
    "mistake",
    [
        lambda make: make([]).run("  "),
        lambda make: make([]).run(None),
        lambda make: make([]).run("Go", run_id=""),
        lambda make: make([]).run("Go", run_id="a\nb"),
        lambda make: make([], limits={"max_iterations": 3}),
        lambda make: make([], output=object()),
        lambda make: make([], store="mysql://host/db"),
        lambda make: Limits(max_iterations=0),
        lambda make: Limits(token_budget="100"),
        lambda make: Image("cat.png"),
        lambda make: make([], output={"type": "object"}),
        lambda make: Prompts(no_answer=None),
        lambda make: tool(echo, idempotent="no"),
        lambda make: tool(lambda *numbers: 0, name="add"),
        lambda make: Agent(ScriptedModel([]), tools=echo),
    ],
)
def test_bad_input_is_refused(make, mistake):
    with pytest.raises(UsageError):
        mistake(make)
