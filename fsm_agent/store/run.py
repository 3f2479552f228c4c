"""A run as users hold it."""

from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, cast

from attrs import field, frozen
from typing_extensions import TypeVar

from fsm_agent.errors import NoOutput, NotFound
from fsm_agent.machine import fold, story
from fsm_agent.machine.facts import Step, reply_in
from fsm_agent.machine.messages import Message, Usage
from fsm_agent.machine.reading import read_typed
from fsm_agent.machine.state import RunState, Status
from fsm_agent.store import inbox, records
from fsm_agent.store.codec import moment
from fsm_agent.store.database import Database, Tx
from fsm_agent.store.inbox import Pending
from fsm_agent.store.records import Head

if TYPE_CHECKING:
    from fsm_agent.drawing import Diagram

T = TypeVar("T", default=str)


@frozen
class Snapshot:
    """A run just after one step."""

    step: Step
    iteration: int
    usage: Usage
    _transcript: list[Message] = field(repr=False, eq=False)
    _length: int = field(repr=False)

    @property
    def state(self) -> str:
        return self.step.dest

    @property
    def messages(self) -> list[Message]:
        """What the model would see next, after the instructions."""
        return self._transcript[: self._length]


def pending_of(tx: Tx, head: Head) -> list[Pending]:
    items = inbox.waiting(tx, head.root)
    if head.parent is None or not items:
        return items
    family = {member.id for member in records.family(tx, head.id)}
    return [item for item in items if item.origin in family]


class Run(Generic[T]):
    """A run as it stood when you got it. One from a listing reads its steps when they are first needed."""

    def __init__(self, database: Database, head: Head, active: bool = False) -> None:
        self._db = database
        self._head = head
        self._read_output: Callable[[str], Any] | None = None
        self.active = active
        """A live process is driving it. A run that is `running` and not active waits for `resume`."""

    @property
    def id(self) -> str:
        return self._head.id

    @property
    def status(self) -> Status:
        return self._head.status

    @property
    def stalled(self) -> bool:
        """It was being driven, and its process died or left it."""
        return self.status == "running" and not self.active and bool(self._head.epoch)

    @property
    def state(self) -> str:
        return self._head.state

    @property
    def stop_reason(self) -> str | None:
        return self._head.stop_reason

    @property
    def error(self) -> str | None:
        """The fault that paused the run, if one did."""
        return self._head.error

    @property
    def usage(self) -> Usage:
        """Over all turns, sub-agents included."""
        return self._head.usage

    @property
    def title(self) -> str:
        """The start of the first task."""
        return self._head.title

    @property
    def parent(self) -> str | None:
        """For a sub-agent's run, the run that called it."""
        return self._head.parent

    @property
    def forked_from(self) -> tuple[str, int] | None:
        """The original's id, and the last step that was copied."""
        return (self._head.forked_from, self._head.forked_at or 0) if self._head.forked_from else None

    @property
    def seq(self) -> int:
        """The number of steps."""
        return self._head.seq

    @property
    def created_at(self) -> datetime:
        return moment(self._head.created_at)

    @property
    def updated_at(self) -> datetime:
        return moment(self._head.updated_at)

    @cached_property
    def steps(self) -> list[Step]:
        def load(tx: Tx) -> Any:
            if records.get(tx, self.id).uid != self._head.uid:
                raise NotFound(f"Run {self.id!r} was deleted.")
            return records.step_rows(tx, self._head)

        return records.decode(self._head, *self._db.read(load))

    @cached_property
    def pending(self) -> list[Pending]:
        """The decisions that it waits for, those of its sub-agents too."""
        return self._db.read(lambda tx: pending_of(tx, self._head)) if self.status == "paused" else []

    @cached_property
    def _folded(self) -> RunState:
        return fold.fold(self.steps)

    @property
    def answer(self) -> str | None:
        """The answer of the latest turn. None until that is done."""
        return self._folded.answer if self.status == "done" else None

    @property
    def output(self) -> T:
        """The answer as the agent's `output` type. Read from a store with no agent, a typed answer is plain JSON."""
        run = self._folded
        if self.status != "done" or not run.answered or run.answer is None:
            why = (run.reply and run.reply.problem) or self.stop_reason
            raise NoOutput(f"Run {self.id!r} has no valid answer: it is {self.status}{f' ({why})' if why else ''}.")
        try:
            return cast(T, (self._read_output or read_typed)(run.answer) if run.setup.typed else run.answer)
        except ValueError as error:
            raise NoOutput(f"The answer of run {self.id!r} does not fit today's output type: {error}") from None

    @property
    def messages(self) -> list[Message]:
        return list(self._folded.messages)

    @property
    def notes(self) -> dict[str, Any]:
        """The latest result of each of the user's states in the latest turn."""
        return dict(self._folded.notes)

    @cached_property
    def trace(self) -> list[dict[str, Any]]:
        return story.trace(self.steps)

    @cached_property
    def cost(self) -> Decimal | None:
        """In US dollars at list prices, sub-agents included. None if any price is unknown."""
        from fsm_agent import prices

        below = self._db.read(lambda tx: records.family(tx, self.id))[1:]
        runs: list[Run[Any]] = [self, *(Run(self._db, head) for head in below)]
        replies = [(reply, step.at) for run in runs for step in run.steps if (reply := reply_in(step.fact))]
        costs = [prices.cost(reply, at) for reply, at in replies]
        # A fork counts the tokens of sub-agents whose runs belong to its original.
        complete = sum((reply.usage for reply, _ in replies), Usage()).total_tokens >= self.usage.total_tokens
        return sum(filter(None, costs), Decimal()) if complete and None not in costs else None

    def replay(self) -> list[Snapshot]:
        """One snapshot a step. No model or tool is called."""
        run, snapshots = RunState(), []
        for step in self.steps:
            fold.apply(run, step)
            snapshots.append(Snapshot(step, run.iteration, run.usage, run.messages, len(run.messages)))
        return snapshots

    def diagram(self, at: int | None = None) -> "Diagram":
        """The table that it ran on, with its path picked out and, if given, its place after step `at`."""
        from fsm_agent.drawing import run_diagram

        return run_diagram(self.steps, at)

    def __repr__(self) -> str:
        ending = self.stop_reason or f"in {self.state}"
        return f"<Run {self.id!r}: {self.status}, {ending}, {self.seq} steps, {self.title[:40]!r}>"


def loaded(
    database: Database,
    head: Head,
    steps: Sequence[Step],
    pending: Sequence[Pending] = (),
    state: RunState | None = None,
    active: bool = False,
) -> Run[Any]:
    """A run whose steps are already in hand."""
    run: Run[Any] = Run(database, head, active)
    run.steps, run.pending = list(steps), list(pending)
    if state:
        run._folded = state
    return run
