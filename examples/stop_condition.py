"""Stop calling tools once three results are in. Its diagram is stop_condition.svg.

Run: fsm-agent run "Keep doubling 7." --agent examples/stop_condition.py:agent
"""

import os

from fsm_agent import Agent, Limits, Machine, RunState
from fsm_agent.tools import calculator


def enough_results(run: RunState, limits: Limits) -> bool:
    """Three calls of this turn have succeeded."""
    return sum(message.role == "tool" and not message.failed for message in run.messages[run.task_index :]) >= 3


machine = Machine.react().with_transition("CheckStop", "ForceAnswer", when=enough_results)
agent = Agent(os.environ.get("FSM_AGENT_MODEL", "local"), tools=[calculator], machine=machine)
