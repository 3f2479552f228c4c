"""Recorded replies, tool schemas and trajectories from public repositories, through the real SDKs."""

import asyncio
import json
from pathlib import Path

import pytest
from loopback import Loopback, Raw

from fsm_agent.machine.messages import Message
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.models import ModelFailure, Request, resolve
from fsm_agent.models.base import TextDelta

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
NAMES = {"chat": "m", "responses": "openai:m", "messages": "anthropic:m"}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the recorded data is not beside the checkout")


def records(name):
    if not DATA.is_dir():
        return []
    text = (DATA / name).read_text(encoding="utf-8")
    found = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.split("\n") if line]
    return [pytest.param(record, id=str(record["id"])[-70:]) for record in found]


@pytest.mark.parametrize("record", records("replies.jsonl"))
def test_a_recorded_reply_is_read_right_and_can_be_sent_back(record):
    expect, deltas = record["expect"], []
    tools = tuple(ToolSpec(tool["name"], tool["description"] or "", tool["parameters"]) for tool in record["tools"])
    task = Message("user", "Go")
    with Loopback(Raw(record["body"], record["status"], content_type=record["content_type"]), "ok") as server:
        (model,) = resolve(NAMES[record["api"]], base_url=server.url)
        asking = model.reply(Request("", [task], tools), deltas.append if record["stream"] else None)
        if expect.get("error"):
            with pytest.raises(ModelFailure) as failure:
                asyncio.run(asking)
            assert not failure.value.fact.overflow
            assert "base_url" not in str(failure.value)
            return
        reply = asyncio.run(asking)
        if reply.text.strip() and not reply.calls:
            said = Message("assistant", reply.text, opaque=reply.opaque)
            asyncio.run(model.reply(Request("", [task, said, task], tools)))

    assert reply.text == expect.get("refusal", expect["text"])
    assert (reply.finish == "refusal") == ("refusal" in expect)
    assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in reply.calls] == expect[
        "tool_calls"
    ]
    if expect["input_tokens"] is not None:
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (
            expect["input_tokens"],
            expect["output_tokens"],
        )
    if record["stream"]:
        assert "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)) == reply.text
