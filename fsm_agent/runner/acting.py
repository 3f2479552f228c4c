"""Act: run the calls of the latest reply, side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fsm_agent.machine.facts import (
    Ask,
    Asked,
    CallFact,
    CallFinished,
    CallInterrupted,
    CallRetried,
    CallSuspended,
)
from fsm_agent.machine.messages import valid_text
from fsm_agent.machine.reading import READ_TOOL
from fsm_agent.machine.state import Call
from fsm_agent.runner.delegating import delegate
from fsm_agent.runner.planning import Start, plan
from fsm_agent.runner.prompts import fill
from fsm_agent.runner.session import Session, log
from fsm_agent.runner.steering import backoff
from fsm_agent.store.records import call_key
from fsm_agent.toolkit.context import AskUser, Context
from fsm_agent.toolkit.invoke import invoke, is_transient, outcome_is_unknown
from fsm_agent.toolkit.results import explain, render


async def act(session: Session) -> Asked | None:
    run = session.run
    asks: list[Ask] = []
    ready: list[tuple[Call, Start]] = []
    for call in run.open_calls:
        if call.running:
            log.warning("Run %r: the call of %s was interrupted", session.id, call.tool)
            session.record(CallInterrupted(call.index))
        match await plan(run, call, session.toolbox, session.kit.prompts):
            case Start() as start:
                ready.append((call, start))
            case Ask() as ask:
                asks.append(ask)
            case result:
                session.record(result)
    if asks:
        ready = [(call, start) for call, start in ready if start.tool.spec.idempotent]
    for call, start in ready:
        if (start.tool.parameters.context and call.tool != READ_TOOL) or start.tool.agent:
            session.need_deps(call.tool)
    if ready:
        if session.caller.feed:
            await session.checkpoint()
        await _run_all(session, ready)
    asks += (
        Ask("question", call.index, call.tool, call.arguments, call.question)
        for call, _ in ready
        if call.question is not None
    )
    return Asked(tuple(asks), session.halt.cause if session.halt else "") if run.open_calls else None


async def _run_all(session: Session, ready: list[tuple[Call, Start]]) -> None:
    approved = {call.index for call, _ in ready if call.decision}
    await _start(session, ready)
    # An approval is for one attempt.
    work = [_run(session, call, start, 0 if call.index in approved else start.tool.retries) for call, start in ready]
    await (work[0] if len(work) == 1 else _side_by_side(session, work))


async def _start(session: Session, ready: list[tuple[Call, Start]]) -> None:
    """The main promise: a side effect's start is on disk before it begins."""
    for call, start in ready:
        session.record(start.fact(call))
    tools = (start.tool for _, start in ready)
    await session.commit(sync=any(tool.parameters.context or not tool.spec.idempotent for tool in tools))


async def _side_by_side(session: Session, work: list[Coroutine[Any, Any, None]]) -> None:
    async def stored(each: Coroutine[Any, Any, None]) -> BaseException | None:
        try:
            await each
            if any(call.running for call in session.run.calls):  # The last result is committed with what follows it.
                await session.commit()
        except (KeyboardInterrupt, SystemExit) as error:  # Raised in a task, these would stop the event loop.
            return error
        return None

    tasks = [asyncio.ensure_future(stored(each)) for each in work]
    try:
        for finished in asyncio.as_completed(tasks):
            if error := await finished:
                raise error
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _run(session: Session, call: Call, start: Start, retries: int) -> None:
    for attempt in range(retries + 1):
        with session.spans.tool(call) as report:
            if start.tool.agent:
                fact: CallFact = await delegate(session, call, start.tool.agent(), start.checked.values["task"])
            else:
                fact = await _attempt(session, call, start, may_retry=attempt < retries)
            report(fact)
        session.record(fact)
        if not isinstance(fact, CallRetried):
            return
        await session.commit()
        await asyncio.sleep(backoff(session.kit.limits, attempt + 1))
        await _start(session, [(call, start)])


async def _attempt(
    session: Session, call: Call, start: Start, may_retry: bool
) -> CallFinished | CallRetried | CallSuspended:
    tool, run = start.tool, session.run
    deps = run if tool.name == READ_TOOL else session.caller.deps
    context = Context(deps, session.id, call_key(session.lease.head.uid, run.reply_seq, call.index))
    try:
        value = await invoke(tool.parameters.bind(tool.function, start.checked.values, context), tool.timeout)
    except Exception as error:
        log.info("Run %r: the tool %s failed", session.id, tool.name, exc_info=error)
        prompts, reason = session.kit.prompts, explain(error)
        if outcome_is_unknown(error) and not tool.spec.idempotent:
            return CallFinished(call.index, fill(prompts.outcome_unknown, error=f"{reason.rstrip('.')}."), "unknown")
        if may_retry and is_transient(error):
            return CallRetried(call.index, reason)
        return CallFinished(call.index, fill(prompts.failed, error=reason), "error")
    if isinstance(value, AskUser):
        return CallSuspended(call.index, valid_text(str(value.question)))
    text, images = render(value)
    return CallFinished(call.index, text, "ok", images)
