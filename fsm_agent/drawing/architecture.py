"""The diagram of what an agent is made of."""

from fsm_agent.drawing.diagram import Diagram
from fsm_agent.drawing.graph import Graph, Link, Node
from fsm_agent.drawing.words import label_text
from fsm_agent.machine.setup import Architecture, ToolSpec

APPROVAL = {"never": "", "sometimes": "may need approval", "always": "needs approval"}


def architecture_diagram(architecture: Architecture) -> Diagram:
    """The agent with its models, tools, MCP servers, sub-agents and store."""
    nodes = [Node("agent", (label_text(architecture.name),), "main")]
    links: list[Link] = []
    _add_parts(architecture, "agent", nodes, links)
    # Sub-agents run in their parent's store, so there is only one.
    nodes.append(Node("store", (label_text(architecture.store),), "side", "store"))
    links.append(Link("agent", "store", ("journal",)))
    return Diagram(Graph("architecture", tuple(nodes), tuple(links), direction="LR"))


def _add_parts(agent: Architecture, owner: str, nodes: list[Node], links: list[Link]) -> None:
    def add(role: str, tone: str, *lines: str, dashed: bool = False) -> str:
        node = Node(f"part{len(nodes)}", tuple(label_text(line) for line in lines if line), tone)
        nodes.append(node)
        links.append(Link(owner, node.id, (role,), dashed=dashed))
        return node.id

    for place, model in enumerate(agent.models):
        add(f"fallback {place}" if place else "model", "own", model, dashed=place > 0)
    for tool in agent.tools:
        tone = "wait" if tool.approval != "never" else "end" if tool.idempotent else "side"
        add("tool", tone, tool.name, _marks(tool))
    for server in agent.servers:
        add("MCP server", "side", server)
    for tool, child in agent.agents:
        _add_parts(child, add("sub-agent", "main", tool.name, _marks(tool)), nodes, links)


def _marks(tool: ToolSpec) -> str:
    marks = (APPROVAL[tool.approval], "idempotent" if tool.idempotent else "", "polling" if tool.polling else "")
    return f"({', '.join(filter(None, marks))})" if any(marks) else ""
