"""A call whose work is the run of a sub-agent."""

import asyncio

from attrs import evolve

from fsm_agent.errors import AgentError, NotFound, RunHalted, StoreError
from fsm_agent.machine.facts import CallFinished, CallSuspended
from fsm_agent.machine.messages import valid_text
from fsm_agent.machine.state import Call, RunState
from fsm_agent.machine.tasks import user_message
from fsm_agent.runner.kit import Kit
from fsm_agent.runner.prompts import fill
from fsm_agent.runner.session import Session
from fsm_agent.store.lease import LeaseLost
from fsm_agent.store.records import child_run_id
from fsm_agent.toolkit.toolbox import Toolbox

MAX_DEPTH = 8


def within_budget(child: Kit, run: RunState, call: Call, toolbox: Toolbox) -> Kit:
    """The sub-agents of one reply get equal shares of what their parent has left."""
    if (budget := run.setup.limits.token_budget) is None:
        return child
    sharing = sum(bool((tool := toolbox.get(each.tool)) and tool.agent) for each in run.open_calls)
    left = max((budget - run.turn_tokens) // sharing + call.spent.total_tokens, 1)
    return evolve(child, limits=evolve(child.limits, token_budget=min(left, child.limits.token_budget or left)))


async def delegate(session: Session, call: Call, kit: Kit, task: str) -> CallFinished | CallSuspended:
    """Start the sub-agent's run, or go on with it: its id is the same on every attempt."""
    run, prompts = session.run, session.kit.prompts
    try:
        message = user_message(task)
        if session.caller.depth >= MAX_DEPTH:
            raise AgentError(f"Sub-agents can be nested at most {MAX_DEPTH} deep.")
    except AgentError as error:
        return CallFinished(call.index, fill(prompts.failed, error=error), "error")
    child_id = child_run_id(session.lease.head.uid, run.reply_seq, call.index)
    kit = within_budget(kit, run, call, session.toolbox)
    caller = session.caller._replace(kit=kit, feed=None, watcher=None, recipe=None, parent=session)
    try:
        child = await session.start_run(caller, child_id, message)
    except (LeaseLost, StoreError):
        raise
    except AgentError as error:
        # It may have had side effects, so the model must not take it for a failed call. The parent pauses.
        kind, cause = (type(error), error.cause) if isinstance(error, RunHalted) else (RunHalted, error)
        session.halt = kind(f"In the sub-agent {call.tool}: {cause}")
        try:
            usage = (await asyncio.to_thread(caller.store.peek, child_id)).usage
        except NotFound:
            usage = None
        return CallSuspended(call.index, usage=usage, child=child_id)
    if child.status == "paused":
        return CallSuspended(call.index, usage=child.usage, child=child_id)
    doubtful = tuple(sorted(child._folded.doubtful))
    ended = CallFinished(
        call.index, valid_text(child.answer or ""), usage=child.usage, child=child_id, doubtful=doubtful
    )
    if child.answer is None:
        return evolve(
            ended, content=fill(prompts.outcome_unknown, error="The sub-agent was cancelled."), outcome="unknown"
        )
    if child.stop_reason != "completed":
        return evolve(ended, content=fill(prompts.stopped_early, reason=child.stop_reason, answer=ended.content))
    return ended
