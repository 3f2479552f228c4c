"""Replaying a run in the terminal."""

from collections.abc import Sequence

import click

from fsm_agent.machine import fold
from fsm_agent.machine.facts import Step
from fsm_agent.machine.story import Narrator
from fsm_agent.views.terminal import entry_line, labelled, message_line, say, step_line

KEYS = "space or right: next   left: back   f: in full   e: to the end   q: quit"
NEXT = (" ", "\r", "\n", "n", "\x1b[C", "\x1b[B", "\xe0M", "\xe0P")
BACK = ("b", "p", "\x1b[D", "\x1b[A", "\xe0K", "\xe0H")
END = ("e", "\x1b[F", "\x1b[4~", "\xe0O")
QUIT = ("q", "\x1b", "")


def in_brief(steps: Sequence[Step]) -> list[str]:
    """One block of lines a step."""
    narrator, blocks = Narrator(), []
    for step in steps:
        entries = narrator.tell(step)
        blocks.append("\n".join([step_line(step, narrator.run), *map(entry_line, entries)]))
    return blocks


def in_full(steps: Sequence[Step], seq: int) -> str:
    """Why the step was taken, all that it added, and the transcript just after it."""
    narrator, step = Narrator(), steps[seq - 1]
    narrator.run = run = fold.fold(steps[: seq - 1])
    entries = narrator.tell(step)
    why = run.setup.meaning(step.source, step.guard) if step.guard else "No other guard held."
    spent = f"turn {run.turn}, iteration {run.iteration}, {run.usage.total_tokens:,} tokens"
    return "\n".join(
        [
            step_line(step, run),
            labelled("why", f"{step.guard or 'otherwise'}: {why}"),
            labelled("when", f"{step.at.astimezone():%Y-%m-%d %H:%M:%S}, {spent}"),
            *(entry_line(entry, full=True) for entry in entries),
            click.style("\nWhat the model sees", bold=True),
            labelled("system", run.setup.system),
            *map(message_line, run.messages),
        ]
    )


def by_key(steps: Sequence[Step]) -> None:
    blocks, at = in_brief(steps), 0
    say(click.style(f"{len(steps)} steps.   {KEYS}", dim=True))
    say(blocks[0])
    while (key := click.getchar()) not in QUIT:
        if key == "f":
            say(in_full(steps, at + 1))
        elif key in BACK and at > 0:
            at -= 1
            say(blocks[at])
        elif key in END or (key in NEXT and at == len(blocks) - 1):
            say("\n".join([*blocks[at + 1 :], click.style("End of the run.", dim=True)]))
            return
        elif key in NEXT:
            at += 1
            say(blocks[at])
