"""Picks every edge, on `transitions`."""

from collections.abc import Sequence
from typing import Any

import transitions
from attrs import define

from fsm_agent.errors import AgentError
from fsm_agent.machine.guards import Guard
from fsm_agent.machine.setup import ANY, DONE, Edge, Limits
from fsm_agent.machine.state import RunState


@define
class _Cursor:
    """The model that `transitions` moves. There is one for each choice, so all runs can share a machine."""

    state: str
    run: RunState
    limits: Limits
    edge: Edge | None = None


class _QuietState(transitions.State):
    """Handlers are run by the driver's loop. The base class would log two lines an edge at INFO."""

    def enter(self, event_data: Any) -> None: ...

    def exit(self, event_data: Any) -> None: ...


def _condition(edge: Edge, when: Guard | None) -> Any:
    def holds(cursor: _Cursor) -> bool:
        cursor.edge = edge
        try:
            return when is None or bool(when(cursor.run, cursor.limits))
        except Exception as error:
            raise AgentError(f"The guard {edge.guard} of {cursor.state} raised {error!r}.") from error

    return holds


class Chooser:
    def __init__(self, states: Sequence[str], rows: Sequence[tuple[Edge, Guard | None]]) -> None:
        machine = transitions.Machine(
            model=None, states=[_QuietState(name) for name in states], initial=DONE, auto_transitions=False
        )
        for edge, when in rows:
            sources = [name for name in states if name != DONE] if edge.source == ANY else [edge.source]
            for source in sources:
                machine.add_transition("advance", source, edge.dest, conditions=_condition(edge, when))
        self._advance = machine.events["advance"]

    def choose(self, run: RunState, limits: Limits) -> Edge:
        """The first row of the run's state whose guard holds."""
        cursor = _Cursor(run.state, run, limits)
        self._advance.trigger(cursor, cursor)
        assert cursor.edge is not None
        return cursor.edge
