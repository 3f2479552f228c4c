"""What a diagram shows, before it is spelt as DOT or Mermaid."""

from typing import Literal

from attrs import frozen


@frozen
class Colours:
    """Each box has its own fill and ink, so it reads the same on any page."""

    fill: str
    line: str
    ink: str = "#0f172a"


TONES = {
    "main": Colours("#dbeafe", "#2563eb"),
    "side": Colours("#f1f5f9", "#64748b"),
    "own": Colours("#ede9fe", "#7c3aed"),
    "wait": Colours("#fef3c7", "#d97706"),
    "end": Colours("#dcfce7", "#16a34a"),
    "trouble": Colours("#fee2e2", "#dc2626"),
    "unused": Colours("#ffffff", "#d3dae4", "#98a3b3"),
    "here": Colours("#c2410c", "#c2410c", "#ffffff"),
}


@frozen
class Node:
    id: str
    """Generated, so that no name needs to be a valid identifier."""
    lines: tuple[str, ...]
    tone: str
    shape: Literal["box", "dot", "store"] = "box"
    spine: bool = False
    """One of the boxes that stand in a straight line."""
    seat: int = 0
    """Graphviz is told of the boxes in this order, which decides the side that each ends up on."""


@frozen
class Link:
    source: str
    dest: str
    lines: tuple[str, ...] = ()
    tone: str = "side"
    width: float = 1.0
    dashed: bool = False
    spine: bool = False
    """It is kept straight."""
    span: int = 1
    """The fewest levels that it descends, to leave room for boxes beside it."""
    back: bool = False
    """It leads against the flow."""

    @property
    def id(self) -> str:
        return f"{self.source}_{self.dest}"


@frozen
class Graph:
    title: str
    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    caption: tuple[str, ...] = ()
    direction: Literal["TB", "LR"] = "TB"
