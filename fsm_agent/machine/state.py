"""Where a run stands. The fold builds it; guards, handlers and users' states only read it."""

import hashlib
from typing import Any, Literal

from attrs import Factory, define

from fsm_agent.machine.facts import Ask, CallFinished, Decision, Fact, ModelAsked, ModelFailed, Reply, UserMessage
from fsm_agent.machine.messages import Message, ToolCall, Usage
from fsm_agent.machine.reading import signature
from fsm_agent.machine.repeats import Repeats
from fsm_agent.machine.setup import DONE, PAUSED, Limits, Setup

Status = Literal["running", "paused", "done", "cancelled"]


@define
class Call:
    """A call of the latest reply, and how far it has got."""

    index: int
    written: ToolCall
    arguments: Any
    """What it runs with. The model's raw text, if that is no JSON object."""
    effect: str | None = None
    running: bool = False
    attempts: int = 0
    interrupted: bool = False
    question: str | None = None
    child: str | None = None
    decision: Decision | None = None
    asked: Ask | None = None
    edited: bool = False
    spent: Usage = Usage()
    result: CallFinished | None = None
    result_id: int = 0

    @property
    def tool(self) -> str:
        return self.written.name

    @property
    def failed(self) -> bool:
        return self.result is not None and self.result.outcome in ("error", "unknown")

    @property
    def digest(self) -> str:
        return self.effect or digest(self.tool, self.arguments)


def digest(tool: str, arguments: Any) -> str:
    """Names a side effect without holding its text, which a fork must not keep once the original is deleted."""
    return hashlib.sha256(signature(tool, arguments).encode()).hexdigest()[:24]


@define(repr=False)
class RunState:
    """A run as of one step."""

    seq: int = 0
    state: str = DONE
    source: str = DONE
    guard: str | None = None
    fact: Fact | None = None
    """The newest fact. For a guard, the one that the state being left has just produced."""
    setup: Setup = Setup()
    usage: Usage = Usage()
    notes: dict[str, Any] = Factory(dict)
    """The latest result of each of the user's states in this turn."""

    # The transcript
    messages: list[Message] = Factory(list)
    """What the model sees. It only grows; compaction puts a new list in its place."""
    held: list[Message] = Factory(list)
    """Messages that wait until every call has its result."""
    task_index: int = 0
    message_tokens: int = 0
    uncounted_tokens: int = 0
    """By how much the provider's last count was above ours."""
    results: dict[int, str] = Factory(dict)
    excerpted: bool = False
    call_ids: set[str] = Factory(set)

    # The turn
    opening: UserMessage = UserMessage("")
    had_deps: bool = False
    turn: int = 0
    iteration: int = 0
    turn_tokens: int = 0
    idle_laps: int = 0
    visits: dict[str, int] = Factory(dict)
    repeats: Repeats = Factory(Repeats)
    forced: str | None = None
    answer: str | None = None
    """Before Done, the answer that the latest reply offers."""
    answered: bool = False
    """Whether `answer` is a whole and valid one."""
    stop_reason: str | None = None

    # The latest reply
    reply: Reply | None = None
    reply_seq: int = 0
    calls: list[Call] = Factory(list)
    closed: int = 0
    """How many of the calls have their result in `messages`."""

    # Failures of the model
    failure: ModelFailed | None = None
    failures: int = 0
    model_index: int = 0
    overflowed: bool = False

    # Pauses
    asks: tuple[Ask, ...] = ()
    error: str | None = None
    unfinished: str | None = None
    """Act or the user's state that a pause or a failure has to return to."""
    decision: Decision | None = None
    """For a user's state."""
    model_question: ModelAsked | None = None

    # Side effects that must not run again unasked, by digest
    doubtful: set[str] = Factory(set)
    inherited: set[str] = Factory(set)

    @property
    def task(self) -> str:
        """The user's message that began this turn."""
        return self.opening.text

    @property
    def status(self) -> Status:
        if self.state == DONE:
            return "cancelled" if self.stop_reason == "cancelled" else "done"
        return "paused" if self.state == PAUSED else "running"

    @property
    def context_tokens(self) -> int:
        """The size of the next request."""
        return self.setup.tokens + self.message_tokens + self.uncounted_tokens

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.calls[self.closed :] if call.result is None]

    def over_budget(self, limits: Limits) -> bool:
        return limits.token_budget is not None and self.turn_tokens >= limits.token_budget

    def has_side_effect(self, call: Call) -> bool:
        tool = self.setup.tools_by_name.get(call.tool)
        return tool is not None and not tool.idempotent

    def __repr__(self) -> str:
        return f"<RunState at step {self.seq} in {self.state}, turn {self.turn}, iteration {self.iteration}>"
