"""Deciding what becomes of one call: it runs, it waits for a person, or it gets a result without running."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

from fsm_agent.machine.facts import Ask, CallFinished, CallStarted, Decision
from fsm_agent.machine.fold import STARTED_ELSEWHERE
from fsm_agent.machine.messages import to_json, valid_text
from fsm_agent.machine.reading import READ_TOOL, BadArguments, excerpt, read_arguments
from fsm_agent.machine.setup import wire_name
from fsm_agent.machine.state import Call, RunState, digest
from fsm_agent.runner import excerpts
from fsm_agent.runner.prompts import Prompts, fill
from fsm_agent.toolkit.results import explain, render
from fsm_agent.toolkit.tool import Tool
from fsm_agent.toolkit.toolbox import Toolbox

if TYPE_CHECKING:
    from fsm_agent.toolkit.parameters import Checked

SCHEMA_CHARS = 2_000
INTERRUPTED = "It started and has no result, so it may or may not have taken effect."
ASKED_AGAIN = "The model asks again for a call whose outcome is unknown."


class Start(NamedTuple):
    tool: Tool
    checked: "Checked"

    def fact(self, call: Call) -> CallStarted:
        shown = self.checked.shown
        effect = digest(call.tool, self.checked.meant) if self.checked.made else None
        return CallStarted(call.index, None if shown == call.arguments else shown, effect)


async def plan(run: RunState, call: Call, toolbox: Toolbox, prompts: Prompts) -> Start | Ask | CallFinished:
    def refuse(prompt: str, **values: object) -> CallFinished:
        return CallFinished(call.index, valid_text(fill(prompt, tool=call.tool, **values)), "error")

    if call.decision and call.decision.verdict != "approve":
        return _decided(call, call.decision, prompts)
    if call.question is not None:
        return Ask("question", call.index, call.tool, call.arguments, call.question)
    if run.reply and run.reply.finish == "length" and call is run.calls[-1]:
        return refuse(prompts.call_cut_off)
    tool = excerpts.reader() if call.tool == READ_TOOL and run.excerpted else toolbox.get(call.tool)
    if tool is None:
        return refuse(prompts.unknown_tool, tools=", ".join(wire_name(spec.name) for spec in toolbox.specs) or "none")
    if call.interrupted and not (call.decision or tool.spec.idempotent or tool.agent):
        return Ask("interrupted", call.index, call.tool, call.arguments, INTERRUPTED)
    try:
        written = read_arguments(call.written.arguments)
        checked = tool.parameters.as_approved(written, call.arguments) if call.asked else tool.parameters.check(written)
    except Exception as error:  # A user's validators may raise anything.
        problem = str(error) if isinstance(error, BadArguments) else explain(error)
        return refuse(
            prompts.bad_arguments, problem=problem, schema=excerpt(to_json(tool.spec.parameters), SCHEMA_CHARS)
        )
    if call.decision or (tool.agent and call.attempts):  # A sub-agent that has begun is resumed, never redone.
        return Start(tool, checked)
    approval = await _why_approval(tool, tool.parameters.filled(checked)) if tool.approval else ""
    if not tool.spec.idempotent and (run.doubtful or run.inherited):
        effects = {digest(call.tool, checked.meant), call.digest}
        if effects & run.doubtful:
            return Ask("interrupted", call.index, call.tool, checked.shown, ASKED_AGAIN)
        if effects & run.inherited:
            return Ask(
                "approval" if approval else "interrupted", call.index, call.tool, checked.shown, STARTED_ELSEWHERE
            )
    return Ask("approval", call.index, call.tool, checked.shown, approval) if approval else Start(tool, checked)


async def _why_approval(tool: Tool, arguments: dict[str, Any]) -> str:
    """Empty if the call needs none."""
    try:
        needed = tool.approval(arguments) if callable(tool.approval) else tool.approval
        return "It needs approval." if (await needed if inspect.isawaitable(needed) else needed) else ""
    except Exception as error:
        return f"Its approval predicate raised {explain(error)}"


def _decided(call: Call, decision: Decision, prompts: Prompts) -> CallFinished:
    if decision.verdict == "resolve":
        return CallFinished(call.index, render(decision.value)[0])
    assert call.asked
    reason = decision.value or "none given."
    if call.asked.kind == "interrupted":
        error = f"The call was interrupted, and a person chose not to run it again (reason: {reason})."
        return CallFinished(call.index, fill(prompts.outcome_unknown, error=error), "unknown")
    prompt = prompts.declined if call.asked.kind == "question" else prompts.rejected
    return CallFinished(call.index, fill(prompt, reason=reason), "rejected")
