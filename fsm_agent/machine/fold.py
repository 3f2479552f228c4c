"""Builds a run's state from its steps. It trusts the recorded destinations, so old runs open on any table."""

from collections.abc import Iterable

from attrs import evolve

from fsm_agent.machine import transcript
from fsm_agent.machine.facts import (
    Asked,
    CallFinished,
    CallInterrupted,
    CallRetried,
    CallStarted,
    CallSuspended,
    Cancelled,
    Compacted,
    Fact,
    Forced,
    Guidance,
    Halted,
    ModelAsked,
    ModelFailed,
    Noted,
    Reply,
    Resumed,
    Step,
    UserMessage,
    reply_in,
)
from fsm_agent.machine.messages import Message, Usage
from fsm_agent.machine.reading import split_answer
from fsm_agent.machine.repeats import Repeats
from fsm_agent.machine.setup import COMPACT, DONE, FORCE_ANSWER, OBSERVE, THINK, Setup
from fsm_agent.machine.state import Call, RunState, digest

FAILURES_PER_MODEL = 3
NO_ANSWER = "No answer was reached before the run stopped ({reason})."
STARTED_ELSEWHERE = "A related run, such as the original of this fork, has already started this call."


def fold(steps: Iterable[Step]) -> RunState:
    run = RunState()
    for step in steps:
        apply(run, step)
    return run


def apply(run: RunState, step: Step) -> None:
    """Move `run` on by one stored step."""
    if step.setup:
        adopt(run, step.setup)
    absorb(run, step.fact)
    move(run, step)


def adopt(run: RunState, setup: Setup) -> None:
    """Another agent, or a changed one, drives from here."""
    run.setup, run.model_index, run.failures = setup, 0, 0


def absorb(run: RunState, fact: Fact | None) -> None:
    """The first half of a step: take in its fact. The guards are asked after this."""
    run.fact = fact
    run.seq += 1
    if fact is None:
        return
    if reply := reply_in(fact):
        _spend(run, reply.usage)
        run.failure, run.failures = None, 0
    match fact:
        case Reply():
            run.iteration += 1
            _take_reply(run, fact)
        case CallStarted():
            _start_call(run, run.calls[fact.index], fact)
        case CallFinished():
            _stop_call(run, fact.index, fact.usage)
            run.doubtful.update(fact.doubtful)
            transcript.close_call(run, fact)
        case CallRetried():
            _stop_call(run, fact.index)
        case CallInterrupted():
            _stop_call(run, fact.index).interrupted = True
        case CallSuspended():
            call = _stop_call(run, fact.index, fact.usage)
            call.question, call.child = fact.question, fact.child
        case UserMessage():
            _start_turn(run, fact)
        case Guidance():
            if run.guard == "repeating":
                run.repeats.nudge(run.setup.limits.repeat_window)
            transcript.add(run, Message("user", fact.text))
        case Forced():
            _take_forced(run, fact)
        case ModelFailed():
            _count_failure(run, fact)
        case Compacted():
            transcript.compact(run, fact)
            run.overflowed, run.idle_laps = False, max(run.idle_laps - 1, 0)
        case Halted():
            run.error = fact.error
        case Asked():
            run.had_deps |= fact.with_deps
            run.asks, run.error, run.unfinished, run.decision = fact.asks, fact.error or None, run.state, None
        case Resumed():
            _take_decisions(run, fact)
        case ModelAsked():
            run.model_question, run.unfinished, run.decision = fact, run.state, None
        case Noted():
            _take_note(run, fact)
        case Cancelled():
            _spend(run, fact.usage or Usage())
            run.doubtful.update(fact.doubtful)


def move(run: RunState, step: Step) -> None:
    """The second half of a step: go where its row leads."""
    run.source, run.state, run.guard = step.source, step.dest, step.guard
    if step.dest in (OBSERVE, THINK, COMPACT, FORCE_ANSWER, DONE):
        if run.closed < len(run.calls):
            transcript.abandon_calls(run)
        run.unfinished = None
    if step.dest == OBSERVE:
        run.idle_laps += 1
    elif step.dest == FORCE_ANSWER:
        run.forced = run.forced or _why_forced(run)
    elif step.dest == DONE:
        _finish(run)
    if step.inherited is not None:
        _branch(run, step.inherited)


def _spend(run: RunState, usage: Usage) -> None:
    run.usage += usage
    run.turn_tokens += usage.total_tokens


