"""A support agent whose larger refunds need approval. support_service.py serves it."""

import os

from shop import Shop

from fsm_agent import Agent, Context, tool


@tool(idempotent=True)
def find_order(ctx: Context[Shop], order_id: str) -> dict[str, object]:
    """Look an order up."""
    return ctx.deps.find(order_id)


@tool(approval=lambda args: args["amount"] > 100)
def refund(ctx: Context[Shop], order_id: str, amount: float) -> str:
    """Refund an amount of an order."""
    return ctx.deps.refund(order_id, amount, key=ctx.call_key)


model = os.environ.get("FSM_AGENT_MODEL", "local")
agent = Agent(model, name="support", instructions="You work in a shop's support.", tools=[find_order, refund])
