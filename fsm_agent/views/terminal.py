"""Steps as coloured lines. Text from a user, a model or a tool can neither move the cursor nor pass for a step."""

import re
import sys
from contextlib import suppress
from os import environ
from typing import Any

import click

from fsm_agent.machine.facts import CallFact, CallStarted, Step
from fsm_agent.machine.messages import Message, to_json
from fsm_agent.machine.state import RunState
from fsm_agent.machine.story import Entry, Narrator
from fsm_agent.models.base import CallDelta, Delta, ReasoningDelta, Retracted

COLOURS = {
    "task": "blue", "thought": "cyan", "action": "yellow", "observation": "green", "error": "red",
    "guidance": "magenta", "note": "magenta", "pause": "bright_yellow", "decision": "bright_yellow",
    "answer": "bright_green", "forced_answer": "bright_yellow", "writing": "cyan", "thinking": "cyan",
}  # fmt: skip
LABEL_WIDTH = 14
INDENT = " " * 5
BRIEF_CHARS = 600
BRIEF_LINES = 8

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Spell out control characters, but for tabs and line breaks."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = sys.maxsize) -> str:
    line = " ".join(safe(text).split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def say(text: str = "", *, end: str = "\n", err: bool = False) -> None:
    """Print styled text. Colour is dropped for a pipe and for $NO_COLOR."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    colour = False if environ.get("NO_COLOR") else True if environ.get("FORCE_COLOR") else None
    click.echo((text + end).encode(encoding, "backslashreplace").decode(encoding), nl=False, err=err, color=colour)


def labelled(label: str, text: str) -> str:
    head = click.style(label.replace("_", " ").ljust(LABEL_WIDTH), fg=COLOURS.get(label), bold=True)
    return INDENT + head + _hanging(text)


def _hanging(text: str) -> str:
    return safe(text).replace("\n", "\n" + INDENT + " " * LABEL_WIDTH)


def call_text(tool: str, arguments: Any) -> str:
    return f"{tool} {arguments if isinstance(arguments, str) else to_json(arguments)}"


def entry_line(entry: Entry, full: bool = False) -> str:
    text = entry.text + " [image]" * len(entry.images)
    if entry.kind == "action":
        text = call_text(entry.tool or "", entry.args)
    elif entry.kind == "pause" and entry.args is not None:
        text = f"{call_text(entry.tool or '', entry.args)}\n{text}"
    brief = "\n".join(text[:BRIEF_CHARS].split("\n")[:BRIEF_LINES])
    if brief != text and not (full or entry.kind in ("answer", "forced_answer", "pause")):
        text = f"{brief}... ({len(text) - len(brief):,} more characters)"
    return labelled(entry.kind, text)


def step_line(step: Step, run: RunState) -> str:
    """`run` stands just after the step."""
    edge = f"{'start' if step.seq == 1 else step.source} -> {step.dest}"
    why = f" [{step.guard}]" if step.guard else ""
    if isinstance(step.fact, CallFact):
        what = "started" if isinstance(step.fact, CallStarted) else type(step.fact).__name__[4:].lower()
        why = f" [{run.calls[step.fact.index].tool} {what}]"
    return click.style(f"{step.seq:>3}  {one_line(edge)}", dim=True) + click.style(
        safe(why).replace("\n", " "), dim=True
    )


def message_line(message: Message) -> str:
    calls = [call_text(call.name, call.arguments) for call in message.calls]
    return labelled(
        message.role, "\n".join(filter(None, [message.content, *calls, *["[image]"] * len(message.images)]))
    )


class Printer:
    """Prints the steps of one run as they are stored, and the model's words as they arrive."""

    def __init__(self) -> None:
        self._narrator = Narrator()
        self._writing: object = None
        """What the open line of deltas belongs to."""

    def on_commit(self, steps: list[Step], start: int, end: int) -> None:
        """Print `steps[start:end]`. Those before are needed to understand them."""
        for step in steps[self._narrator.run.seq : end]:
            entries = self._narrator.tell(step)
            if step.seq > start:
                self._step(step, entries)

    def _step(self, step: Step, entries: list[Entry]) -> None:
        if self._writing:
            entries = [entry for entry in entries if entry.kind not in ("thought", "action")]
        self._print("\n".join([step_line(step, self._narrator.run), *map(entry_line, entries)]) + "\n", None)

    def on_delta(self, delta: Delta) -> None:
        if isinstance(delta, Retracted):
            self._print(labelled("error", f"That reply does not count: {delta.error}") + "\n", None)
            return
        if isinstance(delta, CallDelta):
            part, head, text = f"call {delta.index}", labelled("action", f"{delta.tool} "), delta.arguments
        elif isinstance(delta, ReasoningDelta):
            part, head, text = "thinking", labelled("thinking", ""), delta.reasoning
        else:
            part, head, text = "writing", labelled("writing", ""), delta.text
        self._print(("" if part == self._writing else head) + _hanging(text), part)

    def _print(self, text: str, part: str | None) -> None:
        with suppress(OSError):  # A closed pipe is no reason to break off a run.
            say(("\n" if self._writing and part != self._writing else "") + text, end="")
        self._writing = part
