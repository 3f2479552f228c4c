"""Message text as span attributes, in the JSON forms that OpenTelemetry's conventions give."""

import json
from contextlib import suppress
from typing import Any

from fsm_agent.machine.messages import Image, Message, ToolCall
from fsm_agent.machine.state import RunState
from fsm_agent.models.base import Request

Json = dict[str, Any]


def request(sent: Request) -> Json:
    return {
        "gen_ai.system_instructions": [{"type": "text", "content": sent.system}],
        "gen_ai.input.messages": [_message(message) for message in (*sent.messages, *sent.tail)],
        "gen_ai.tool.definitions": [
            {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in sent.tools
        ],
    }


def output(said: Message, finish: str, reasoning: str = "") -> Json:
    message = _message(said)
    if reasoning:
        message["parts"].insert(0, {"type": "reasoning", "content": reasoning})
    return {"gen_ai.output.messages": [{**message, "finish_reason": finish}]}


def turn(run: RunState) -> Json:
    task = {"gen_ai.input.messages": [_message(Message("user", run.task, run.opening.images))]}
    return task | output(Message("assistant", run.answer or ""), "stop") if run.status == "done" else task


def _message(message: Message) -> Json:
    if message.role == "tool":
        words = [{"type": "tool_call_response", "id": message.call_id, "response": message.content}]
    else:
        words = [{"type": "text", "content": message.content}] if message.content else []
    return {"role": message.role, "parts": [*words, *map(_image, message.images), *map(_call, message.calls)]}


def _call(call: ToolCall) -> Json:
    arguments: Any = call.arguments
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _image(image: Image) -> Json:
    """The bytes of a picture are left out, as every later request would repeat them."""
    if image.url.startswith("data:"):
        return {"type": "blob", "modality": "image", "mime_type": image.url[5 : image.url.index(";")], "content": ""}
    return {"type": "uri", "modality": "image", "uri": image.url}
