"""What the model saw at each step, without a copy of the transcript for each."""

from typing import Any, NamedTuple

from fsm_agent.machine import guards
from fsm_agent.machine.facts import Forced, ModelFailed, Noted, Reply, Step
from fsm_agent.machine.messages import Message
from fsm_agent.machine.setup import THINK
from fsm_agent.machine.state import RunState

COLOURS = {"user": "task", "assistant": "thought", "tool": "observation"}


class View(NamedTuple):
    """The first `length` messages of one transcript, and then `prompt` if there is one."""

    transcript: int
    length: int
    prompt: str = ""


class Contexts:
    """A transcript only grows, until a compaction starts the next. Each message is kept once."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.transcripts: list[list[int]] = []
        self._current: list[Message] | None = None
        self._places: dict[int, tuple[int, Message]] = {}  # Holding the message keeps its id from being reused.

    def of(self, run: RunState, prompt: str = "") -> View:
        if run.messages is not self._current:
            self._current = run.messages
            self.transcripts.append([])
        latest = self.transcripts[-1]
        latest += map(self._place, run.messages[len(latest) :])
        return View(len(self.transcripts) - 1, len(latest), prompt)

    def sent(self, before: RunState, step: Step) -> View | None:
        """The request that `step` sent, if it sent one and the journal has all of it."""
        match step.fact:
            case Forced(prompt=prompt):
                return self.of(before, prompt)
            case Reply() | ModelFailed() if step.source == THINK:
                return self.of(before)
            case Noted() | ModelFailed() if before.model_question and step.source == before.unfinished:
                trimmed = before.open_calls or guards.context_full(before, before.setup.limits)
                return None if trimmed else self.of(before, before.model_question.prompt)
        return None

    def _place(self, message: Message) -> int:
        if id(message) not in self._places:
            self._places[id(message)] = len(self.messages), message
            self.messages.append(
                {
                    "kind": "error" if message.failed else COLOURS[message.role],
                    "role": message.role,
                    "text": message.content,
                    "calls": [f"{call.name}({call.arguments})" for call in message.calls],
                    "images": [image.url for image in message.images],
                }
            )
        return self._places[id(message)][0]
