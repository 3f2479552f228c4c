"""Review each answer before giving it. Its diagram is review.svg.

Run: fsm-agent run "What is 17% of 2,350?" --agent examples/review.py:agent
"""

import os

from fsm_agent import Agent, AskModel, Limits, Machine, RunState
from fsm_agent.tools import calculator


def review(run: RunState) -> AskModel:
    """Have the model check its answer."""
    return AskModel("Does your answer cover the whole task and agree with the tool results? Say YES, or what is wrong.")


def passed(run: RunState, limits: Limits) -> bool:
    """The review found nothing wrong."""
    return str(run.notes["Review"]).strip("*_ ").upper().startswith("YES")


machine = (
    Machine.react()
    .with_state("Review", review, idempotent=True, max_visits=3)
    .reroute("CheckStop", "completed", to="Review")
    .with_transition("Review", "Done", when=passed)
    .with_transition("Review", "Nudge")
)
agent = Agent(os.environ.get("FSM_AGENT_MODEL", "local"), tools=[calculator], machine=machine)
