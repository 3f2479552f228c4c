"""The Chat Completions API, which most servers speak."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Image, Message, Opaque, ToolCall, Usage, to_json
from fsm_agent.machine.setup import wire_name
from fsm_agent.models.base import Emit, Request
from fsm_agent.models.chat_stream import ChatAssembler, content_of, reasoning_of
from fsm_agent.models.clients import OPENAI
from fsm_agent.models.encoding import Tools, arguments_json, arguments_text, fitting_id, kept_for
from fsm_agent.models.endpoint import Route
from fsm_agent.models.failures import ProviderError, raise_if_error
from fsm_agent.models.markup import unmark
from fsm_agent.models.remote import REFUSED, RemoteModel

_MISTRAL = re.compile(r"(mi|dev|code|magi|mini)stral|[mp]ixtral", re.I)
_MISTRAL_ID, _OPENAI_ID, _ANY_ID = re.compile(r"[A-Za-z0-9]{9}"), re.compile(r".{1,40}"), re.compile(r".+")
_BRIDGE = {"role": "assistant", "content": "I have the results."}
_ECHOED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DEMANDED: dict[str, dict[str, Any]] = {
    "api.deepseek.com": {"reasoning_content": ""},
    "generativelanguage.googleapis.com": {"tool_calls": [_UNSIGNED]},
}
"""These hosts refuse a past call with no reasoning. Each has a stand-in, for the calls that another model made."""
_FAILED = ("error", "insufficient_system_resource", "network_error")
_FILTERED = ("content_filter", "refusal", "sensitive")
_CUT = ("length", "model_length", "max_tokens", "model_context_window_exceeded")


class ChatModel(RemoteModel):
    """A model on OpenAI's Chat Completions API, or on any server that is compatible with it."""

    prefix = ""
    provider = OPENAI
    path = "/chat/completions"
    stream_defaults: ClassVar[Mapping[str, Any]] = {"stream_options": {"include_usage": True}}

    @staticmethod
    def _declare(tools: Tools) -> list[dict[str, Any]]:
        return declare_functions(tools)

    def _opening(self, system: str) -> str:
        return ',"messages":[' + (to_json({"role": "system", "content": system}) + "," if system else "")

    def _encode(self, messages: Sequence[Message], after: str | None, route: Route) -> str:
        # Mistral's models, whoever serves them, refuse other ids, and a user's message straight after a result.
        mistral = bool(_MISTRAL.search(f"{self._model} {route.host}"))
        ids = _MISTRAL_ID if mistral else _OPENAI_ID if route.provider == OPENAI.name else _ANY_ID
        items, previous, demanded = [], after, _DEMANDED.get(route.host, {})
        for message in _with_images_moved(messages):
            if mistral and (previous, message.role) == ("tool", "user"):
                items.append(_BRIDGE)
            kept = kept_for(self._owner(route), message) or {}
            items.append(_item(message, ids, demanded | kept if message.calls else kept))
            previous = message.role
        return ("," if after else "") + to_json(items)[1:-1]

    def _read(self, body: Any, request: Request, route: Route) -> Reply:
        choice = body["choices"][0]
        raise_if_error(choice)
        reason = str(choice.get("finish_reason")).partition(":")[0].lower()  # Gemini adds its grounds after a colon.
        if reason in _FAILED:
            raise ProviderError(f"the reply ended with the reason {reason!r}.")
        message = (choice.get("message") or {}) if reason in _FILTERED + _CUT else choice["message"]
        content, thinking = content_of(message)
        written = unmark(content, request.tools)
        native = message.get("tool_calls") or ()
        text, calls = written.text, tuple(map(_call, native)) or written.calls
        finish: Literal["stop", "length", "refusal"] = "stop"
        if message.get("refusal") or reason in _FILTERED:
            text, calls, finish = str(message.get("refusal") or REFUSED), (), "refusal"
        elif reason in _CUT or (written.cut and not native):
            finish = "length"
        kept = {name: message[name] for name in _ECHOED if message.get(name)}
        if "reasoning" in kept and kept.keys() & {"reasoning_content", "reasoning_details"}:
            del kept["reasoning"]
        if any(call.get("extra_content") for call in native):
            kept["tool_calls"] = [call.get("extra_content") for call in native]
        return Reply(
            text,
            calls,
            _usage(body.get("usage") or {}),
            finish,
            reasoning_of(message) + thinking + written.reasoning,
            Opaque(self._owner(route), kept) if kept else None,
            str(body.get("model") or self._model),
            route.provider,
        )

    def _assembler(self, request: Request, emit: Emit) -> ChatAssembler:
        return ChatAssembler(emit, request.tools)


def declare_functions(tools: Tools) -> list[dict[str, Any]]:
    """Tools in the form of this API, which chat templates take too."""
    return [
        {
            "type": "function",
            "function": {"name": wire_name(tool.name), "description": tool.description, "parameters": tool.parameters},
        }
        for tool in tools
    ]


def _with_images_moved(messages: Sequence[Message]) -> Iterator[Message]:
    """A result can hold only text here, so its images follow the last result, as the user's."""
    images: tuple[Image, ...] = ()
    for place, message in enumerate(messages, 1):
        yield message
        if message.role == "tool":
            images += message.images
            if images and (place == len(messages) or messages[place].role != "tool"):
                yield Message("user", "The images in the results above:", images)
                images = ()


def _item(message: Message, ids: re.Pattern[str], kept: dict[str, Any]) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "content": message.content, "tool_call_id": fitting_id(message.call_id, ids)}
    item: dict[str, Any] = {"role": message.role, "content": message.content, **kept}
    if message.images:
        item["content"] = [{"type": "text", "text": message.content}] if message.content else []
        item["content"] += [{"type": "image_url", "image_url": {"url": image.url}} for image in message.images]
    signatures = iter(item.pop("tool_calls", ()))
    for call in message.calls:
        function = {"name": wire_name(call.name), "arguments": arguments_json(call.arguments)}
        entry = {"id": fitting_id(call.id, ids), "type": "function", "function": function}
        if signature := next(signatures, None):
            entry["extra_content"] = signature
        item.setdefault("tool_calls", []).append(entry)
    return item


def _call(call: dict[str, Any]) -> ToolCall:
    function = call["function"]
    return ToolCall(
        str(call.get("id") or ""), str(function.get("name") or ""), arguments_text(function.get("arguments"))
    )


def _usage(usage: dict[str, Any]) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached, details.get("cache_write_tokens")
    return Usage(*(int(count or 0) for count in counts))
