"""Tool use in plain text, for models that have no tool API."""

from collections.abc import Sequence

from attrs import define, evolve, field

from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Message
from fsm_agent.models.base import CallDelta, Delta, Emit, Model, ReasoningDelta, Request, TextDelta
from fsm_agent.models.encoding import once_for
from fsm_agent.models.local import LocalModel
from fsm_agent.models.react_actions import LABEL, Toolbox, kind_of
from fsm_agent.models.react_format import BARE_FINISH, read_turn, write_turn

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
        toolbox = once_for(request.tools, Toolbox.of)
        gate = _Gate(emit) if emit else None
        reply = await self.model.reply(self._as_text(request, toolbox), gate.take if gate else None)
        turn = read_turn(reply.text, toolbox)
        # With no tools on offer, as when a summary is asked for, actions and observations are only being quoted.
        quoted = not request.tools and (turn.calls or turn.whole)
        if reply.finish != "refusal" and not reply.calls and not quoted:
            # What a provider signed no longer matches the text, and is not needed without native calls.
            finish = "stop" if turn.whole else reply.finish
            reply = evolve(reply, text=turn.text, calls=turn.calls, finish=finish, opaque=None)
        if gate:
            gate.finish(reply)
        return reply

    def _as_text(self, request: Request, toolbox: Toolbox) -> Request:
        past = request.memo.setdefault(self, _Rendered())
        closed, past.open = _render(past.open, request.messages[past.count :])
        past.closed += closed
        past.count = len(request.messages)
        demand = (Message("user", NO_MORE_ACTIONS),) if request.tools and not request.allow_calls else ()
        tail, last = _render(past.open, request.tail + demand)
        explanation = self.prompt.replace("{tools}", toolbox.listing) if request.tools else ""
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


class _Gate:
    """Lets a thought through as it is written. From the first other label on, only the finished reply tells."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._text = ""
        self._sent = 0
        self._shut = False

    def take(self, delta: Delta) -> None:
        if isinstance(delta, ReasoningDelta):
            self._emit(delta)
        elif isinstance(delta, TextDelta) and not self._shut:
            self._text += delta.text
            labels = (label.start() for label in LABEL.finditer(self._text, self._sent) if kind_of(label) != "thought")
            end = next(labels, None)
            if end is None and (finish := BARE_FINISH.search(self._text, self._sent)):
                end = finish.start()
            self._shut = end is not None
            self._send(self._text[self._sent : self._undecided() if end is None else end])

    def finish(self, reply: Reply) -> None:
        if reply.text.startswith(self._text[: self._sent]):
            self._send(reply.text[self._sent :])
        for index, call in enumerate(reply.calls):
            self._emit(CallDelta(index, call.name, call.arguments))

    def _undecided(self) -> int:
        """Where the text's end may be the start of a label."""
        text = self._text
        for at in range(max(self._sent, len(text) - _LONGEST_LABEL), len(text)):
            if at == 0 or text[at - 1] == "\n" or (text[at - 1] in " \t" and text[at] in "*AOF"):
                word = text[at:].lstrip(" \t>#*_`-.)0123456789").rstrip(" #*_`0123456789").lower()
                if any(label.startswith(word) for label in _LABEL_WORDS):
                    return at
        return len(text)

    def _send(self, text: str) -> None:
        if text:
            self._sent += len(text)
            self._emit(TextDelta(text))
