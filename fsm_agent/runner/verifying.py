"""Comparing a stored run with today's agent. No model and no tool is called."""

import difflib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import asdict, evolve

from fsm_agent.errors import Diverged
from fsm_agent.machine import fold
from fsm_agent.machine.facts import (
    Ask,
    Asked,
    CallFinished,
    CallStarted,
    Compacted,
    Fact,
    Forced,
    Guidance,
    Reply,
    Step,
)
from fsm_agent.machine.setup import ACT, Setup
from fsm_agent.machine.state import Call, RunState
from fsm_agent.runner import compacting, steering, thinking
from fsm_agent.runner.delegating import within_budget
from fsm_agent.runner.kit import Kit, Loaded
from fsm_agent.runner.planning import plan
from fsm_agent.store.exports import Exported


def verify(kit: Kit, steps: Sequence[Step]) -> None:
    """Raise `Diverged` at the first step where today's table and guards would go another way."""
    for _ in _walk(kit, steps, RunState()):
        pass


def _walk(kit: Kit, steps: Sequence[Step], run: RunState) -> Iterator[Step]:
    """Yields each step while `run` stands just before it."""
    for step in steps:
        if step.source not in kit.machine.names:
            raise Diverged(f"Step {step.seq} leaves the state {step.source}, which today's table lacks.", step.seq)
        if step.setup:
            fold.adopt(run, evolve(step.setup, limits=kit.limits))
        yield step
        fold.absorb(run, _judged_today(kit, step.fact))
        edge = kit.machine.chooser.choose(run, kit.limits)
        if (edge.dest, edge.guard) != (step.dest, step.guard):
            raise Diverged(
                f"At step {step.seq} the run went from {step.source} to {step.dest} ({step.guard or 'otherwise'}). "
                f"Today it would go to {edge.dest} ({edge.guard or 'otherwise'}).",
                step.seq,
            )
        fold.move(run, step)


def _judged_today(kit: Kit, fact: Fact | None) -> Fact | None:
    return thinking.with_problem(kit, fact) if kit.output and isinstance(fact, Reply) and not fact.calls else fact


async def compare(kit: Kit, runs: Sequence[Exported], run_id: str) -> None:
    """As `verify`, and also compare all that the model would be sent and which calls would run, sub-agents too."""
    steps = next((each.steps for each in runs if each.head.id == run_id), [])
    parts, run, recorded = await kit.load(), RunState(), RunState()
    children: dict[int, Kit] = {}
    for step in _walk(kit, steps, run):
        # `submit` stores the task before any MCP server is asked. The next step then has the setup that was used.
        if step.setup and not (step.seq == 1 and steps[1:] and steps[1].setup):
            _same_setup(step, step.setup, parts.setup)
        if run.message_tokens != recorded.message_tokens:
            _same(step, "The transcript", *("\n".join(m.content for m in each.messages) for each in (recorded, run)))
        fold.apply(recorded, step)
        match fact := step.fact:
            case Guidance():
                _same(step, f"The prompt of {step.source}", fact.text, steering.guidance(run, kit.prompts).text)
            case Forced():
                _same(step, "The prompt of ForceAnswer", fact.prompt, thinking.force_prompt(run, kit.prompts))
            case Compacted(summary=None):
                _same(step, "The compaction", repr(fact), repr(compacting.plan_cut(run, kit.limits, kit.prompts)))
            case CallFinished(child=str(child)) if fact.index in children:
                await _same_child(step, run.calls[fact.index], children.pop(fact.index), runs, child)
            case CallStarted() | CallFinished() if not run.calls[fact.index].running:
                await _same_plan(step, run, fact.index, fact, kit, parts)
                call = run.calls[fact.index]
                if (tool := parts.toolbox.get(call.tool)) and tool.agent:
                    children[call.index] = within_budget(tool.agent(), run, call, parts.toolbox)
            case Asked() if step.source == ACT:
                for ask in fact.asks:
                    await _same_plan(step, run, ask.index or 0, ask, kit, parts)
    for call in run.open_calls:
        if call.child and call.index in children:
            await _same_child(steps[-1], call, children[call.index], runs, call.child)


async def _same_child(step: Step, call: Call, kit: Kit, runs: Sequence[Exported], run_id: str) -> None:
    try:
        await compare(kit, runs, run_id)
    except Diverged as error:
        raise Diverged(f"In the sub-agent {call.tool}: {error}", step.seq) from None


async def _same_plan(step: Step, run: RunState, index: int, then: object, kit: Kit, parts: Loaded) -> None:
    def told(outcome: object) -> str:
        if isinstance(outcome, Ask):
            return f"It waits for a person ({outcome.kind})."
        return f"It does not run: {outcome.content}" if isinstance(outcome, CallFinished) else "It runs."

    call = run.calls[index]
    _same(step, f"The call of {call.tool}", told(then), told(await plan(run, call, parts.toolbox, kit.prompts)))


def _same_setup(step: Step, then: Setup, now: Setup) -> None:
    _same(step, "The system prompt", then.system, now.system)
    _same(step, "The prompt of the text protocol", then.text_protocol, now.text_protocol)
    _same(step, "The list of tools", *("\n".join(sorted(setup.tools_by_name)) for setup in (then, now)))
    for tool in then.tools:
        _same(step, f"The schema of the tool {tool.name}", _shown(tool), _shown(now.tools_by_name[tool.name]))


def _shown(spec: Any) -> str:
    return json.dumps(asdict(spec), indent=1, sort_keys=True, ensure_ascii=False)


def _same(step: Step, what: str, then: str, now: str) -> None:
    if then != now:
        diff = difflib.unified_diff(then.split("\n"), now.split("\n"), "stored", "today", lineterm="", n=2)
        raise Diverged(f"{what} differs at step {step.seq}:\n" + "\n".join(line[:500] for line in diff), step.seq)
