"""The loop: run the handler of the current state, record its fact, go where the table says."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fsm_agent.errors import StoreError
from fsm_agent.machine import fold
from fsm_agent.machine.facts import Fact
from fsm_agent.machine.setup import ACT, CHECK_STOP, COMPACT, FORCE_ANSWER, NUDGE, OBSERVE, RECOVER, THINK
from fsm_agent.runner import acting, compacting, extensions, steering, thinking
from fsm_agent.runner.session import Session
from fsm_agent.store.lease import LeaseLost

Handler = Callable[[Session], Awaitable[Fact | None]]


async def _only_decide(session: Session) -> None:
    """The state does no work. Its guards are all there is to it."""


HANDLERS: dict[str, Handler] = {
    OBSERVE: _only_decide,
    THINK: thinking.think,
    ACT: acting.act,
    CHECK_STOP: _only_decide,
    RECOVER: steering.recover,
    NUDGE: steering.nudge,
    COMPACT: compacting.compact,
    FORCE_ANSWER: thinking.force_answer,
}


async def drive(session: Session) -> None:
    """Walk the table until the run is paused or done."""
    run = session.run
    try:
        while run.status == "running":
            handler = HANDLERS.get(run.state, extensions.run_state)
            session.record(await handler(session))
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, SystemExit):
        if run.seq != len(session.steps):  # A guard raised, so its fact has no step.
            session.run = fold.fold(session.steps)
        with suppress(LeaseLost, StoreError):  # What stopped the run is the error to report.
            await session.commit()
        raise
    await session.commit()
