"""Spells a graph in Graphviz's language."""

from collections.abc import Sequence

from fsm_agent.drawing.graph import TONES, Graph, Link, Node

FONT = "Arial,Helvetica,sans-serif"
INK = "#334155"
SHAPES = {
    "box": {},
    "dot": {"shape": "circle", "width": "0.16", "height": "0.16", "fixedsize": "true"},
    "store": {"shape": "cylinder", "style": "filled", "margin": "0.2,0.14"},
}


def to_dot(graph: Graph, dpi: int | None = None) -> str:
    import graphviz

    dot = graphviz.Digraph(graph.title)
    gap, width = ("0.2", "1.3") if graph.direction == "TB" else ("0.5", "2.1")
    # A white sheet of its own keeps the lines and labels readable on a dark page.
    dot.attr("graph", bgcolor="white", pad="0.25", rankdir=graph.direction, nodesep="0.35", ranksep=gap)
    dot.attr("graph", fontname=FONT, fontsize="11", fontcolor=INK, dpi=str(dpi) if dpi else None)
    if graph.caption:
        dot.attr("graph", label=_label((" ", *graph.caption)))
    dot.attr("node", shape="box", style="rounded,filled", fontname=FONT, fontsize="14", margin="0.2,0.1", width=width)
    dot.attr("edge", fontname=FONT, fontsize="11", arrowsize="0.7")
    for node in sorted(graph.nodes, key=lambda node: node.seat):
        dot.node(node.id, _label(node.lines), **_node_style(node))
    for link in graph.links:
        # Left to itself, dot breaks cycles wherever its search meets them, and the main loop loses its order.
        ends = (link.dest, link.source) if link.back else (link.source, link.dest)
        dot.edge(*ends, _label([f" {line} " for line in link.lines]) or None, **_link_style(link))
    return str(dot.source)


def _label(lines: Sequence[str]) -> str:
    import graphviz

    # Graphviz reads entities such as &lt; even in plain labels.
    label: str = graphviz.nohtml(r"\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in lines))
    return label


def _node_style(node: Node) -> dict[str, str | None]:
    colours = TONES[node.tone]
    return {
        "id": node.id,
        "color": colours.line,
        "fillcolor": colours.line if node.shape == "dot" else colours.fill,
        "fontcolor": colours.ink,
        "penwidth": "1.6" if node.spine else None,
        "group": "spine" if node.spine else None,
        **SHAPES[node.shape],
    }


def _link_style(link: Link) -> dict[str, str | None]:
    colours = TONES[link.tone]
    return {
        "id": link.id,
        "color": colours.line,
        "fontcolor": {"unused": colours.ink, "side": INK}.get(link.tone, colours.line),
        "penwidth": f"{link.width:g}" if link.width != 1 else None,
        "style": "dashed" if link.dashed else None,
        "weight": "100" if link.spine else None,
        "dir": "back" if link.back else None,
        "minlen": str(link.span) if link.span > 1 else None,
    }
