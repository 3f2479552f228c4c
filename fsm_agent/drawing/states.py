"""Diagrams of the table: by itself, with one run's path, and with the traffic of many runs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from attrs import evolve

from fsm_agent.drawing.chart import Chart, Key, key_of
from fsm_agent.drawing.diagram import Diagram
from fsm_agent.drawing.words import label_text
from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import Step
from fsm_agent.machine.messages import plural
from fsm_agent.machine.setup import Setup


def machine_diagram(setup: Setup) -> Diagram:
    """The table, with the agent's limits on its guards."""
    return Diagram(Chart([setup]).plain())


def run_diagram(steps: Sequence[Step], at: int | None = None) -> Diagram:
    """One run on the table that it ran on. With `at`, the run as it stood after that step."""
    if at is not None and not (type(at) is int and 1 <= at <= len(steps)):
        raise UsageError(f"The run has steps 1 to {len(steps)}, so there is no step {at!r} to draw.")
    chart = Chart([step.setup for step in steps if step.setup], map(key_of, steps))
    counts = Counter(map(key_of, steps[:at]))
    if at is None:
        return Diagram(chart.travelled("run", counts, len(steps[:1]), plural(len(steps), "step")))
    step = steps[at - 1]
    caption = label_text(f"Step {at:,} of {len(steps):,}: {step.source} → {step.dest}")
    graph = chart.travelled("run", counts, 1, caption)
    nodes = (evolve(node, tone="here") if node.id == chart.ids[step.dest] else node for node in graph.nodes)
    links = (evolve(link, tone="here") if link.id == chart.link_id(step) else link for link in graph.links)
    return Diagram(evolve(graph, nodes=tuple(nodes), links=tuple(links)))


def traffic_diagram(setups: Sequence[Setup], counts: Mapping[Key, int], runs: int) -> Diagram:
    """How often `runs` runs took each row. `counts` is keyed by source, destination and guard."""
    taken = {key: count for key, count in counts.items() if count}
    caption = f"{plural(runs, 'run')}, {plural(sum(taken.values()), 'step')}"
    return Diagram(Chart(setups, taken).travelled("runs", taken, runs, caption))
