"""The Thought / Action / Observation protocol."""

import asyncio
import json

import pytest
from loopback import Loopback, Say

from fsm_agent.machine.messages import Message, ToolCall
from fsm_agent.machine.reading import BadArguments, read_arguments, split_answer
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.models import ModelFailure, Request, resolve
from fsm_agent.models.base import CallDelta, ReasoningDelta, Retracted, TextDelta


def spec(name, required=(), **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return ToolSpec(name, f"The {name} tool.", {"type": "object", "properties": properties, "required": list(required)})


TOOLS = (spec("search", ["q"], limit="integer", q="string"), spec("math.double", n="number"), spec("now"))
TASK = Message("user", "Go")
OSLO = [("search", {"q": "Oslo"})]


def shown_by(deltas):
    text = ""
    for delta in deltas:
        text = "" if isinstance(delta, Retracted) else text + getattr(delta, "text", "")
    return text


def read(written):
    """The reply, which must be the same if it is streamed, and be all that the stream shows."""
    deltas = []
    with Loopback(written) as server:
        (model,) = resolve("m", base_url=server.url, protocol="text")

        async def both():
            return [await model.reply(Request("", [TASK], TOOLS), emit) for emit in (None, deltas.append)]

        whole, pieced = asyncio.run(both())
    assert whole == pieced
    assert shown_by(deltas) == whole.text
    assert "INVENTED" not in whole.text
    return whole


@pytest.mark.parametrize(
    ("written", "calls"),
    [
        ("Thought 1: Look.\nAction 1: Search[Oslo]", OSLO),
        ("Action: search\nAction Input: Oslo", OSLO),
        ('Action: search\r\nAction Input: "Oslo"\r\n', OSLO),
        ('**Thought:** Look.\n**Action:** `search`\n**Action Input:** ```json\n{"q": "Oslo"}\n```', OSLO),
        ('THOUGHT: Look.\n\nACTION: SEARCH\n\nACTION_INPUT:\n{"q": "Oslo"} INVENTED', OSLO),
        ("### Action:\nsearch\n### Action Input:\nOslo", OSLO),
        ("1. thought: Look.\n2. action: search[Oslo]", OSLO),
        ("Thought: Look. Action: search[Oslo] Observation: INVENTED", OSLO),
        ('Action: search({"q": "Oslo"})', OSLO),
        ('Action: search(q="Oslo")', OSLO),
        ('Action: search {"q": "Oslo"}', OSLO),
        ('Action:\n```json\n{"action": "search", "action_input": "Oslo"}\n```', OSLO),
        ("```\nThought: Look.\nAction: search\nAction Input: Oslo\n```", OSLO),
        ("Action: search[Oslo]\nObservation: INVENTED\nAction: search[INVENTED]\nFinal Answer: INVENTED", OSLO),
        ("Action: search\nAction Input: Oslo\n**observation 1**: INVENTED", OSLO),
        ("Action: search[Oslo]\nAction: Finish[INVENTED]", OSLO),
        ("Action: search[Oslo]\nThought: So INVENTED.\nAction: search[INVENTED]", OSLO),
        ("Thought: Easy.\nFinal Answer: INVENTED\nAction: search[Oslo]", OSLO),
        ("Observation: INVENTED\nAction: search[Oslo]", []),
        ("Action: search[Oslo]\nAction: now", [*OSLO, ("now", {})]),
        ("Action: now\nAction Input: None", [("now", {})]),
        ("Action: search[a[0] (b)]", [("search", {"q": "a[0] (b)"})]),
        ("Action: search[1984]", [("search", {"q": "1984"})]),
        ("Action: search[null]", [("search", {"q": "null"})]),
        ("Action: search[Live Action: the film]", [("search", {"q": "Live Action: the film"})]),
        ("Action: search\nAction Input: Live Action: a film", [("search", {"q": "Live Action: a film"})]),
        ('Action: search\nAction Input: {"q": "x\nObservation: y"}', [("search", {"q": "x\nObservation: y"})]),
        ("Action: math_double[2.5]", [("math.double", {"n": 2.5})]),
        ('Action: search(q="Oslo, Norway", limit=3)', [("search", {"q": "Oslo, Norway", "limit": 3})]),
        ("Action: search\nAction Input: limit=3, q='Oslo'", [("search", {"q": "Oslo", "limit": 3})]),
        ("Action: search[E=mc2]", [("search", {"q": "E=mc2"})]),
        ("[Thought]: Look.\n[Action]: search\n[Action Input]: Oslo\n[Observation]: INVENTED", OSLO),
        ("• Thought: Look.\n🔧 Action: search[Oslo]\n👀 Observation: INVENTED", OSLO),
        ("Action: search\nAction Input: Oslo\nPAUSE\n\nIt is INVENTED.", OSLO),
        ("Action: search\nAction Input: Oslo\nResult: INVENTED\nAnswer: INVENTED", OSLO),
        ('Thought: Look.\n<tool_call>{"name": "search", "arguments": {"q": "Oslo"}}</tool_call> INVENTED', OSLO),
        ("Action: search\nAction Input:\n```sql\na\nResult: b\n```\nSo INVENTED.", [("search", {"q": "a\nResult: b"})]),
        ("Action: [search]\nAction Input: Oslo\nobservation - INVENTED", OSLO),
        ('Action: search\n**Arguments:** {"q": "Oslo"}', OSLO),
        ("### Thought\nLook.\n### Action\nsearch\n### Action Input\nOslo\n### Observation\nINVENTED", OSLO),
        ("Action: missing\nAction Input: {}", [("missing", {})]),
    ],
)
def test_an_action_is_read_in_any_dress_and_nothing_made_up_is_kept(written, calls):
    reply = read(written)
    assert [(call.name, read_arguments(call.arguments)) for call in reply.calls] == calls


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("Thought: Done.\nFinal Answer: 42", "42"),
        ("thought: Done.\n**final answer**: 42\nand more", "42\nand more"),
        ("Thought 3: Done.\nAction 3: Finish[a [b] c]", "a [b] c"),
        ("Action: Finish[42]\nObservation: INVENTED", "42"),
        ("Thought: Done.\nFinish[42]", "42"),
        ("Action: Final Answer\nAction Input: 42", "42"),
        ("Thought: Done.\nAction: None\nFinal Answer: 42", "42"),
        ("Thought: Done. Final Answer: 42", "42"),
        (
            "Final Answer: The plan.\nAction: call Bob\nObservation: he is in",
            "The plan.\nAction: call Bob\nObservation: he is in",
        ),
        ("**Thought**\nDone.\n**Final Answer**\n42", "42"),
        ("Films\n## Action\nSpeed", "Films\n## Action\nSpeed"),
        ("It is 42.", "It is 42."),
        ("One Observation: it is Live Action: Heroes", "One Observation: it is Live Action: Heroes"),
        ('{"note": "the Action: search[x]"}', '{"note": "the Action: search[x]"}'),
        ("Thought: Let me see.", ""),
        ("- Thought: Let me see.", ""),
        ("Thought: Let me see.\nAction:", ""),
        ("Action: I will look it up", ""),
        ("Let me see.\nObservation: INVENTED\nFinal Answer: INVENTED", ""),
    ],
)
def test_an_answer_is_told_from_a_thought(written, answer):
    reply = read(written)
    assert (split_answer(reply.text)[1], reply.calls) == (answer, ())