def _start_turn(run: RunState, fact: UserMessage) -> None:
    run.opening, run.task_index, run.had_deps = fact, len(run.messages), fact.with_deps
    run.turn += 1
    run.iteration = run.turn_tokens = run.idle_laps = run.failures = run.model_index = run.closed = 0
    run.forced = run.answer = run.stop_reason = run.reply = run.failure = None
    run.answered, run.calls, run.notes, run.visits, run.repeats = False, [], {}, {}, Repeats()
    transcript.add(run, Message("user", fact.text, fact.images))


def _take_reply(run: RunState, reply: Reply) -> None:
    answer = "" if reply.calls else reply.text.strip() if reply.finish == "refusal" else split_answer(reply.text)[1]
    run.answer = answer or None
    run.answered = bool(answer) and reply.finish == "stop" and not reply.problem
    run.reply, run.reply_seq, run.idle_laps = reply, run.seq, 0
    transcript.add_reply(run, reply)


def _take_forced(run: RunState, fact: Forced) -> None:
    transcript.add(run, Message("user", fact.prompt))
    # No tool runs here, and a provider's reasoning is not valid without the calls that came with it.
    _take_reply(run, evolve(fact.reply, calls=(), opaque=None) if fact.reply.calls else fact.reply)


def _count_failure(run: RunState, fact: ModelFailed) -> None:
    run.failure, run.idle_laps = fact, 0
    if fact.overflow:
        run.overflowed = True
        return
    run.failures += 1
    if run.failures >= FAILURES_PER_MODEL or not fact.transient:
        run.model_index, run.failures = run.model_index + 1, 0


def _start_call(run: RunState, call: Call, fact: CallStarted) -> None:
    call.effect = fact.effect
    if fact.arguments is not None:
        call.arguments = fact.arguments
    if call.decision:
        run.doubtful.discard(call.digest)
    call.running, call.interrupted, call.decision = True, False, None
    call.attempts += 1


def _stop_call(run: RunState, index: int, spent: Usage | None = None) -> Call:
    call = run.calls[index]
    call.running = False
    if spent:
        _spend(run, spent - call.spent)
        call.spent = spent
    return call


def _take_decisions(run: RunState, fact: Resumed) -> None:
    for ask, decision in zip(run.asks, fact.decisions, strict=True):
        if ask.index is None:
            run.decision = decision
            continue
        call = run.calls[ask.index]
        call.asked, call.decision, call.arguments = ask, decision, ask.arguments
        if decision.verdict == "approve" and decision.value not in (None, ask.arguments):
            call.arguments, call.edited = decision.value, True
        elif decision.verdict == "resolve":
            run.doubtful.discard(call.digest)
    run.asks, run.error, run.failure, run.overflowed = (), None, None, False
    run.failures = run.model_index = run.idle_laps = 0


def _take_note(run: RunState, fact: Noted) -> None:
    run.notes[run.state] = fact.value
    run.visits[run.state] = run.visits.get(run.state, 0) + 1
    run.unfinished = run.decision = run.model_question = None
    if fact.message:
        transcript.add(run, Message("user", fact.message))


def _why_forced(run: RunState) -> str:
    if run.guard == "must_answer" and run.over_budget(run.setup.limits):
        return "token_budget"
    return "iteration_limit" if run.guard in ("must_answer", "max_visits") else run.guard or "stuck"


def _finish(run: RunState) -> None:
    run.asks, run.error, run.decision, run.model_question = (), None, None, None
    if isinstance(run.fact, Cancelled):
        run.stop_reason, run.answer, run.answered = "cancelled", None, False
        return
    if run.source == FORCE_ANSWER:
        run.stop_reason = run.forced
    elif run.reply and run.reply.finish == "refusal":
        run.stop_reason = "refused"
    else:
        run.stop_reason = "completed" if run.answered else run.guard or "completed"
    run.answer = run.answer or NO_ANSWER.format(reason=run.stop_reason)


def _branch(run: RunState, inherited: tuple[str, ...]) -> None:
    """A fork begins here. It keeps no decision, and no sub-agent of the original."""
    run.inherited.update(inherited)
    run.decision = None
    for call in run.open_calls:
        call.interrupted = call.interrupted or call.child is not None
        call.decision, call.child, call.spent, call.attempts = None, None, Usage(), 0
    run.asks = tuple(
        evolve(ask, reason=STARTED_ELSEWHERE) if digest(ask.tool, ask.arguments) in run.inherited else ask
        for ask in run.asks
    )
