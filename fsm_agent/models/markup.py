"""The tags that open models write in their text: a leading `<think>` block, and `<tool_call>`s."""

import json
import re
from typing import NamedTuple

from fsm_agent.machine.messages import ToolCall
from fsm_agent.models.base import Emit, ReasoningDelta, TextDelta, emit_rest
from fsm_agent.models.encoding import Tools, arguments_text, once_for
from fsm_agent.models.react_actions import ToolFinder, takes_text, typed

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

# Within a line and with no JSON after it, the tag is only being talked about.
_CALL = re.compile(rf"(?:^{CALL}|{CALL}(?=\s*(?:[{{\[]|```|<function=|\Z)))\s*(?:```\w*\s*)?", re.MULTILINE)
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)|<function=([^>]+)""")
_XML_CALL = re.compile(r"<function=([^>]+)>((?:\s*<parameter=[^>]+>(?>.*?</parameter>))*)\s*</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)


class Unmarked(NamedTuple):
    """A reply's content, taken apart. `cut`: it ends inside a call."""

    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut: bool = False


def unmark(content: str, tools: Tools) -> Unmarked:
    """Take the tags out. Text after the first call is dropped: it was written without the call's result."""
    reasoning = ""
    if content.lstrip().startswith(THINK):
        reasoning, _, content = content.lstrip().removeprefix(THINK).partition(END_THINK)
        content = content.lstrip()
    if not (tools and CALL in content and (tag := _CALL.search(content))):
        return Unmarked(content, reasoning)
    text, found, cut = content[: tag.start()], [], False
    while tag:
        try:
            value, end = _read_xml(content, tag.end(), tools) or _DECODER.raw_decode(content, tag.end())
            found += [_call(each) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, LookupError, TypeError, RecursionError):
            written, closed, _ = content[tag.end() :].partition(END_CALL)
            name = _NAME.search(written)
            # With its tag it is no JSON, so the call cannot run and the model is told why.
            found.append(ToolCall("", name[1] or name[2] if name else "unknown", CALL + written))
            end, cut = tag.end() + len(written), not closed
        tag = _CALL.search(content, end)
    return Unmarked(text, reasoning, tuple(found), cut)


def _read_xml(content: str, start: int, tools: Tools) -> tuple[dict[str, object], int] | None:
    """Qwen's form, in which only the schema tells a string from JSON."""
    if not (call := _XML_CALL.match(content, start)):
        return None
    tool = once_for(tools, ToolFinder.of).find(call[1])
    schemas = tool.parameters.get("properties") or {} if tool else {}
    arguments = {
        name: text if takes_text(schemas.get(name)) else typed(text, schemas[name])
        for name, text in _XML_PARAMETER.findall(call[2])
    }
    return {"name": call[1], "arguments": arguments}, call.end()


def _call(value: dict[str, object]) -> ToolCall:
    return ToolCall("", str(value["name"]), arguments_text(value.get("arguments", value.get("parameters"))))


class Unmarker:
    """`unmark` for a stream: emits what is sure to be reasoning or text, and the rest at the end."""

    def __init__(self, emit: Emit, tools: Tools) -> None:
        self._emit, self._tools = emit, tools
        self._pieces: list[str] = []
        self._held = ""
        self._stage = self._start
        self._text_sent = self._reasoning_sent = 0

    @property
    def content(self) -> str:
        return "".join(self._pieces)

    def feed(self, piece: str) -> None:
        self._pieces.append(piece)
        self._held += piece
        self._stage()

    def finish(self, *, emit_calls: bool = True) -> None:
        whole = unmark(self.content, self._tools)
        reasoning, text = whole.reasoning[self._reasoning_sent :], whole.text[self._text_sent :]
        emit_rest(self._emit, reasoning, text, whole.calls if emit_calls else ())

    def _start(self) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._stage = start.removeprefix(THINK), self._thinking
            self._stage()
        elif not THINK.startswith(start):
            self._stage = self._text
            self._stage()

    def _thinking(self) -> None:
        self._send_reasoning(self._release(END_THINK))
        if self._held.startswith(END_THINK):
            self._held, self._stage = self._held.removeprefix(END_THINK), self._after_thinking
            self._stage()

    def _after_thinking(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._stage = self._text
            self._stage()

    def _text(self) -> None:
        if self._tools:
            self._send_text(self._release(CALL))
        else:
            self._send_text(self._held)
            self._held = ""

    def _release(self, tag: str) -> str:
        """Give up what is held, as far as the tag or what may be its beginning."""
        held = self._held
        if (end := held.find(tag)) < 0:
            last = held.rfind("<")
            end = last if last >= 0 and tag.startswith(held[last:]) else len(held)
        self._held = held[end:]
        return held[:end]

    def _send_text(self, text: str) -> None:
        if text:
            self._text_sent += len(text)
            self._emit(TextDelta(text))

    def _send_reasoning(self, reasoning: str) -> None:
        if reasoning:
            self._reasoning_sent += len(reasoning)
            self._emit(ReasoningDelta(reasoning))
