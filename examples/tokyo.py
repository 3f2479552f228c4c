"""Two searches and the calculator. Run: python examples/tokyo.py [MODEL] [--web]

It searches the files in facts/, or with --web the web, which needs $TAVILY_API_KEY.
"""

import argparse
from pathlib import Path

from fsm_agent import Agent
from fsm_agent.tools import calculator, folder_search, search

QUESTION = "What is the population of Tokyo, and what percentage of Japan's is that?"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="local")
    parser.add_argument("--base-url")
    parser.add_argument("--web", action="store_true")
    args = parser.parse_args()

    finder = search if args.web else folder_search(Path(__file__).with_name("facts"), name="search", max_results=1)
    agent = Agent(args.model, base_url=args.base_url, tools=[finder, calculator], verbose=True)
    run = agent.run(QUESTION)
    print(f"\n{run.answer}\nWalk through it with: fsm-agent replay {run.id}")
