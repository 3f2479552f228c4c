"""Redraws the files in this folder. The runs are real ones, of a scripted model."""

from pathlib import Path

from fsm_agent import MCP, Agent, Diagram, Limits, Machine, RunState, Store, ToolError, tool
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.tools import calculator


@tool(idempotent=True)
def find_order(order_id: int) -> str:
    """Look an order up."""
    if order_id < 1:
        raise ToolError("There is no such order.")
    return "Delivered, $240"


@tool(approval=lambda args: args["amount"] > 100)
def refund(order_id: int, amount: float) -> str:
    """Refund an order."""
    return "Refunded"


@tool
def send_email(text: str) -> str:
    """Write to the customer."""
    return "Sent"


def passed(run: RunState, limits: Limits) -> bool:
    return bool(run.notes["Review"])


def unplanned(run: RunState, limits: Limits) -> bool:
    return "Plan" not in run.notes


FIND, MISS, REFUND = (
    call("find_order", order_id=42),
    call("find_order", order_id=0),
    call("refund", order_id=42, amount=240),
)
SCRIPTS = [
    ([FIND, "It was delivered."], 24),
    ([FIND, REFUND, "Refunded."], 9),
    ([MISS, FIND, "It was delivered."], 5),
    ([*[FIND] * 5, "I could not find out more."], 2),
]


def play(script: list, store: Store) -> str:
    agent = Agent(ScriptedModel(script), tools=[find_order, refund], store=store)
    run = agent.run("Where is order 42?")
    for item in run.pending:
        store.approve(item.id)
    return agent.resume(run.id).id


def architecture() -> Diagram:
    billing = Agent("openai:gpt-5.4-mini", tools=[refund, calculator]).as_tool("billing", "Settle a bill.")
    tools = [find_order, send_email, billing, MCP(["helpdesk-mcp"])]
    return Agent(["openai:gpt-5.4", "openai:gpt-5.4-mini"], name="support", tools=tools, store="runs.db").architecture()


def samples() -> dict[str, Diagram]:
    extended = (
        Machine.react()
        .with_state("Plan", lambda run: run.task)
        .with_transition("Observe", "Plan", when=unplanned)
        .with_transition("Plan", "Think")
        .with_state("Review", lambda run: run.answer, max_visits=3)
        .reroute("CheckStop", "completed", to="Review")
        .with_transition("Review", "Done", when=passed)
        .with_transition("Review", "Nudge")
    )
    one, many = Store(":memory:"), Store(":memory:")
    for script, times in SCRIPTS:
        for _ in range(times):
            play(script, many)
    machine = Agent(ScriptedModel([])).diagram()
    return {f"machine.{suffix}": machine for suffix in ("dot", "mmd", "svg", "png")} | {
        "extended.svg": Agent(ScriptedModel([]), machine=extended).diagram(),
        "architecture.svg": architecture(),
        "run.svg": one.get(play([MISS, FIND, REFUND, "Refunded."], one)).diagram(),
        "runs.svg": many.diagram(),
    }


if __name__ == "__main__":
    for name, diagram in samples().items():
        print(diagram.save(Path(__file__).with_name(name)))
