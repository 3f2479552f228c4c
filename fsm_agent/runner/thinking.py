"""Think and ForceAnswer: the states that ask the model."""

import re

from attrs import evolve

from fsm_agent.errors import AgentError
from fsm_agent.machine import guards
from fsm_agent.machine.facts import Forced, ModelFailed, Reply
from fsm_agent.machine.messages import Message, ToolCall, Usage, count_tokens
from fsm_agent.machine.reading import split_answer
from fsm_agent.machine.state import RunState
from fsm_agent.models.base import ModelFailure, Request, Retracted
from fsm_agent.runner import excerpts
from fsm_agent.runner.kit import Kit
from fsm_agent.runner.prompts import Prompts, fill
from fsm_agent.runner.session import Session, log
from fsm_agent.toolkit.invoke import is_transient
from fsm_agent.toolkit.results import explain

LONGEST_WAIT = 120
_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_REASONS = {"iteration_limit": "the step limit is reached", "token_budget": "the token budget is spent",
            "stuck": "the same calls keep giving the same results"}  # fmt: skip


async def think(session: Session) -> Reply | ModelFailed:
    reply = await ask_model(session, conversation(session), session.run.context_tokens, streamed=True)
    if isinstance(reply, ModelFailed):
        return reply
    if not reply.calls:
        return with_problem(session.kit, reply)
    calls = _usable_calls(session, reply.calls)
    return reply if calls == reply.calls else evolve(reply, calls=calls)


async def force_answer(session: Session) -> Forced | ModelFailed | None:
    run = session.run
    if guards.context_full(run, session.kit.limits):
        return None
    prompt = force_prompt(run, session.kit.prompts)
    reply = await ask_model(session, conversation(session, prompt), run.context_tokens, streamed=True)
    return reply if isinstance(reply, ModelFailed) else Forced(prompt, with_problem(session.kit, reply))


def force_prompt(run: RunState, prompts: Prompts) -> str:
    return fill(prompts.force_answer, reason=_REASONS.get(run.forced or "", run.forced))


def conversation(session: Session, question: str | None = None) -> Request:
    """The request for the next reply or, with `question`, for an answer in words."""
    run = session.run
    tools = excerpts.with_reader(session.toolbox) if run.excerpted else session.toolbox.specs
    tail = () if question is None else (Message("user", question),)
    return Request(run.setup.system, run.messages, tools, tail, question is None, session.memo)


async def ask_model(session: Session, request: Request, size: int, streamed: bool = False) -> Reply | ModelFailed:
    """One attempt on the model whose turn it is. `size` stands in for the input tokens if it reports none."""
    await session.checkpoint()
    model = session.kit.models[session.run.model_index]
    feed = session.caller.feed if streamed else None
    try:
        with session.stoppable(), session.spans.model(model, request) as report:
            reply = await model.reply(request, feed.write if feed else None)
            if not reply.usage.total_tokens:
                written = Message("assistant", reply.text + reply.reasoning, calls=reply.calls).tokens
                reply = evolve(reply, usage=Usage(size + sum(count_tokens(m.content) for m in request.tail), written))
            report(reply)
        return reply
    except ModelFailure as error:
        failed = error.fact
    except AgentError:
        raise
    except Exception as error:
        failed = ModelFailed(explain(error), is_transient(error))
    if feed and feed.has_open_reply:
        feed.put(Retracted(failed.error))
    log.warning("Run %r: the model %s failed: %s", session.id, model.name, failed.error)
    return evolve(failed, model=model.name, transient=failed.transient and (failed.retry_after or 0) <= LONGEST_WAIT)


def cost_only(reply: Reply) -> Reply:
    """For a fact that holds the reply's text in another field."""
    return evolve(reply, text="", calls=(), reasoning="", opaque=None)


def with_problem(kit: Kit, reply: Reply) -> Reply:
    """Check a typed answer. The verdict is stored, so the guards and the fold need none of the user's classes."""
    problem = ""
    if kit.output and reply.finish == "stop" and (answer := split_answer(reply.text)[1]):
        try:
            kit.output.read(answer)
        except ValueError as error:
            problem = str(error) or "it does not fit the schema"
    return reply if problem == reply.problem else evolve(reply, problem=problem)


def _usable_calls(session: Session, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Give each call its tool's own name, and an id that no other call of the run has."""
    run = session.run
    usable: dict[str, ToolCall] = {}
    for call in calls:
        call_id, number = call.id, len(run.call_ids) + len(usable)
        while call_id in run.call_ids or call_id in usable or not _USABLE_ID.fullmatch(call_id):
            number += 1
            call_id = f"fsm{number:06d}"  # Nine letters and digits, as the strictest provider demands.
        tool = session.toolbox.get(call.name)
        usable[call_id] = ToolCall(call_id, tool.name if tool else call.name, call.arguments)
    return tuple(usable.values())
