"""The conditions on the table's rows. Each is a pure function of the run and the limits."""

from collections.abc import Callable

from fsm_agent.machine.facts import Asked, CallFact, Cancelled, Halted, ModelAsked, ModelFailed
from fsm_agent.machine.setup import Limits
from fsm_agent.machine.state import RunState

Guard = Callable[[RunState, Limits], bool]

MIN_IDLE_LAPS = 25


def cancelled(run: RunState, limits: Limits) -> bool:
    """Someone cancelled the run."""
    return isinstance(run.fact, Cancelled)


def context_full(run: RunState, limits: Limits) -> bool:
    """The next request is too large, by our count or the provider's."""
    return run.overflowed or run.context_tokens > limits.context_tokens


def must_answer(run: RunState, limits: Limits) -> bool:
    """A limit is reached, or the turn was found stuck."""
    # A user's cycle through Observe need not ask the model, so it may never use an iteration.
    idling = run.idle_laps > max(limits.max_iterations, MIN_IDLE_LAPS)
    return run.forced is not None or iteration_limit(run, limits) or token_budget(run, limits) or idling


def model_failed(run: RunState, limits: Limits) -> bool:
    """The model call gave no reply."""
    return isinstance(run.fact, ModelFailed)


def call_progressed(run: RunState, limits: Limits) -> bool:
    """A call started, finished, or was found interrupted."""
    return isinstance(run.fact, CallFact)


def needs_decision(run: RunState, limits: Limits) -> bool:
    """An approval, a question, an interrupted call or a paused sub-agent waits for a person."""
    return isinstance(run.fact, Asked)


def refused(run: RunState, limits: Limits) -> bool:
    """The model declined the task."""
    return run.reply is not None and run.reply.finish == "refusal"


def completed(run: RunState, limits: Limits) -> bool:
    """The reply is a whole, valid answer with no tool call."""
    return run.answered


def token_budget(run: RunState, limits: Limits) -> bool:
    """The turn has spent its tokens."""
    return run.over_budget(limits)


def iteration_limit(run: RunState, limits: Limits) -> bool:
    """The turn has used all its model replies."""
    return run.iteration >= limits.max_iterations


def stuck(run: RunState, limits: Limits) -> bool:
    """After a nudge, the same calls go on giving the same results."""
    return run.repeats.stuck


def repeating(run: RunState, limits: Limits) -> bool:
    """The same call, or a short cycle of calls, has come round again and again."""
    return bool(run.repeats.new_cycle(limits.repeat_window))


def no_answer(run: RunState, limits: Limits) -> bool:
    """The reply has neither a call nor a whole, valid answer."""
    return not run.calls and not run.answered


def tool_failed(run: RunState, limits: Limits) -> bool:
    """A call of the latest reply failed."""
    return any(call.failed for call in run.calls)


def gave_up(run: RunState, limits: Limits) -> bool:
    """The last model has failed for good."""
    return isinstance(run.fact, Halted)


def cannot_shrink(run: RunState, limits: Limits) -> bool:
    """Not even excerpts fit the context."""
    return isinstance(run.fact, Halted)


def needs_room(run: RunState, limits: Limits) -> bool:
    """The context is too full to ask for the answer."""
    return run.fact is None and context_full(run, limits)


def asks_model(run: RunState, limits: Limits) -> bool:
    """The state has a question for the model."""
    return isinstance(run.fact, ModelAsked)


def left_off_in(state: str) -> Guard:
    def guard(run: RunState, limits: Limits) -> bool:
        return run.unfinished == state

    guard.__name__ = f"left_off_in_{state}"
    guard.__doc__ = f"{state} has work left."
    return guard


def retry_in(state: str) -> Guard:
    def guard(run: RunState, limits: Limits) -> bool:
        return run.unfinished == state and not gave_up(run, limits)

    guard.__name__ = f"retry_in_{state}"
    guard.__doc__ = f"The model call that failed was {state}'s."
    return guard


def visits_used(state: str, most: int, row_guard: Guard | None) -> Guard:
    def max_visits(run: RunState, limits: Limits) -> bool:
        return run.visits.get(state, 0) >= most and (row_guard is None or row_guard(run, limits))

    max_visits.__doc__ = f"{state} has had its {most} visits in this turn."
    return max_visits
