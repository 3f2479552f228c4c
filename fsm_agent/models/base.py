"""What the runner asks of a model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from attrs import field, frozen

from fsm_agent.machine.facts import ModelFailed, Reply
from fsm_agent.machine.messages import Message, ToolCall
from fsm_agent.machine.setup import ToolSpec


@frozen
class Request:
    """One model call: `system`, then `messages`, then `tail`."""

    system: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    """The same tuple object for as long as the tools are the same."""
    tail: tuple[Message, ...] = ()
    """Messages for this request alone."""
    allow_calls: bool = True
    memo: dict[object, Any] = field(factory=dict, repr=False, eq=False)
    """A model's scratch space. Between requests that share one, `messages` has only grown at its end."""


@frozen
class TextDelta:
    """The next piece of the reply's text: a thought before a call, or the answer."""

    text: str


@frozen
class ReasoningDelta:
    """The next piece of a reasoning model's thinking."""

    reasoning: str


@frozen
class CallDelta:
    """The next piece of the arguments of the reply's call number `index`."""

    index: int
    tool: str
    arguments: str


@frozen
class Retracted:
    """The reply broke off, or what was shown of it does not count. Discard the deltas since the last step."""

    error: str


Delta = TextDelta | ReasoningDelta | CallDelta | Retracted
Emit = Callable[[Delta], None]


def emit_rest(emit: Emit, reasoning: str, text: str, calls: Sequence[ToolCall]) -> None:
    """Emit the parts of a reply that could not be streamed."""
    if reasoning:
        emit(ReasoningDelta(reasoning))
    if text:
        emit(TextDelta(text))
    for index, call in enumerate(calls):
        emit(CallDelta(index, call.name, call.arguments))


class ModelFailure(Exception):
    """How a model reports that it has no reply. The message must hold no secret."""

    def __init__(
        self, error: str, *, transient: bool = False, overflow: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(error)
        self.fact = ModelFailed(error, transient, overflow, retry_after)


@runtime_checkable
class Model(Protocol):
    """Anything with a name that can reply."""

    @property
    def name(self) -> str: ...

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        """Make one attempt, streamed to `emit` if that is given, and raise `ModelFailure` if it fails.

        The runner retries, replaces empty and repeated call ids, maps wire names back to tools, and estimates
        the usage if it is left at zero.
        """
        ...
