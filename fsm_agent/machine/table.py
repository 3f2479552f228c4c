"""The table of guarded transitions, and the means to extend it."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from attrs import evolve, frozen

from fsm_agent.errors import InvalidMachine
from fsm_agent.machine import guards
from fsm_agent.machine.guards import Guard
from fsm_agent.machine.setup import (
    ACT,
    ANY,
    BUILT_IN,
    CHECK_STOP,
    COMPACT,
    DONE,
    FORCE_ANSWER,
    NUDGE,
    OBSERVE,
    PAUSED,
    RECOVER,
    THINK,
    Edge,
    StateSpec,
)
from fsm_agent.options import takes

if TYPE_CHECKING:
    from fsm_agent.machine.chooser import Chooser

# The first guard that holds wins. None is "otherwise".
REACT: tuple[tuple[str, Guard | None, str], ...] = (
    (ANY, guards.cancelled, DONE),
    (OBSERVE, guards.context_full, COMPACT),
    (OBSERVE, guards.must_answer, FORCE_ANSWER),
    (OBSERVE, None, THINK),
    (THINK, guards.model_failed, RECOVER),
    (THINK, None, ACT),
    (ACT, guards.call_progressed, ACT),
    (ACT, guards.needs_decision, PAUSED),
    (ACT, None, CHECK_STOP),
    (CHECK_STOP, guards.refused, DONE),
    (CHECK_STOP, guards.completed, DONE),
    (CHECK_STOP, guards.token_budget, FORCE_ANSWER),
    (CHECK_STOP, guards.iteration_limit, FORCE_ANSWER),
    (CHECK_STOP, guards.stuck, FORCE_ANSWER),
    (CHECK_STOP, guards.repeating, NUDGE),
    (CHECK_STOP, guards.no_answer, NUDGE),
    (CHECK_STOP, guards.tool_failed, RECOVER),
    (CHECK_STOP, None, OBSERVE),
    (RECOVER, guards.gave_up, PAUSED),
    (RECOVER, None, OBSERVE),
    (NUDGE, None, OBSERVE),
    (COMPACT, guards.model_failed, RECOVER),
    (COMPACT, guards.cannot_shrink, PAUSED),
    (COMPACT, None, OBSERVE),
    (FORCE_ANSWER, guards.model_failed, RECOVER),
    (FORCE_ANSWER, guards.needs_room, COMPACT),
    (FORCE_ANSWER, None, DONE),
    (PAUSED, guards.left_off_in(ACT), ACT),
    (PAUSED, None, OBSERVE),
    (DONE, None, OBSERVE),
)


class Row(NamedTuple):
    """An edge with the code of its guard."""

    edge: Edge
    when: Guard | None


class State(NamedTuple):
    """A user's state with its code."""

    spec: StateSpec
    function: Callable[..., Any]
    takes_context: bool


def _meaning(function: object) -> str:
    doc = inspect.getdoc(function) if inspect.isroutine(function) else None
    return (doc or "").partition("\n")[0]


def _row(source: str, when: Guard | None, dest: str, name: str | None = None, **marks: bool) -> Row:
    if when is not None:
        if not takes(when, 2) or inspect.iscoroutinefunction(when):
            raise InvalidMachine(f"The guard from {source} to {dest} must be a plain function of (run, limits).")
        own = getattr(when, "__name__", "<lambda>")
        name = name or (f"to_{dest}" if own == "<lambda>" else own)
    return Row(Edge(source, dest, name if when else None, _meaning(when), **marks), when)


