"""Lays tables out as boxes and arrows, with the main loop as the spine."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from attrs import evolve

from fsm_agent.drawing.graph import Graph, Link, Node
from fsm_agent.drawing.words import condition, label_text, state_lines
from fsm_agent.machine.facts import Step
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
    Setup,
    StateSpec,
)

Key = tuple[str, str, str | None]
"""A row's source, destination and guard."""

START = "start"
OPENING: Key = (DONE, OBSERVE, None)
BOX_TONES = dict.fromkeys((OBSERVE, THINK, ACT, CHECK_STOP), "main") | {PAUSED: "wait", DONE: "end"}
ARROW_TONES = dict.fromkeys((NUDGE, RECOVER, FORCE_ANSWER), "trouble") | {PAUSED: "wait"}
DETOURS = (NUDGE, FORCE_ANSWER, COMPACT, RECOVER, PAUSED)
ORDER = (OBSERVE, PAUSED, THINK, ACT, COMPACT, RECOVER, CHECK_STOP, NUDGE, FORCE_ANSWER, DONE)
"""An arrow to an earlier state is laid out backwards. This order and the next were chosen for having few crossings."""
SEATS = (ACT, PAUSED, NUDGE, THINK, OBSERVE, COMPACT, DONE, ANY, CHECK_STOP, RECOVER, FORCE_ANSWER)
"""ANY stands for the user's states."""


def key_of(row: Edge | Step) -> Key:
    return row.source, row.dest, row.guard


class Chart:
    """The rows of one or more tables. Implied rows, and those from any state, are drawn only if `taken`."""

    def __init__(self, setups: Sequence[Setup], taken: Iterable[Key] = ()) -> None:
        self.setups = setups or [Setup()]
        edges = {key_of(edge): edge for setup in setups for edge in setup.edges}
        self.everywhere = [edge for edge in edges.values() if edge.source == ANY]
        self.rows = {key: edge for key, edge in edges.items() if edge.source != ANY and not edge.implied}
        for key in sorted(set(taken) - set(self.rows), key=str):
            self.rows[key] = edges.get(key) or Edge(*key)
        self.own = {state.name: state for setup in setups for state in setup.states}
        names = dict.fromkeys((*BUILT_IN, *self.own, *(name for key in self.rows for name in key[:2])))
        self.ids = {name: name if name in BUILT_IN else f"state{at}" for at, name in enumerate(names)}
        self.spine = self._spine()
        self.order = self._order()

    def link_id(self, step: Step) -> str:
        return Link(START if step.seq == 1 else self.ids[step.source], self.ids[step.dest]).id

    def plain(self) -> Graph:
        links = map(self._link, self._bundles())
        caption = tuple(label_text(f"Any state leads to {row.dest} when {row.guard}.") for row in self.everywhere)
        return Graph("machine", (self._start(), *map(self._node, self.order)), (self._entry(), *links), caption)

    def travelled(self, title: str, counts: Mapping[Key, int], runs: int, caption: str) -> Graph:
        """Rows that were taken have a count, and a width to match. The rest fade."""
        counts = Counter(counts) - Counter({OPENING: runs})
        most = max([runs, *counts.values()])
        reached = {dest for _, dest, _ in counts} | ({OBSERVE} if runs else set())
        nodes = [
            self._node(name) if name in reached else evolve(self._node(name), tone="unused") for name in self.order
        ]
        links = [evolve(self._entry(), lines=(f"×{runs:,}",) if runs > 1 else (), width=_width(runs, most))]
        links += (self._counted(rows, counts, most) for rows in self._bundles())
        return Graph(title, (self._start(), *nodes), tuple(links), (caption,))

    def _spine(self) -> list[str]:
        """The way of a run in which nothing goes wrong: down to CheckStop, then on to Done."""
        spine = [OBSERVE]
        while spine[-1] != DONE:
            rows = [row for row in self.rows.values() if row.source == spine[-1] and row.dest not in (*spine, *DETOURS)]
            spine.append(min(rows, key=_unusualness).dest if rows else DONE)
        return spine

    def _order(self) -> list[str]:
        """A user's state goes above the next one on the spine, or else under the first state that leads to it."""
        order = list(ORDER)
        for name, below in reversed(list(pairwise(self.spine))):
            if name not in order:
                order.insert(order.index(below), name)
        for name in self.ids:
            if name not in order:
                sources = (source for source, dest, _ in self.rows if dest == name and source in order[:-1])
                order.insert(order.index(next(sources, order[-2])) + 1, name)
        return order

    def _bundles(self) -> list[list[Edge]]:
        """Rows with the same two ends share an arrow."""
        bundles: dict[tuple[str, str], list[Edge]] = {}
        for row in self.rows.values():
            bundles.setdefault((row.source, row.dest), []).append(row)
        return list(bundles.values())

    def _start(self) -> Node:
        return Node(START, (), "main", "dot", spine=True)

    def _entry(self) -> Link:
        return Link(START, OBSERVE, ("task",), "main", 2, spine=True)

    def _node(self, name: str) -> Node:
        tone = BOX_TONES.get(name, "side" if name in BUILT_IN else "own")
        lines = state_lines(self.own.get(name, StateSpec(name)))
        seat = SEATS.index(name if name in SEATS else ANY)
        return Node(self.ids[name], lines, tone, spine=name in self.spine, seat=seat)

    def _counted(self, rows: list[Edge], counts: Counter[Key], most: int) -> Link:
        link = self._link(rows)
        if not (taken := {row: count for row in rows if (count := counts[key_of(row)])}):
            return evolve(link, tone="unused", width=1)  # Without its label, dot would lay the whole table out anew.
        lines = tuple(f"{condition(row, self.setups)} ×{count:,}".strip() for row, count in taken.items())
        tone = ARROW_TONES.get(rows[0].dest, "main")
        return evolve(link, lines=lines, tone=tone, width=_width(sum(taken.values()), most), dashed=False)

    def _link(self, rows: list[Edge]) -> Link:
        source, dest = rows[0].source, rows[0].dest
        straight = (source, dest) in pairwise(self.spine)
        main = straight or (source, dest) == (CHECK_STOP, OBSERVE)
        return Link(
            self.ids[source],
            self.ids[dest],
            tuple(filter(None, (condition(row, self.setups) for row in rows))),
            "main" if main else "side",
            width=2 if main else 1,
            dashed=source in (PAUSED, DONE),
            spine=straight,
            span=2 if straight else 1,
            back=self.order.index(dest) < self.order.index(source),
        )


def _unusualness(row: Edge) -> tuple[bool, bool]:
    return row.guard == "cancelled", row.guard != ("completed" if row.source == CHECK_STOP else None)


def _width(count: int, most: int) -> float:
    return round(1.1 + 2.2 * math.sqrt(count / most), 1) if count else 1
