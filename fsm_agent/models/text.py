"""Tool use in plain text, for models that have no tool API."""

import re
from collections.abc import Sequence

from attrs import define, evolve, field

from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Message
from fsm_agent.models.base import Delta, Emit, Model, ReasoningDelta, Request, Retracted, TextDelta, emit_rest
from fsm_agent.models.encoding import once_for
from fsm_agent.models.local import LocalModel
from fsm_agent.models.markup import unmark
from fsm_agent.models.react_actions import LABEL, ToolFinder, kind_of
from fsm_agent.models.react_format import BARE_FINISH, Turn, answer_label, read_turn, write_turn

TEXT_PROMPT = """\
You have these tools:

{tools}

To use a tool, write these three lines and stop:

Thought: what you need next, and why
Action: the name of one tool
Action Input: its input, as a JSON object

The tool's result comes back as "Observation:". Never write an observation yourself. When you know the answer, write:

Thought: I now know the final answer.
Final Answer: the answer"""
NO_MORE_ACTIONS = 'Write no further action. Reply with "Final Answer:" and the answer.'


@define
class _Rendered:
    """The first `count` messages as text. The last of them waits in `open`, as the next may have to join it."""

    count: int = 0
    closed: list[Message] = field(factory=list)
    open: Message | None = None
    memo: dict[object, object] = field(factory=dict)


class TextProtocol:
    """Gives any model tools through Thought / Action / Observation lines.

    `prompt` replaces the explanation of the format. `{tools}` in it stands for the list of tools.
    """

    def __init__(self, model: Model, prompt: str | None = None) -> None:
        if not isinstance(model, Model):
            raise UsageError("TextProtocol wraps a model object. For a name, use Agent(name, protocol='text').")
        if not isinstance(prompt, str | None):
            raise UsageError(f"The text protocol's prompt must be a string, not {type(prompt).__name__}.")
        # Servers get no stop sequence, as some models refuse one.
        self.model = model.stopping_at("\nObservation:") if isinstance(model, LocalModel) else model
        self.prompt = TEXT_PROMPT if prompt is None else prompt if "{tools}" in prompt else prompt + "\n\n{tools}"

    @property
    def name(self) -> str:
        return self.model.name

    def __repr__(self) -> str:
        return f"TextProtocol({self.model!r})"

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        finder = once_for(request.tools, ToolFinder.of)
        gate = _Gate(emit) if emit else None
        reply = await self.model.reply(self._as_text(request, finder), gate.take if gate else None)
        turn = read_turn(reply.text, finder)
        if not turn.calls and (tagged := unmark(reply.text, request.tools)).calls:
            turn = Turn(tagged.text, tagged.calls)  # A model that was trained on tags falls back to them.
        # With no tools on offer, as when a summary is asked for, actions and observations are only being quoted.
        quoted = not request.tools and (turn.calls or turn.whole)
        if reply.finish != "refusal" and not reply.calls and not quoted:
            # What a provider signed no longer matches the text, and is not needed without native calls.
            finish = "stop" if turn.whole else reply.finish
            reply = evolve(reply, text=turn.text, calls=turn.calls, finish=finish, opaque=None)
        if gate:
            gate.finish(reply)
        return reply

    def _as_text(self, request: Request, finder: ToolFinder) -> Request:
        past = request.memo.setdefault(self, _Rendered())
        closed, past.open = _render(past.open, request.messages[past.count :])
        past.closed += closed
        past.count = len(request.messages)
        demand = (Message("user", NO_MORE_ACTIONS),) if request.tools and not request.allow_calls else ()
        tail, last = _render(past.open, request.tail + demand)
        explanation = self.prompt.replace("{tools}", finder.listing) if request.tools else ""
        system = "\n\n".join(filter(None, (request.system, explanation)))
        return Request(system, past.closed, tail=(*tail, last) if last else (), memo=past.memo)


def _render(last: Message | None, messages: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """Messages whose roles alternate, as the chat templates of such models demand. The last is returned apart."""
    closed = []
    for message in messages:
        if message.role == "assistant":
            plain = Message("assistant", write_turn(message))
        else:
            plain = Message(
                "user", ("Observation: " if message.role == "tool" else "") + message.content, message.images
            )
        if last and last.role == plain.role:
            plain = Message(plain.role, f"{last.content}\n\n{plain.content}", last.images + plain.images)
        elif last:
            closed.append(last)
        last = plain
    return closed, last


_LABEL_WORDS = ("action input", "action_input", "observation", "final answer", "final_answer", "finish")
_LONGEST_LABEL = 48
_AROUND_LABEL = re.compile(r"^[\W\d_]+|[\W\d_]+$")
_PAST_LABEL = re.compile(r"[\s*_`]*[^\s*_`]")


class _Gate:
    """Lets the thought and then the answer through as they are written.

    From any other label on, only the finished reply tells. If that is not what was shown, it takes its place.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._text = self._shown = ""
        self._read = 0
        self._answering = self._shut = False

    def take(self, delta: Delta) -> None:
        if isinstance(delta, ReasoningDelta):
            self._emit(delta)
        elif isinstance(delta, TextDelta) and not self._shut:
            self._text += delta.text
            if not (self._answering and delta.text.isspace()):  # An answer's last spaces are held back anyway.
                self._advance()

    def finish(self, reply: Reply) -> None:
        if reply.text.startswith(self._shown):
            emit_rest(self._emit, "", reply.text[len(self._shown) :], reply.calls)
        else:
            self._emit(Retracted("An action followed the answer." if reply.calls else "The reply was read anew."))
            emit_rest(self._emit, reply.reasoning, reply.text, reply.calls)

    def _advance(self) -> None:
        text = self._text
        label = next((each for each in LABEL.finditer(text, self._read) if kind_of(each) != "thought"), None)
        stop = label or BARE_FINISH.search(text, self._read)
        piece = text[self._read : stop.start() if stop else self._undecided()]
        piece = piece.rstrip() if self._answering else piece
        self._read += len(piece)
        self._show(piece)
        if not label or self._answering or kind_of(label) != "finalanswer" or text.lstrip()[0] in "{[":
            self._shut = stop is not None
        elif _PAST_LABEL.match(text, label.end()):  # Until then, more of the label's own markup may come.
            self._show(answer_label(self._shown))
            self._read, self._answering = len(text) - len(text[label.end() :].lstrip()), True
            self._advance()

    def _undecided(self) -> int:
        """Where the text's end may be the start of a label."""
        text = self._text
        for at in range(max(self._read, len(text) - _LONGEST_LABEL), len(text)):
            if at == 0 or text[at - 1] == "\n" or (text[at - 1] in " \t" and text[at] in "*AOF"):
                word = _AROUND_LABEL.sub("", text[at:]).lower()
                if any(label.startswith(word) for label in _LABEL_WORDS):
                    return at
        return len(text)

    def _show(self, text: str) -> None:
        if text:
            self._shown += text
            self._emit(TextDelta(text))
