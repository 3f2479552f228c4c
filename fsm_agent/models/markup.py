"""The tags that open models write in their text: a leading `<think>` block, and `<tool_call>`s."""

import json
import re

from attrs import frozen

from fsm_agent.machine.messages import ToolCall
from fsm_agent.models.base import CallDelta, Emit, ReasoningDelta, TextDelta
from fsm_agent.models.encoding import arguments_text

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

# Within a line and with no JSON after it, the tag is only being talked about.
_CALL = re.compile(rf"(?:^{CALL}|{CALL}(?=\s*(?:[{{\[]|```|\Z)))\s*(?:```\w*\s*)?", re.MULTILINE)
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)|<function=([^>]+)""")
_DECODER = json.JSONDecoder(strict=False)


@frozen
class Unmarked:
    """A reply's content, taken apart. `cut`: it ends inside a call."""

    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut: bool = False


def unmark(content: str, *, calls: bool) -> Unmarked:
    """Take the tags out. Text after the first call is dropped: it was written without the call's result."""
    reasoning = ""
    if content.lstrip().startswith(THINK):
        reasoning, _, content = content.lstrip().removeprefix(THINK).partition(END_THINK)
        content = content.lstrip()
    if not (calls and CALL in content and (tag := _CALL.search(content))):
        return Unmarked(content, reasoning)
    text, found, cut = content[: tag.start()], [], False
    while tag:
        try:
            value, end = _DECODER.raw_decode(content, tag.end())
            found += [_call(each) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, LookupError, TypeError, RecursionError):
            written, closed, _ = content[tag.end() :].partition(END_CALL)
            name = _NAME.search(written)
            # With its tag it is no JSON, so the call cannot run and the model is told why.
            found.append(ToolCall("", name[1] or name[2] if name else "unknown", CALL + written))
            end, cut = tag.end() + len(written), not closed
        tag = _CALL.search(content, end)
    return Unmarked(text, reasoning, tuple(found), cut)


def _call(value: dict[str, object]) -> ToolCall:
    return ToolCall("", str(value["name"]), arguments_text(value.get("arguments", value.get("parameters"))))


class Unmarker:
    """`unmark` for a stream: emits what is sure to be reasoning or text, and the rest at the end."""

    def __init__(self, emit: Emit, *, calls: bool) -> None:
        self._emit, self._calls = emit, calls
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
        whole = unmark(self.content, calls=self._calls)
        self._send_reasoning(whole.reasoning[self._reasoning_sent :])
        self._send_text(whole.text[self._text_sent :])
        for index, call in enumerate(whole.calls if emit_calls else ()):
            self._emit(CallDelta(index, call.name, call.arguments))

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
        if self._calls:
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
