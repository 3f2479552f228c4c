"""The one new thing that a step adds to a run. These classes are the stored format: see docs/store.md."""

from datetime import datetime
from typing import Any, Literal

from attrs import field, frozen

from fsm_agent.machine.messages import Image, Opaque, ToolCall, Usage
from fsm_agent.machine.setup import Setup

Outcome = Literal["ok", "error", "rejected", "unknown", "skipped"]
Verdict = Literal["approve", "reject", "resolve"]
AskKind = Literal["approval", "interrupted", "question"]


@frozen
class UserMessage:
    """The task, or the next message. It starts a turn."""

    text: str
    images: tuple[Image, ...] = ()
    key: str | None = None
    with_deps: bool = field(default=False, eq=False)


@frozen
class Reply:
    """What the model said."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    finish: Literal["stop", "length", "refusal"] = "stop"
    """`length`: the output limit cut it off. `refusal`: `text` is the refusal's wording."""
    reasoning: str = ""
    opaque: Opaque | None = None
    model: str = ""
    provider: str = ""
    """Whose prices apply: "openai", "anthropic", "local", or the host of another server."""
    problem: str = ""
    """Why the text is not a valid typed answer."""


@frozen
class Forced:
    """The demand for an answer, and the reply to it."""

    prompt: str
    reply: Reply


@frozen
class ModelFailed:
    """A model call gave no reply."""

    error: str
    transient: bool = False
    overflow: bool = False
    retry_after: float | None = None
    model: str = ""


@frozen
class BackedOff:
    """Recover waited, and will try this model next."""

    seconds: float
    model: str


@frozen
class Guidance:
    """Words for the model from Nudge or Recover."""

    text: str


@frozen
class Compacted:
    """Messages before `keep_from`, but for the task, gave way to `note`. Results that stay are cut to `clip`."""

    keep_from: int
    note: str = ""
    clip: int | None = None
    summary: Reply | None = None
    """The cost of the model call that wrote the note."""


@frozen
class Halted:
    """A fault that a resume may get past."""

    error: str


@frozen
class CallStarted:
    """Call number `index` of the latest reply is about to run, with `arguments` if they differ from those written."""

    index: int
    arguments: dict[str, Any] | None = None
    effect: str | None = None
    """The call's digest, if some of its arguments were made by default factories and so do not count."""


@frozen
class CallFinished:
    """A call has its result. `usage` is all that a sub-agent spent on it."""

    index: int
    content: str
    outcome: Outcome = "ok"
    images: tuple[Image, ...] = ()
    usage: Usage | None = None
    child: str | None = None
    doubtful: tuple[str, ...] = ()
    """Digests of the sub-agent's calls whose outcome is unknown."""


@frozen
class CallRetried:
    """An attempt failed, and there will be another."""

    index: int
    error: str


@frozen
class CallInterrupted:
    """A call was found with a start and no result."""

    index: int


@frozen
class CallSuspended:
    """A call waits for the answer to a question, or for a sub-agent that paused."""

    index: int
    question: str | None = None
    usage: Usage | None = None
    child: str | None = None


@frozen
class Ask:
    """One thing for a person to decide. `index` is the call, or None for a user's state, which `tool` then names."""

    kind: AskKind
    index: int | None
    tool: str
    arguments: dict[str, Any]
    reason: str


@frozen
class Asked:
    """The run waits for these decisions and for its paused sub-agents."""

    asks: tuple[Ask, ...] = ()
    error: str = ""
    with_deps: bool = field(default=False, eq=False)


@frozen
class Decision:
    """A person's answer to an `Ask`. `value` is the edited arguments, the reason or the result."""

    verdict: Verdict
    value: Any
    at: datetime


@frozen
class Resumed:
    """The pause is over. There is one decision for each ask, in order."""

    decisions: tuple[Decision, ...] = ()


@frozen
class ModelAsked:
    """A user's state has a question for the model."""

    prompt: str
    share: bool = False


@frozen
class Noted:
    """A user's state is finished. `value` becomes its note, and `message` goes to the model."""

    value: Any = None
    message: str = ""
    reply: Reply | None = None
    """The cost of the model call that wrote the note."""


@frozen
class Cancelled:
    """The turn was called off. The fields are what its sub-agents had yet to report, as in `CallFinished`."""

    usage: Usage | None = None
    doubtful: tuple[str, ...] = ()


CallFact = CallStarted | CallFinished | CallRetried | CallInterrupted | CallSuspended
Fact = (
    UserMessage
    | Reply
    | Forced
    | ModelFailed
    | BackedOff
    | Guidance
    | Compacted
    | Halted
    | CallFact
    | Asked
    | Resumed
    | ModelAsked
    | Noted
    | Cancelled
)


def reply_in(fact: Fact | None) -> Reply | None:
    """The model call that a fact paid for, if any."""
    match fact:
        case Reply():
            return fact
        case Forced(reply=reply) | Noted(reply=reply) | Compacted(summary=reply):
            return reply
    return None


@frozen
class Step:
    """One transition: a row of the journal. A new run rests in Done, so step 1 leads from Done to Observe."""

    seq: int
    source: str
    dest: str
    guard: str | None
    fact: Fact | None
    at: datetime
    setup: Setup | None = field(default=None, eq=False)
    """Set on a run's first step, and wherever a changed agent took over."""
    inherited: tuple[str, ...] | None = field(default=None, eq=False)
    """Digests of side effects that another run began. Set on a fork's last copied step, and a sub-agent's first."""

    def __repr__(self) -> str:
        guard = f" [{self.guard}]" if self.guard else ""
        fact = f" {self.fact!r}" if self.fact else ""
        return f"<Step {self.seq}: {self.source} -> {self.dest}{guard}{fact}>"