@frozen(slots=False, repr=False)
class Machine:
    """A table. It is immutable: each method returns a new one."""

    rows: tuple[Row, ...] = ()
    states: tuple[State, ...] = ()

    @staticmethod
    @cache
    def react() -> "Machine":
        """The built-in loop."""
        return Machine(tuple(_row(*row) for row in REACT))

    def with_state(
        self, name: str, function: Callable[..., Any], *, idempotent: bool = False, max_visits: int | None = None
    ) -> "Machine":
        """Add a state. `function(run)` or `function(run, ctx)`, sync or async, gives `run.notes[name]`."""
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InvalidMachine(f"A state's name must be one line of text, not {name!r}.")
        if name in (ANY, *self.names):
            raise InvalidMachine(f"There is already a state named {name}.")
        takes_context = not takes(function, 1)
        if takes_context and not takes(function, 2):
            raise InvalidMachine(f"The state {name} needs a function of (run) or (run, ctx), not {function!r}.")
        if max_visits is not None and not (type(max_visits) is int and max_visits > 0):
            raise InvalidMachine(f"max_visits of {name} must be a whole number of at least 1, not {max_visits!r}.")
        state = State(StateSpec(name, _meaning(function), idempotent, max_visits), function, takes_context)
        return evolve(self, states=(*self.states, state))

    def with_transition(
        self, source: str, dest: str, *, when: Guard | None = None, name: str | None = None, before: str | None = None
    ) -> "Machine":
        """Add a row after the guarded rows of `source`, or ahead of the guard named `before`."""
        otherwise = self._index(source, None)
        if when is None and otherwise is not None:
            raise InvalidMachine(
                f'{source} already has an "otherwise" row. Give the new row a guard, or use '
                f"reroute({source!r}, None, to={dest!r})."
            )
        at = self._find(source, before) if before else len(self.rows) if otherwise is None else otherwise
        row = _row(source, when, dest, name, custom=when is not None)
        return evolve(self, rows=(*self.rows[:at], row, *self.rows[at:]))

    def reroute(self, source: str, guard: str | None = None, *, to: str) -> "Machine":
        """Send a row somewhere else. `None` or "otherwise" names the row with no guard."""
        at = self._find(source, guard)
        row = self.rows[at]
        return self._replace(at, row._replace(edge=evolve(row.edge, dest=to)))

    def with_guard(self, source: str, guard: str, when: Guard) -> "Machine":
        """Replace the code of a guard. The row keeps its name and its place."""
        at = self._find(source, guard)
        return self._replace(at, _row(source, when, self.rows[at].edge.dest, guard, custom=True))

    @property
    def names(self) -> tuple[str, ...]:
        return (*BUILT_IN, *(state.spec.name for state in self.states))

    @cached_property
    def all_rows(self) -> tuple[Row, ...]:
        """The rows in the order that they are tried, with those that the user's states imply."""
        everywhere = [row for row in self.rows if row.edge.source == ANY]
        others = [row for row in self.rows if row.edge.source != ANY]
        return (*everywhere, *self._implied(), *self._capped(others))

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(row.edge for row in self.all_rows)

    @cached_property
    def chooser(self) -> "Chooser":
        from fsm_agent.machine.chooser import Chooser

        return Chooser(self.names, [(row.edge, row.when) for row in self.all_rows])

    def _implied(self) -> Iterator[Row]:
        for state in self.states:
            name = state.spec.name
            yield _row(name, guards.needs_decision, PAUSED, implied=True)
            yield _row(name, guards.asks_model, name, implied=True)
            yield _row(name, guards.model_failed, RECOVER, implied=True)
            yield _row(RECOVER, guards.retry_in(name), name, implied=True)
            yield _row(PAUSED, guards.left_off_in(name), name, implied=True)

    def _capped(self, rows: list[Row]) -> Iterator[Row]:
        caps = {state.spec.name: state.spec.max_visits for state in self.states}
        for row in rows:
            if most := caps.get(row.edge.dest):
                yield _row(row.edge.source, guards.visits_used(row.edge.dest, most, row.when), FORCE_ANSWER)
            yield row

    def _index(self, source: str, guard: str | None) -> int | None:
        wanted = (source, None if guard == "otherwise" else guard)
        return next((at for at, row in enumerate(self.rows) if (row.edge.source, row.edge.guard) == wanted), None)

    def _find(self, source: str, guard: str | None) -> int:
        if (at := self._index(source, guard)) is None:
            known = ", ".join(row.edge.guard or "otherwise" for row in self.rows if row.edge.source == source)
            raise InvalidMachine(f"{source} has no row {guard or 'otherwise'!r}. Its rows are: {known or 'none'}.")
        return at

    def _replace(self, at: int, row: Row) -> "Machine":
        return evolve(self, rows=(*self.rows[:at], row, *self.rows[at + 1 :]))

    def __repr__(self) -> str:
        return f"<Machine of {len(self.rows)} rows: {', '.join(self.names)}>"
