"""Plan before the first action. Its diagram is plan_first.svg.

Run: fsm-agent run "What is 17% of 2,350?" --agent examples/plan_first.py:agent
"""

import os

from fsm_agent import Agent, AskModel, Limits, Machine, RunState
from fsm_agent.tools import calculator


def plan(run: RunState) -> AskModel:
    """Have the model write a plan."""
    return AskModel("Write a short numbered plan for the task. Do not carry it out yet.", share=True)


def unplanned(run: RunState, limits: Limits) -> bool:
    """This turn has no plan yet."""
    return "Plan" not in run.notes


machine = (
    Machine.react()
    .with_state("Plan", plan, idempotent=True)
    .with_transition("Observe", "Plan", when=unplanned)
    .with_transition("Plan", "Think")
)
agent = Agent(os.environ.get("FSM_AGENT_MODEL", "local"), tools=[calculator], machine=machine)
