"""Spells a graph as a Mermaid flowchart."""

import re
from collections.abc import Sequence

from fsm_agent.drawing.graph import TONES, Graph

SHAPES = {"box": '("{}")', "dot": '((" "))', "store": '[("{}")]'}
# Labels are read as HTML, Markdown, maths and icon names, so all marks but the harmless ones go by number.
SPECIAL = re.compile(r"[^\w ,.()/×≥≤·→…'=?!-]|(?<![^\W_])_|_(?![^\W_])|^-|(?<=\d)[.)](?= )")


def to_mermaid(graph: Graph) -> str:
    lines = [f"{node.id}{SHAPES[node.shape].format(_label(node.lines))}:::{node.tone}_tone" for node in graph.nodes]
    styles: dict[str, list[str]] = {}
    for number, link in enumerate(sorted(graph.links, key=lambda link: not link.spine)):
        label = f'|"{_label(link.lines)}"|' if link.lines else ""
        lines.append(f"{link.source} {'-.->' if link.dashed else '-->'}{label} {link.dest}")
        styles.setdefault(f"stroke:{TONES[link.tone].line},stroke-width:{link.width:g}px", []).append(str(number))
    if graph.caption:
        lines += [f'caption["{_label(graph.caption)}"]', "style caption fill:none,stroke:none"]
    for tone in dict.fromkeys(node.tone for node in graph.nodes):
        colours = TONES[tone]
        lines.append(f"classDef {tone}_tone fill:{colours.fill},stroke:{colours.line},color:{colours.ink}")
    lines += [f"linkStyle {','.join(numbers)} {style}" for style, numbers in styles.items()]
    return f"flowchart {graph.direction}\n" + "".join(f"    {line}\n" for line in lines)


def _label(lines: Sequence[str]) -> str:
    return "<br>".join(SPECIAL.sub(lambda mark: f"#{ord(mark[0])};", line) for line in lines)
