"""A Chat Completions stream, put together again."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from attrs import define, field

from fsm_agent.machine.messages import to_json
from fsm_agent.models.base import CallDelta, Emit, ReasoningDelta, TextDelta
from fsm_agent.models.encoding import Tools
from fsm_agent.models.failures import raise_if_error
from fsm_agent.models.markup import Unmarker
from fsm_agent.models.transport import DONE


def content_of(message: dict[str, Any]) -> tuple[str, str]:
    """The text and the thinking in a message or a delta. Mistral sends them as a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content, ""
    thinking = (_text_in(part["thinking"]) for part in content if part.get("type") == "thinking")
    return _text_in(content), "".join(thinking)


def _text_in(parts: str | list[dict[str, Any]]) -> str:
    return parts if isinstance(parts, str) else "".join(part["text"] for part in parts if part.get("type") == "text")


def reasoning_of(message: dict[str, Any]) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


@define
class _Call:
    place: int
    id: str = ""
    name: str = ""
    arguments: list[str] = field(factory=list)
    extra_content: Any = None

    def is_followed_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Whether a fragment under this call's index begins another. Some servers number all their calls alike."""
        if not (name and self.name):
            return False
        if call_id not in ("", self.id):
            return True
        written = "".join(self.arguments)
        with suppress(ValueError):
            json.loads(written)
            return name != self.name or arguments not in ("", written)
        return False

    def whole(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}


class ChatAssembler:
    def __init__(self, emit: Emit, tools: Tools) -> None:
        self._emit = emit
        self._content = Unmarker(emit, tools)
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int | str | None, _Call] = {}
        self._head: dict[str, Any] = {}
        self._extra_content: Any = None
        self._reason: str | None = None
        self._began = self._done = False

    def take(self, event: Any) -> bool:
        self._done = event is DONE
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._head["usage"] = usage
        if model := event.get("model"):
            self._head["model"] = model
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                raise_if_error(choice)
                self._began, self._reason = True, choice.get("finish_reason") or self._reason
                self._add(choice.get("delta") or {})
        return self._done

    def body(self) -> dict[str, Any] | None:
        if not (self._reason or (self._began and self._done)):
            return None
        self._content.finish(emit_calls=not self._calls)
        message: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._pieces.items()}
        thinking = message.pop("thinking", "")
        message |= {
            "content": [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": self._content.content}],
            "tool_calls": [call.whole() for call in self._calls],
            "reasoning_details": self._details,
            "extra_content": self._extra_content,
        }
        return self._head | {"choices": [{"message": message, "finish_reason": self._reason}]}

    def _add(self, delta: dict[str, Any]) -> None:
        text, thinking = content_of(delta)
        for name in ("reasoning_content", "reasoning", "refusal"):
            if piece := delta.get(name):
                self._pieces[name].append(piece)
        if thinking:
            self._pieces["thinking"].append(thinking)
        if reasoning := reasoning_of(delta) + thinking:
            self._emit(ReasoningDelta(reasoning))
        if text:
            self._content.feed(text)
        if refusal := delta.get("refusal"):
            self._emit(TextDelta(refusal))
        self._extra_content = delta.get("extra_content") or self._extra_content
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._add_call(fragment)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        last = self._details[-1] if self._details else None
        # An encrypted detail comes whole. The others come in pieces, and end with their signature.
        if last is None or "data" in detail or any(last.get(name) != detail.get(name) for name in ("type", "index")):
            self._details.append(detail)
            return
        for name, value in detail.items():
            if value:
                last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value

    def _add_call(self, fragment: dict[str, Any]) -> None:
        function, index, call_id = fragment.get("function") or {}, fragment.get("index"), fragment.get("id") or ""
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        piece = arguments if isinstance(arguments, str) else to_json(arguments)
        call = self._by_index.get(call_id if index is None and call_id in self._by_index else index)
        if call is None or (name and index is None and not call_id) or call.is_followed_by(call_id, name, piece):
            call = self._by_index[index] = self._by_index[call_id or index] = _Call(len(self._calls))
            self._calls.append(call)
        call.id = call.id or call_id
        call.name += "" if name == call.name else name
        call.extra_content = fragment.get("extra_content") or call.extra_content
        call.arguments.append(piece)
        if name or piece:
            self._emit(CallDelta(call.place, call.name, piece))
