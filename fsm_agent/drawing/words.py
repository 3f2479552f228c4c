"""What the arrows and boxes say."""

from collections.abc import Sequence

from fsm_agent.machine.messages import plural, valid_text
from fsm_agent.machine.setup import ACT, DONE, FORCE_ANSWER, PAUSED, THINK, Edge, Limits, Setup, StateSpec

UNGUARDED = {THINK: "replied", FORCE_ANSWER: "replied", PAUSED: "resumed", DONE: "next message"}


def label_text(text: str) -> str:
    """Spell out what a label cannot hold, such as a line break."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in valid_text(text))


def condition(edge: Edge, setups: Sequence[Setup]) -> str:
    """When the row is taken. A limit is shown only if all the setups agree on it."""
    if edge.guard is None:
        others = (other for setup in setups for other in setup.edges if other.source == edge.source)
        guarded = any(other.guard and not other.implied for other in others)
        return UNGUARDED.get(edge.source, "otherwise" if guarded else "")
    if edge.custom:
        return label_text(edge.guard)
    if edge.guard == f"left_off_in_{edge.dest}":
        return "resumed, calls open" if edge.dest == ACT else "resumed here"
    if edge.guard == f"retry_in_{edge.dest}":
        return "retry"
    limit, *differing = {_limit(edge.guard, setup.limits) for setup in setups}
    return label_text(edge.guard) + (f" ({limit})" if limit and not differing else "")


def _limit(guard: str, limits: Limits) -> str | None:
    return {
        "context_full": f"> {plural(limits.context_tokens, 'token')}",
        "iteration_limit": f"{limits.max_iterations:,} {'reply' if limits.max_iterations == 1 else 'replies'}",
        "token_budget": plural(limits.token_budget, "token") if limits.token_budget else "none set",
        "repeating": f"{limits.repeat_window} times",
    }.get(guard)


def state_lines(state: StateSpec) -> tuple[str, ...]:
    cap = (f"at most {plural(state.max_visits, 'visit')}",) if state.max_visits else ()
    return label_text(state.name), *cap
