"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Image, Message, Opaque, ToolCall, Usage, to_json
from fsm_agent.machine.setup import wire_name
from fsm_agent.models.base import CallDelta, Emit, ReasoningDelta, Request, TextDelta
from fsm_agent.models.clients import ANTHROPIC
from fsm_agent.models.encoding import Tools, arguments_object, arguments_text, fitting_id, kept_for, refilled
from fsm_agent.models.endpoint import Route
from fsm_agent.models.failures import ProviderError
from fsm_agent.models.remote import REFUSED, RemoteModel

_ID = re.compile(r"[A-Za-z0-9_-]+")
_EMPTY = {"type": "text", "text": "(empty)"}


class AnthropicModel(RemoteModel):
    """A model on Anthropic's Messages API. Needs the extra `anthropic`."""

    prefix = "anthropic:"
    provider = ANTHROPIC
    path = "/v1/messages"
    defaults: ClassVar[Mapping[str, Any]] = {"max_tokens": 16_000, "cache_control": {"type": "ephemeral"}}
    no_calls: ClassVar[object] = {"type": "none"}
    closing = b"]}]}"

    @staticmethod
    def _declare(tools: Tools) -> list[dict[str, Any]]:
        return [
            {"name": wire_name(tool.name), "description": tool.description, "input_schema": tool.parameters}
            for tool in tools
        ]

    def _opening(self, system: str) -> str:
        block: dict[str, Any] = {"type": "text", "text": system}
        if cache := self._settings["cache_control"]:
            block["cache_control"] = cache  # The request's own mark serves one run; this one serves them all.
        return (f',"system":[{to_json(block)}]' if system.strip() else "") + ',"messages":['

    def _encode(self, messages: Sequence[Message], after: str | None, route: Route) -> str:
        """The last message is left open, so that results and guidance which follow one another share it."""
        pieces, side = [], after and _side(after)
        for message in messages:
            if side == _side(message.role):
                pieces.append(",")
            else:
                pieces.append(("]}," if side else "") + f'{{"role":"{_side(message.role)}","content":[')
            pieces.append(to_json(list(_blocks(message, self._owner(route))) or [_EMPTY])[1:-1])
            side = _side(message.role)
        return "".join(pieces)

    def _read(self, body: Any, request: Request, route: Route) -> Reply:
        blocks, reason = body["content"], body.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise ProviderError("the reply could not be held to its schema.")
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = tuple(_call(block) for block in blocks if block["type"] == "tool_use")
        layout = [_slot(block) for block in blocks if block["type"] != "thinking" or block.get("signature")]
        finish: Literal["stop", "length", "refusal"] = "stop"
        if reason == "refusal":
            wording = (body.get("stop_details") or {}).get("explanation") or text or REFUSED
            text, calls, layout, finish = str(wording), (), [], "refusal"
        elif reason in ("max_tokens", "model_context_window_exceeded", "pause_turn"):
            finish = "length"
        return Reply(
            text,
            calls,
            _usage(body.get("usage") or {}),
            finish,
            "".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
            Opaque(self._owner(route), layout) if any("item" in slot for slot in layout) else None,
            str(body.get("model") or self._model),
            route.provider,
        )

    def _assembler(self, request: Request, emit: Emit) -> "_Assembler":
        return _Assembler(emit)


def _side(role: str) -> str:
    return "assistant" if role == "assistant" else "user"


def _blocks(message: Message, owner: str) -> Iterator[dict[str, Any]]:
    if message.role == "user":
        yield from _content(message)
    elif message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": fitting_id(message.call_id, _ID)}
        # A result that is marked as an error may hold only text.
        yield result | {"content": _content(message) or [_EMPTY], "is_error": message.failed and not message.images}
    else:
        for kind, block, value in refilled(kept_for(owner, message) or (), message):
            if kind == "call":
                call = {"type": "tool_use", "id": fitting_id(value.id, _ID), "name": wire_name(value.name)}
                yield call | {"input": arguments_object(value.arguments)}
            else:
                yield {"type": "text", "text": value} if kind == "text" else block


def _content(message: Message) -> list[dict[str, Any]]:
    text: list[dict[str, Any]] = [{"type": "text", "text": message.content}] if message.content.strip() else []
    return text + [{"type": "image", "source": _source(image)} for image in message.images]


def _source(image: Image) -> dict[str, str]:
    if not image.url.startswith("data:"):
        return {"type": "url", "url": image.url}
    media_type, _, data = image.url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def _slot(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "text":
        return {"text": len(block["text"])}
    return {"call": True} if block["type"] == "tool_use" else {"item": block}


def _call(block: dict[str, Any]) -> ToolCall:
    return ToolCall(str(block.get("id") or ""), str(block["name"]), arguments_text(block.get("input")))


def _usage(usage: dict[str, Any]) -> Usage:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    fresh, output, read, written = (int(usage.get(name) or 0) for name in names)
    return Usage(fresh + read + written, output, read, written)


class _Assembler:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._message: dict[str, Any] = {"usage": {}}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._calls: dict[int, tuple[int, str]] = {}
        self._stopped = False

    def take(self, event: Any) -> bool:
        match event.get("type"):
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "content_block_start":
                index, block = event["index"], event["content_block"]
                self._blocks[index] = block
                if block["type"] == "tool_use":
                    self._calls[index] = len(self._calls), block["name"]
                    self._emit(CallDelta(*self._calls[index], ""))
                self._add(index, block)
            case "content_block_delta":
                self._add(event["index"], event["delta"])
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self._stopped = True
        return self._stopped

    def body(self) -> dict[str, Any] | None:
        if not self._stopped:
            return None
        for (index, name), pieces in self._pieces.items():
            value = "".join(pieces)
            if name == "partial_json":
                name = "input"
                with suppress(ValueError):  # Arguments that were cut off stay text.
                    value = json.loads(value)
            self._blocks[index][name] = value
        return self._message | {"content": list(self._blocks.values())}

    def _update(self, fields: dict[str, Any], usage: dict[str, Any] | None) -> None:
        counts = {name: count for name, count in (usage or {}).items() if count is not None}
        self._message |= fields | {"usage": self._message["usage"] | counts}

    def _add(self, index: int, delta: dict[str, Any]) -> None:
        for name in ("text", "thinking", "signature", "partial_json"):
            if piece := delta.get(name):
                self._pieces[index, name].append(piece)
                if name == "text":
                    self._emit(TextDelta(piece))
                elif name == "thinking":
                    self._emit(ReasoningDelta(piece))
                elif index in self._calls:
                    self._emit(CallDelta(*self._calls[index], piece))
