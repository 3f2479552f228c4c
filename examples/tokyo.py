"""Two searches and the calculator. Run: python examples/tokyo.py [MODEL] [--web]

It searches the files in facts/, or with --web the web, which needs $TAVILY_API_KEY.
"""

import argparse
from pathlib import Path

from fsm_agent import Agent, Limits, Machine, RunState
from fsm_agent.tools import calculator, folder_search, search

QUESTION = "What is the population of Tokyo, and what percentage of Japan's is that?"
ABOUT = "Search an encyclopedia for facts about one place."


def not_calculated(run: RunState, limits: Limits) -> bool:
    """Call the calculator tool to compute the percentage."""
    return run.answered and not any(call.name == "calculator" for message in run.messages for call in message.calls)


# A small model finds both figures and then invents the percentage. This row sends such an answer back.
machine = Machine.react().with_transition("CheckStop", "Nudge", when=not_calculated, before="completed")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="local")
    parser.add_argument("--base-url")
    parser.add_argument("--web", action="store_true")
    args = parser.parse_args()

    facts = folder_search(Path(__file__).with_name("facts"), name="search", description=ABOUT, max_results=1)
    tools = [search if args.web else facts, calculator]
    agent = Agent(args.model, base_url=args.base_url, tools=tools, machine=machine, verbose=True)
    run = agent.run(QUESTION)
    print(f"\n{run.answer}\nWalk through it with: fsm-agent replay {run.id}")
