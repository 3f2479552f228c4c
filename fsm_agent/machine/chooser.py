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
    """The model that `transitions` chooses for. There is one for each choice, so all runs can share a machine."""

    state: str
    run: RunState
    limits: Limits
    edge: Edge | None = None


class _Row(transitions.Transition):
    """Handlers are run by the driver's loop, so a row skips the base class's callbacks and its logging at INFO."""

    def __init__(self, source: str, edge: Edge, when: Guard | None) -> None:
        super().__init__(source, edge.dest)
        self.edge, self.when = edge, when

    def execute(self, event_data: Any) -> bool:
        cursor: _Cursor = event_data.model
        try:
            if self.when and not self.when(cursor.run, cursor.limits):
                return False
        except Exception as error:
            raise AgentError(f"The guard {self.edge.guard} of {cursor.state} raised {error!r}.") from error
        cursor.edge = self.edge
        return True


class Chooser:
    def __init__(self, states: Sequence[str], rows: Sequence[tuple[Edge, Guard | None]]) -> None:
        machine = transitions.Machine(model=None, states=list(states), initial=DONE, auto_transitions=False)
        self._advance = transitions.Event("advance", machine)
        for edge, when in rows:
            for source in [name for name in states if name != DONE] if edge.source == ANY else [edge.source]:
                self._advance.add_transition(_Row(source, edge, when))

    def choose(self, run: RunState, limits: Limits) -> Edge:
        """The first row of the run's state whose guard holds."""
        cursor = _Cursor(run.state, run, limits)
        self._advance.trigger(cursor)
        assert cursor.edge is not None
        return cursor.edge