@pytest.mark.parametrize(
    "written", ["Action: search[Osl", 'Action: search\nAction Input: {"q": "Osl', 'Action: search {"q": "a"}{"q": "b"}']
)
def test_a_broken_input_is_not_repaired(written):
    with pytest.raises(BadArguments):
        read_arguments(read(written).calls[0].arguments)


def test_a_thought_is_streamed_as_it_is_written():
    deltas = []
    with Loopback(Say("Thought: I must look it up.\nAction: search[Oslo]", events=-3)) as server:
        (model,) = resolve("m", base_url=server.url, protocol="text")
        with pytest.raises(ModelFailure):
            asyncio.run(model.reply(Request("", [TASK], TOOLS), deltas.append))
    assert "".join(delta.text for delta in deltas) == "Thought: I must look it up.\n"


def streamed(written):
    deltas = []
    with Loopback(written) as server:
        (model,) = resolve("m", base_url=server.url, protocol="text")
        asyncio.run(model.reply(Request("", [TASK], TOOLS), deltas.append))
    return deltas


@pytest.mark.parametrize("label", ["\nFinal Answer: ", "\n**final answer:**\n\n", " FINAL ANSWER: "])
def test_an_answer_is_streamed_as_it_is_written(label):
    deltas = streamed(f"Thought: Done.{label}It is **cold** in Oslo.\nAlways.\n")
    assert all(isinstance(delta, TextDelta) for delta in deltas)
    assert shown_by(deltas).endswith("\nFinal Answer: It is **cold** in Oslo.\nAlways.")
    assert max(len(delta.text) for delta in deltas if "Final Answer" not in delta.text) < 8


