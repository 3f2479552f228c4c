"""Milliseconds a step for each feature through each interface, on a short run and a long one.

python benchmarks/features.py [FEATURE ...]

A step is one model reply and its calls. Each figure is the median of five, with every transition stored.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import model_server
from model_server import lookup, result

from fsm_agent import MCP, Agent, Limits, Machine, Run, tool

SIZES = (15, 240)
ROOMY = Limits(max_iterations=10_000, context_tokens=100_000_000, repeat_window=10_000)


def blocking(key: int, part: int = 0) -> str:
    return result(key)


async def large(key: int, part: int = 0) -> str:
    return result(key, 200_000)


def features(url: str) -> dict[str, Callable[[int], dict[str, Any]]]:
    """For each, the agent's options for a run of so many steps."""

    def agent(model: str = "s{}-c1-w0", **options: Any) -> Callable[[int], dict[str, Any]]:
        return lambda steps: (
            {"model": model.format(steps), "base_url": url, "tools": [lookup], "limits": ROOMY} | options
        )

    def delegating(steps: int) -> dict[str, Any]:
        """The child's answer is always the same, so the limit ends the parent."""
        child = Agent("s0-c1-w0", base_url=url).as_tool("lookup", "Looks a record up.")
        return agent("s{}-c1-w0-sub", tools=[child], limits=Limits(steps, None, 100_000_000, 10_000))(steps)

    async def note(run: Any) -> None: ...

    noting = Machine.react().with_state("Note", note).reroute("CheckStop", to="Note").with_transition("Note", "Observe")
    return {
        "Chat Completions": agent(),
        "Responses": agent("openai:s{}-c1-w0"),
        "Messages": agent("anthropic:s{}-c1-w0"),
        "Text protocol": agent("s{}-c1-w0-text", protocol="text"),
        "Blocking tool": agent(tools=[tool(blocking, name="lookup")]),
        "8 parallel calls": agent("s{}-c8-w0"),
        "200 tools": agent(tools=[lookup, *(tool(lookup, name=f"other_{n}") for n in range(199))]),
        "200 KB results": agent(tools=[tool(large, name="lookup")], limits=Limits(10_000)),
        "Compaction": agent(limits=Limits(10_000, context_tokens=2_000)),
        "A state of one's own": agent(machine=noting),
        "Sub-agent": delegating,
        "MCP over stdio": agent(tools=[MCP([sys.executable, model_server.__file__, "mcp"])]),
    }


def interfaces(loop: asyncio.Runner) -> dict[str, Callable[[Agent], Run]]:
    def stream(agent: Agent) -> Run:
        list(events := agent.stream("Go"))
        return events.run

    async def astream(agent: Agent) -> Run:
        async for _ in (events := agent.astream("Go")):
            pass
        return events.run

    return {
        "arun": lambda agent: loop.run(agent.arun("Go")),
        "run": lambda agent: agent.run("Go"),
        "astream": lambda agent: loop.run(astream(agent)),
        "stream": stream,
    }


def per_step(drive: Callable[[Agent], Run], agent: Agent, steps: int) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run = drive(agent)
        times.append(time.perf_counter() - start)
        assert run.status == "done" and sum(step.source == "Think" for step in run.steps) >= steps
    return statistics.median(times[1:]) * 1000 / steps


def main() -> None:
    with model_server.running() as url, asyncio.Runner() as loop, tempfile.TemporaryDirectory() as folder:
        ways = interfaces(loop)
        print(f"| ms a step, at {SIZES[0]} / {SIZES[1]} steps | " + " | ".join(f"`{way}`" for way in ways) + " |")
        print("| --- " * (1 + len(ways)) + "|")
        for name, options in features(url).items():
            if not sys.argv[1:] or any(word.lower() in name.lower() for word in sys.argv[1:]):
                agents = {steps: Agent(**options(steps), store=Path(folder, f"{name}.db")) for steps in SIZES}
                cells = (" / ".join(f"{per_step(way, agents[n], n):.2f}" for n in SIZES) for way in ways.values())
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
