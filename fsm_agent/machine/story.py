"""A run in words: what each step means to a reader. The trace, the terminal and the viewer all tell it from here."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from fsm_agent.machine import fold
from fsm_agent.machine.facts import (
    Asked,
    BackedOff,
    CallFact,
    CallInterrupted,
    CallRetried,
    CallSuspended,
    Cancelled,
    Compacted,
    Forced,
    Guidance,
    Halted,
    ModelAsked,
    ModelFailed,
    Noted,
    Reply,
    Resumed,
    Step,
    UserMessage,
)
from fsm_agent.machine.messages import Image, to_json
from fsm_agent.machine.reading import as_thought, split_answer
from fsm_agent.machine.setup import DONE, FORCE_ANSWER, OBSERVE
from fsm_agent.machine.state import Call, RunState

Kind = Literal[
    "task", "thought", "action", "observation", "error", "guidance", "note", "pause", "decision", "answer",
    "forced_answer",
]  # fmt: skip


class Entry(NamedTuple):
    """One thing to show. A failed call is an `error` that has `tool` and `call` set."""

    kind: Kind
    text: str = ""
    tool: str | None = None
    args: Any = None
    call: int | None = None
    """The call's place in its reply: set on an action, on its result and on a decision that edited it."""
    images: tuple[Image, ...] = ()
    child: str | None = None
    """The run of a sub-agent."""


class Narrator:
    """Folds steps one by one and says what each added."""

    def __init__(self) -> None:
        self.run = RunState()
        self._offered: str | None = None

    def tell(self, step: Step) -> list[Entry]:
        run = self.run
        fact, asks = step.fact, run.asks
        calls = [run.calls[fact.index]] if isinstance(fact, CallFact) else run.open_calls
        fold.apply(run, step)
        entries = list(self._about(step))
        if isinstance(step.fact, Resumed):
            for ask, decision in zip(asks, step.fact.decisions, strict=True):
                edited = ask.index is not None and run.calls[ask.index].edited and decision.verdict == "approve"
                value = decision.value if isinstance(decision.value, str | None) else to_json(decision.value)
                text = f"{decision.verdict} {ask.tool}" + (f": {value}" if value else "")
                entries.append(Entry("decision", text, ask.tool, decision.value, ask.index if edited else None))
        entries += (_result(call) for call in calls if call.result)
        if self._offered and (step.dest in (OBSERVE, FORCE_ANSWER) or isinstance(step.fact, Cancelled)):
            entries.insert(0, Entry("thought", self._offered))  # An answer that a user's row turned down.
            self._offered = None
        if step.dest == DONE and run.answer is not None:
            entries.append(Entry("forced_answer" if step.source == FORCE_ANSWER else "answer", run.answer))
            self._offered = None
        return entries

    def _about(self, step: Step) -> Iterator[Entry]:
        run = self.run
        match fact := step.fact:
            case UserMessage():
                yield Entry("task", fact.text, images=fact.images)
            case Reply():
                yield from _thoughts(fact, is_answer=run.answered or fact.finish == "refusal")
                self._offered = run.answer if run.answered else None
                for call in run.calls:
                    yield Entry("action", tool=call.tool, args=call.arguments, call=call.index)
            case Forced():
                yield Entry("guidance", fact.prompt)
                yield from _thoughts(fact.reply, is_answer=True)
            case Guidance():
                yield Entry("guidance", fact.text)
            case ModelFailed():
                yield Entry("error", f"{fact.model}: {fact.error}")
            case BackedOff():
                yield Entry("note", f"Waited {fact.seconds:g} s. Next: {fact.model}")
            case Compacted():
                yield Entry("note", f"Compacted to {len(run.messages)} messages. {fact.note}".strip())
            case Halted():
                yield Entry("error", fact.error)
            case CallRetried():
                yield Entry("note", f"Retrying after {fact.error}", run.calls[fact.index].tool)
            case CallInterrupted():
                yield Entry(
                    "note", "The call was interrupted: it started and has no result.", run.calls[fact.index].tool
                )
            case CallSuspended(child=str()):
                yield Entry("pause", "The sub-agent is paused.", run.calls[fact.index].tool, child=fact.child)
            case Asked():
                if fact.error:
                    yield Entry("error", fact.error)
                for ask in fact.asks:
                    yield Entry("pause", ask.reason, ask.tool, None if ask.index is None else ask.arguments)
            case ModelAsked():
                yield Entry("guidance", fact.prompt)
            case Noted():
                if fact.value is not None:
                    yield Entry("note", fact.value if isinstance(fact.value, str) else to_json(fact.value))
                if fact.message and not fact.reply:
                    yield Entry("guidance", fact.message)
            case Cancelled():
                yield Entry("note", "Cancelled.")


def _thoughts(reply: Reply, is_answer: bool) -> Iterator[Entry]:
    for text in (reply.reasoning.strip(), split_answer(reply.text)[0] if is_answer else as_thought(reply.text)):
        if text:
            yield Entry("thought", text)


def _result(call: Call) -> Entry:
    assert call.result
    kind: Kind = "error" if call.failed else "observation"
    return Entry(kind, call.result.content, call.tool, None, call.index, call.result.images, call.result.child)


def trace(steps: Iterable[Step]) -> list[dict[str, Any]]:
    """Thoughts, actions, observations and answers. A reply's observations stand in the order of its actions."""
    narrator = Narrator()
    items: list[dict[str, Any]] = []
    actions: list[dict[str, Any]] = []
    results: dict[int, dict[str, Any]] = {}

    def flush() -> None:
        items.extend(results[index] for index in sorted(results))
        results.clear()

    for step in steps:
        for entry in narrator.tell(step):
            if entry.kind == "action":
                if entry.call == 0:
                    flush()
                    actions.clear()
                actions.append({"type": "action", "tool": entry.tool, "args": copy.deepcopy(entry.args)})
                items.append(actions[-1])
            elif entry.call is not None and entry.kind == "decision":
                actions[entry.call] |= {"args": copy.deepcopy(entry.args), "edited": True}
            elif entry.call is not None:
                results[entry.call] = {"type": "observation", "content": entry.text}
            elif entry.kind in ("thought", "answer", "forced_answer"):
                flush()
                items.append({"type": entry.kind, "content": entry.text})
    flush()
    return items
