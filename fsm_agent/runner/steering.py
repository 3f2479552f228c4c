"""Nudge and Recover: the states that put the model, or a failed model call, back on course."""

import asyncio
import random

from fsm_agent.errors import ModelError
from fsm_agent.machine.facts import BackedOff, Guidance, Halted, ModelFailed
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.setup import BUILT_IN, Limits
from fsm_agent.machine.state import RunState
from fsm_agent.runner.prompts import Prompts, fill
from fsm_agent.runner.session import Session


async def nudge(session: Session) -> Guidance:
    return guidance(session.run, session.kit.prompts)


async def recover(session: Session) -> Guidance | BackedOff | Halted | None:
    run, models = session.run, session.kit.models
    if not isinstance(failure := run.fact, ModelFailed):
        return guidance(run, session.kit.prompts)
    if failure.overflow:
        return None
    if run.model_index >= len(models):
        error = f"The model {failure.model} failed: {failure.error}"
        session.halt = ModelError(error)
        return Halted(error)
    seconds = 0.0
    if run.failures:  # Otherwise the next model takes over, and that one owes us no wait.
        seconds = backoff(session.kit.limits, run.failures) if failure.retry_after is None else failure.retry_after
        await session.checkpoint()
        with session.stoppable():
            await asyncio.sleep(seconds)
    return BackedOff(round(seconds, 3), models[run.model_index].name)


def backoff(limits: Limits, failures: int) -> float:
    return min(limits.backoff * 2.0 ** min(failures - 1, 16), 60) * random.uniform(0.75, 1)


def guidance(run: RunState, prompts: Prompts) -> Guidance:
    """What to tell the model, by the row that led here."""
    reply = run.reply
    if run.source not in BUILT_IN:
        note = run.notes.get(run.source)
        said = note if isinstance(note, str) else "" if isinstance(note, bool | None) else to_json(note)
        text = fill(prompts.sent_back, check=run.source, note=said)
    elif run.guard == "repeating":
        text = prompts.repeating
    elif run.guard == "tool_failed":
        text = fill(prompts.tool_failed, tools=", ".join(dict.fromkeys(call.tool for call in run.calls if call.failed)))
    elif run.guard == "no_answer" and reply:
        invalid = reply.problem and fill(prompts.invalid_output, problem=reply.problem)
        text = prompts.cut_off if reply.finish == "length" else invalid or prompts.no_answer
    else:
        text = fill(prompts.sent_back, check=run.guard or run.source, note=run.setup.meaning(run.source, run.guard))
    return Guidance(text)
