"""OpenAI's Responses API, used without state on the server."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Message, Opaque, ToolCall, Usage, to_json
from fsm_agent.machine.setup import wire_name
from fsm_agent.models.base import CallDelta, Emit, ReasoningDelta, Request, TextDelta
from fsm_agent.models.clients import OPENAI
from fsm_agent.models.encoding import Tools, arguments_json, arguments_text, fitting_id, kept_for, refilled
from fsm_agent.models.endpoint import Route
from fsm_agent.models.failures import ProviderError, raise_if_error
from fsm_agent.models.remote import REFUSED, RemoteModel

_ID = re.compile(r".{1,64}")


class ResponsesModel(RemoteModel):
    """A model on OpenAI's Responses API."""

    prefix = "openai:"
    provider = OPENAI
    path = "/responses"
    defaults: ClassVar[Mapping[str, Any]] = {"store": False}

    @staticmethod
    def _declare(tools: Tools) -> list[dict[str, Any]]:
        # Strict is this API's default, and it would make every optional parameter a required one.
        return [
            {
                "type": "function",
                "name": wire_name(tool.name),
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in tools
        ]

    def _opening(self, system: str) -> str:
        return (f',"instructions":{to_json(system)}' if system else "") + ',"input":['

    def _encode(self, messages: Sequence[Message], after: str | None, route: Route) -> str:
        items = [item for message in messages for item in _items(message, self._owner(route))]
        return ("," if after and items else "") + to_json(items)[1:-1]

    def _read(self, body: Any, request: Request, route: Route) -> Reply:
        raise_if_error(body)
        if body.get("status") in ("failed", "cancelled", "queued", "in_progress"):
            raise ProviderError(f"the response has the status {body['status']!r}.")
        output = body["output"]
        parts = [part for item in output if item["type"] == "message" for part in item.get("content") or ()]
        text, calls = _joined(parts, "text"), tuple(_call(item) for item in output if item["type"] == "function_call")
        finish: Literal["stop", "length", "refusal"] = "length" if body.get("status") == "incomplete" else "stop"
        refusal = _joined(parts, "refusal")
        if refusal or (body.get("incomplete_details") or {}).get("reason") == "content_filter":
            text, calls, finish = refusal or REFUSED, (), "refusal"
        reasoning = "".join(
            _joined(item.get("content") or item.get("summary") or (), "text")
            for item in output
            if item["type"] == "reasoning"
        )
        layout = self._layout(output) if finish != "refusal" else None
        return Reply(
            text,
            calls,
            _usage(body.get("usage") or {}),
            finish,
            reasoning,
            Opaque(self._owner(route), layout) if layout else None,
            str(body.get("model") or self._model),
            route.provider,
        )

    def _layout(self, output: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        # With nothing stored, reasoning that is only an id cannot be found again.
        stored = self._settings["store"] is not False
        reasoning = [
            item
            for item in output
            if item["type"] == "reasoning" and (stored or item.get("encrypted_content") or item.get("content"))
        ]
        # An item's id is required after its reasoning, and refused without it.
        names = ("id", "phase") if reasoning else ("phase",)
        layout: list[dict[str, Any]] = []
        for item in output:
            fields = {name: item[name] for name in names if item.get(name)}
            if item["type"] == "message":
                layout.append({"text": len(_joined(item.get("content") or (), "text")), "item": fields})
            elif item["type"] == "function_call":
                layout.append({"call": True, "item": fields})
            elif item in reasoning:
                layout.append({"item": {name: value for name, value in item.items() if value is not None}})
        return layout if any(slot["item"] for slot in layout) else None

    def _assembler(self, request: Request, emit: Emit) -> "_Assembler":
        return _Assembler(emit)


def _items(message: Message, owner: str) -> Iterator[dict[str, Any]]:
    if message.role == "user":
        yield {"role": "user", "content": _content(message)}
    elif message.role == "tool":
        yield {"type": "function_call_output", "call_id": fitting_id(message.call_id, _ID), "output": _content(message)}
    else:
        reasoning: list[dict[str, Any]] = []
        for kind, fields, value in refilled(kept_for(owner, message) or (), message):
            if kind == "kept":
                reasoning.append(fields)  # It is refused unless the item that it led to follows.
                continue
            yield from reasoning
            reasoning.clear()
            yield _said(fields, value) if kind == "text" else _called(fields, value)


def _said(fields: dict[str, Any], text: str) -> dict[str, Any]:
    if "id" not in fields:
        return {"role": "assistant", "content": text, **fields}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def _called(fields: dict[str, Any], call: ToolCall) -> dict[str, Any]:
    return fields | {
        "type": "function_call",
        "call_id": fitting_id(call.id, _ID),
        "name": wire_name(call.name),
        "arguments": arguments_json(call.arguments),
    }


def _content(message: Message) -> str | list[dict[str, str]]:
    if not message.images:
        return message.content
    text = [{"type": "input_text", "text": message.content}] if message.content else []
    return text + [{"type": "input_image", "image_url": image.url, "detail": "auto"} for image in message.images]


def _joined(parts: Sequence[dict[str, Any]], name: str) -> str:
    return "".join(part.get(name) or "" for part in parts)


def _call(item: dict[str, Any]) -> ToolCall:
    return ToolCall(str(item.get("call_id") or ""), str(item["name"]), arguments_text(item.get("arguments")))


def _usage(usage: dict[str, Any]) -> Usage:
    details = usage.get("input_tokens_details") or {}
    cache = details.get("cached_tokens"), details.get("cache_write_tokens")
    return Usage(*(int(count or 0) for count in (usage.get("input_tokens"), usage.get("output_tokens"), *cache)))


class _Assembler:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._calls: dict[int | None, tuple[int, str]] = {}
        self._items: dict[int, dict[str, Any]] = {}
        self._response: dict[str, Any] | None = None

    def take(self, event: Any) -> bool:
        match event.get("type", "").removeprefix("response."):
            case "output_text.delta" | "refusal.delta" if event["delta"]:
                self._emit(TextDelta(event["delta"]))
            case "reasoning_text.delta" | "reasoning_summary_text.delta" if event["delta"]:
                self._emit(ReasoningDelta(event["delta"]))
            case "output_item.added" if event["item"]["type"] == "function_call":
                call = self._calls[event.get("output_index")] = len(self._calls), event["item"].get("name") or ""
                self._emit(CallDelta(*call, event["item"].get("arguments") or ""))
            case "function_call_arguments.delta" if event.get("output_index") in self._calls:
                self._emit(CallDelta(*self._calls[event.get("output_index")], event["delta"]))
            case "output_item.done":
                self._items[event.get("output_index", len(self._items))] = event["item"]
            case "completed" | "incomplete" | "failed" as status:
                self._response = {"status": status, **event["response"]}
        return self._response is not None

    def body(self) -> dict[str, Any] | None:
        if self._response and len(self._items) >= len(self._response.get("output") or ()):
            self._response["output"] = [self._items[index] for index in sorted(self._items)]
        return self._response
