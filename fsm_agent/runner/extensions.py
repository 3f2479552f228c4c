"""Running a state of the user's own. It has the crash rule of a tool."""

from functools import partial
from typing import Any

from attrs import evolve

from fsm_agent.errors import StateError
from fsm_agent.machine import guards, transcript
from fsm_agent.machine.facts import Ask, Asked, ModelAsked, ModelFailed, Noted
from fsm_agent.machine.fold import STARTED_ELSEWHERE
from fsm_agent.machine.messages import valid_text
from fsm_agent.machine.reading import split_answer
from fsm_agent.machine.state import digest
from fsm_agent.machine.table import State
from fsm_agent.runner import compacting, thinking
from fsm_agent.runner.planning import INTERRUPTED
from fsm_agent.runner.prompts import fill
from fsm_agent.runner.session import Session
from fsm_agent.toolkit.context import AskModel, AskUser, Context, Tell
from fsm_agent.toolkit.invoke import invoke
from fsm_agent.toolkit.results import as_json, explain


async def run_state(session: Session) -> Noted | Asked | ModelAsked | ModelFailed:
    run = session.run
    state = next(state for state in session.kit.machine.states if state.spec.name == run.state)
    if run.model_question:
        return await _ask_model(session, run.model_question)
    decision = run.decision
    if decision and decision.verdict == "resolve":
        return Noted(decision.value)
    if decision and decision.verdict == "reject":
        return Noted(
            None, decision.value and fill(session.kit.prompts.state_rejected, state=run.state, reason=decision.value)
        )
    if not state.spec.idempotent:
        # The step that enters the state is its start. If an earlier owner stored that, the function may have run.
        if run.seq == session.found_at:
            return _waiting(run.state, INTERRUPTED)
        if not decision and digest(run.state, {}) in run.inherited:
            return _waiting(run.state, STARTED_ELSEWHERE)
    bound = _bound(session, state)
    await session.commit(sync=True)
    try:
        return _fact_of(run.state, await invoke(bound))
    except Exception as error:
        cause = f"The state {run.state} raised {explain(error)}"
        session.halt = StateError(cause)
        session.halt.__cause__ = error
        return Asked((), cause) if state.spec.idempotent else evolve(_waiting(run.state, cause), error=cause)


def _waiting(name: str, reason: str) -> Asked:
    return Asked((Ask("interrupted", None, name, {}, reason),))


def _bound(session: Session, state: State) -> partial[Any]:
    run = session.run
    if not state.takes_context:
        return partial(state.function, run)
    session.need_deps(f"the state {run.state}")
    visit = digest(run.state, [run.turn, run.visits.get(run.state, 0)])
    return partial(state.function, run, Context(session.caller.deps, session.id, f"{session.lease.head.uid}-{visit}"))


def _fact_of(name: str, result: Any) -> Noted | Asked | ModelAsked:
    match result:
        case AskModel():
            return ModelAsked(valid_text(result.prompt), result.share)
        case AskUser():
            return Asked((Ask("question", None, name, {}, valid_text(result.question)),))
        case Tell():
            return Noted(as_json(result.note, "The note"), valid_text(result.message))
    return Noted(as_json(result, "The result"))


async def _ask_model(session: Session, question: ModelAsked) -> Noted | ModelFailed:
    run, kit = session.run, session.kit
    request = thinking.conversation(session, question.prompt)
    if run.open_calls:  # Between Think and Act: the APIs refuse a call that has no result.
        request = evolve(request, messages=run.messages[: -1 - run.closed], memo={})
    elif guards.context_full(run, kit.limits) and (cut := compacting.plan_cut(run, kit.limits, kit.prompts)):
        request = evolve(request, messages=transcript.compacted(run, cut)[0], memo={})
    reply = await thinking.ask_model(session, request, run.context_tokens)
    if isinstance(reply, ModelFailed):
        return evolve(reply, overflow=False) if run.overflowed else reply
    thought, answer = split_answer(reply.text)
    text = answer or thought
    message = fill(kit.prompts.shared, state=run.state, reply=text) if question.share and text else ""
    return Noted(text, message, thinking.cost_only(reply))