def test_an_answer_is_retracted_if_an_action_follows_and_never_shown_after_one():
    deltas = streamed(Say("Thought: Easy.\nFinal Answer: INVENTED\nAction: search[Oslo]", reasoning="Hmm"))
    (retraction,) = (place for place, delta in enumerate(deltas) if isinstance(delta, Retracted))
    assert "INVENTED" in shown_by(deltas[:retraction])
    assert deltas[retraction + 1 : -1] == [ReasoningDelta("Hmm"), TextDelta("Thought: Easy.\n")]
    assert streamed("Action: search[Oslo]\nFinal Answer: INVENTED") == [CallDelta(0, "search", '{"q":"Oslo"}')]


def test_with_no_tools_an_action_is_only_quoted():
    summary = "So far:\nAction: search[Oslo]\nObservation: Cold."
    with Loopback(summary) as server:
        (model,) = resolve("m", base_url=server.url, protocol="text")
        assert asyncio.run(model.reply(Request("", [TASK]))).text == summary


def test_the_output_limit_counts_only_if_it_cut_the_action():
    assert read(Say("Action: search\nAction Input: Osl", cut=True)).finish == "length"
    assert read(Say("Action: search[Oslo]\nObservation: INVENTED and so", cut=True)).finish == "stop"


@pytest.mark.parametrize("name", ["m", "openai:m", "anthropic:m"])
def test_the_history_is_sent_as_text_in_alternating_roles(name):
    said = Message("assistant", "Look.", calls=(ToolCall("a", "search", '{"q":"Oslo"}'),))
    history = [TASK, said, Message("tool", "Cold.", call_id="a"), Message("user", "Try again.")]
    memo = {}
    with Loopback("ok") as server:
        (model,) = resolve(name, base_url=server.url, protocol="text", text_prompt="Use {braces} and {tools}")
        for count in (1, 3, 4):
            asyncio.run(model.reply(Request("Be brief.", history[:count], TOOLS, allow_calls=count < 4, memo=memo)))
    body = server.requests[-1].body
    roles = [message["role"] for message in body.get("input") or body["messages"] if message["role"] != "system"]
    assert (roles, "tools" in body) == (["user", "assistant", "user"], False)
    for text in (
        "Be brief.\n\nUse {braces} and search: The search tool.",
        'Thought: Look.\nAction: search\nAction Input: {"q":"Oslo"}',
        "Observation: Cold.\n\nTry again.\n\nWrite no further action",
    ):
        assert json.dumps(body).count(json.dumps(text)[1:-1]) == 1
