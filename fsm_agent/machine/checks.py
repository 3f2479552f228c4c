"""Refuses a table that could hang, loop for ever or skip a safeguard."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from fsm_agent.errors import InvalidMachine
from fsm_agent.machine.setup import ACT, ANY, COMPACT, DONE, FORCE_ANSWER, OBSERVE, PAUSED, RECOVER, THINK, Edge
from fsm_agent.machine.table import Machine, Row

# How many rows at the top of each state carry the limits, the pauses and the handling of failures.
FIXED_ROWS = {OBSERVE: 2, THINK: 1, ACT: 2, RECOVER: 1, COMPACT: 2}
CLOSED_STATES = (ANY, FORCE_ANSWER, PAUSED, DONE)


def check(machine: Machine) -> None:
    """Raise `InvalidMachine`, naming the state, unless every run on this table ends."""
    edges = [row.edge for row in machine.rows]
    _check_names(machine, edges)
    _check_fixed_rows(machine)
    _check_paths(machine, [edge for edge in edges if edge.source != ANY])
    _check_cycles(machine, edges)


def _check_names(machine: Machine, edges: list[Edge]) -> None:
    for edge in edges:
        for name in (edge.dest,) if edge.source == ANY else (edge.source, edge.dest):
            if name not in machine.names:
                raise InvalidMachine(
                    f"The row {edge.source} -> {edge.dest} names the unknown state {name}. Add it with with_state()."
                )


def _rows_of(machine: Machine, state: str) -> list[Row]:
    return [row for row in machine.rows if row.edge.source == state]


def _check_fixed_rows(machine: Machine) -> None:
    react = Machine.react()
    for state, count in (FIXED_ROWS | dict.fromkeys(CLOSED_STATES)).items():
        fixed = _rows_of(react, state)[:count]
        if _rows_of(machine, state)[:count] != fixed:
            names = ", ".join(row.edge.guard or "otherwise" for row in fixed)
            place = "come first" if count else "be its only rows"
            raise InvalidMachine(f"The rows {names} of {state} keep runs safe: they must {place}, unchanged.")
    for row in machine.rows:
        if row.edge.dest == PAUSED and row not in react.rows and row.edge.source in react.names:
            raise InvalidMachine(f"{row.edge.source} cannot lead to Paused. Go through a state of your own.")


def _reached(start: str, links: Iterable[tuple[str, str]]) -> set[str]:
    links, seen = list(links), {start}
    while more := {to for origin, to in links if origin in seen} - seen:
        seen |= more
    return seen


def _check_paths(machine: Machine, edges: list[Edge]) -> None:
    reachable = _reached(OBSERVE, ((edge.source, edge.dest) for edge in edges))
    can_end = _reached(DONE, ((edge.dest, edge.source) for edge in edges))
    for state in machine.states:
        if state.spec.name not in reachable:
            raise InvalidMachine(f"No path leads to {state.spec.name}. Use reroute() or with_transition().")
    for name in reversed(machine.names):  # The user's states first: they are the likelier cause.
        if not any(edge.source == name and edge.guard is None for edge in edges):
            raise InvalidMachine(f'{name} has no "otherwise" row, so a run could hang there. Add one with no guard.')
        if name not in can_end:
            raise InvalidMachine(f"Done cannot be reached from {name}.")


def _check_cycles(machine: Machine, edges: list[Edge]) -> None:
    bounded = {OBSERVE, PAUSED, DONE, *(state.spec.name for state in machine.states if state.spec.max_visits)}
    graph: TopologicalSorter[str] = TopologicalSorter()
    for edge in edges:
        if edge.source not in bounded and (edge.source, edge.guard) != (ACT, "call_progressed"):
            graph.add(edge.dest, edge.source)
    try:
        graph.prepare()
    except CycleError as error:
        raise InvalidMachine(
            f"The cycle {' -> '.join(error.args[1])} could go on for ever. Lead it through Observe, where the limits "
            "are checked, or give one of its states max_visits."
        ) from None
