"""Start-up, long runs, large stores and crowds. Linux only: it reads /proc.

python benchmarks/scale.py [start] [command] [long] [listing] [lag] [crowd] [growth] [local]
"""

import asyncio
import compileall
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import model_server
from model_server import lookup

import fsm_agent
from fsm_agent import Agent, Limits, Store, tool
from fsm_agent.machine.facts import Reply
from fsm_agent.store import records
from fsm_agent.testing import call

COMMAND = Path(sys.executable).with_name("fsm-agent")
# Takes the write lock for 50 ms in every 100.
RIVAL = """if True:
    import sqlite3, sys, time
    db = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
    while True:
        db.execute("BEGIN IMMEDIATE")
        db.execute("UPDATE runs SET updated_at = updated_at + 1 WHERE number = 1")
        time.sleep(0.05)
        db.execute("COMMIT")
        time.sleep(0.05)
"""


def ms(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def process_ms(*words: Any) -> float:
    return ms(lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True), 7)


def remote(url: str, store: Path, model: str) -> Agent:
    return Agent(model, base_url=url, tools=[lookup], store=store)


class Caller:
    """Makes so many calls, then one that needs approval, then answers."""

    name = "caller"

    def __init__(self, calls: int) -> None:
        self.calls, self.replies = calls, count(1)

    async def reply(self, request: Any, emit: Any = None) -> Reply:
        key = next(self.replies)
        return (
            Reply("Done") if key > self.calls + 1 else Reply("", (call("lookup", key=key if key <= self.calls else 0),))
        )


def pausing(store: Path, calls: int) -> Agent:
    limits = Limits(max_iterations=10**6, context_tokens=10**9)
    return Agent(Caller(calls), tools=[tool(lookup, approval=lambda args: not args["key"])], limits=limits, store=store)


def start(url: str, store: Path) -> None:
    compileall.compile_dir(Path(fsm_agent.__file__).parent, quiet=1)
    remote(url, store, "s1-c1-w0").run("Go")
    bare = process_ms(sys.executable, "-c", "pass")
    ours, theirs = (process_ms(sys.executable, "-c", f"import {name}") - bare for name in ("fsm_agent", "openai"))
    listing = process_ms(COMMAND, "runs", "--store", store)
    print(f"import fsm_agent {ours:.0f} ms, import openai {theirs:.0f} ms, less Python's own start of {bare:.0f} ms")
    print(f"fsm-agent runs {listing:.0f} ms, Python's start included")


def command(url: str, store: Path) -> None:
    tools = f"{model_server.__file__}:lookup"
    for options in ((), ("--stream",), ("--json",)):
        words = (COMMAND, "run", "Go", "--base-url", url, "--tools", tools, "--store", store, "--max-iterations", 999)
        short, long = (process_ms(*words, "--model", f"s{steps}-c1-w0", *options) for steps in (1, 301))
        each = (long - short) / 300
        print(f"fsm-agent run {' '.join(options)}: {short:.0f} ms for one step, {each:.2f} ms for each more")


def long(url: str, store: Path) -> None:
    def measure(transitions: int) -> None:
        agent = pausing(store, transitions // 6)
        run = agent.run("Go")
        run_id, seq = run.id, run.seq
        agent.store.approve(run.pending[0].id)
        del run
        replay = [COMMAND, "replay", run_id, "--store", store]
        figures = {
            "replay": ms(lambda: agent.store.get(run_id).replay()),
            "fork": ms(lambda: agent.fork(run_id, at=seq)),
            "resume": ms(lambda: agent.resume(run_id), 1),
            "fsm-agent replay": ms(lambda: subprocess.run(replay, capture_output=True)),
        }
        print(f"{seq:,} transitions:", ", ".join(f"{name} {time:.0f} ms" for name, time in figures.items()))

    measure(10_000)
    measure(100_000)


def listing(url: str, store: Path) -> None:
    done, paused = remote(url, store, "s0-c1-w0").run("Go"), pausing(store, 0).run("Go")
    appends = [records.prepare(run.steps, run._folded) for run in (done, paused)]
    runs = [(records.new_head(None, done.steps[0].fact), appends[n % 1_000 == 0]) for n in range(100_000)]
    opened = Store(store)
    opened._add(runs)
    del runs
    figures = {
        "the newest 50": ms(lambda: opened.runs(limit=50)),
        "the paused": ms(lambda: opened.runs(status="paused")),
        "the inbox of 100": ms(opened.pending),
        "a search that finds nothing": ms(lambda: opened.runs(search="nothing")),
        "all": ms(opened.runs),
        "fsm-agent runs": process_ms(COMMAND, "runs", "--store", store),
    }
    print("100,000 runs:", ", ".join(f"{name} {time:.1f} ms" for name, time in figures.items()))


async def together(agent: Agent, runs: int) -> None:
    assert {run.answer for run in await asyncio.gather(*(agent.arun("Go") for _ in range(runs)))} == {"#5#"}


def lag(url: str, store: Path) -> None:
    async def worst() -> float:
        agent = remote(url, store, "s5-c1-w50")
        await agent.arun("Go")
        work, lags = asyncio.ensure_future(together(agent, 200)), []
        while not work.done():
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - before - 0.001)
        await work
        return max(lags) * 1000

    alone = statistics.median(asyncio.run(worst()) for _ in range(3))
    with subprocess.Popen([sys.executable, "-c", RIVAL, store]) as rival:
        contended = statistics.median(asyncio.run(worst()) for _ in range(3))
        gc.freeze()  # Otherwise the worst lag is Python's collector, going over the objects that the SDK's import made.
        frozen = statistics.median(asyncio.run(worst()) for _ in range(3))
        rival.kill()
    print(f"Worst lag of the loop with 200 runs: {alone:.0f} ms alone, {contended:.0f} ms with another writer")
    print(f"The same with another writer, after gc.freeze(): {frozen:.0f} ms")


def crowd(url: str, store: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    seconds = ms(lambda: asyncio.run(together(remote(url, store, "s5-c1-w50"), 2_000)), 1) / 1000
    print(f"2,000 runs of 5 steps at once under 1,024 open files: {seconds:.1f} s")


def growth(url: str, store: Path) -> None:
    async def sizes() -> list[str]:
        agent, found = remote(url, store, "s5-c1-w0"), []
        for batch in range(1, 501):
            await together(agent, 20)
            if batch in (50, 250, 500):
                gc.collect()
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                found.append(f"{pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB after {batch * 20:,} runs")
        return found

    print("Resident memory:", ", ".join(asyncio.run(sizes())))


def local(url: str, store: Path) -> None:
    def timed(task: str, tokens: int) -> tuple[fsm_agent.Usage, float, float]:
        began, moments = time.perf_counter(), []
        with Agent("local", settings={"max_new_tokens": tokens}, store=store).stream(task) as stream:
            for event in stream:
                if isinstance(event, fsm_agent.TextDelta):
                    moments.append(time.perf_counter())
                elif moments:
                    break
        return stream.run.usage, moments[0] - began, moments[-1] - moments[0]

    timed("Hello.", 2)
    usage, reading, writing = timed(f"Tell a long story about these numbers: {list(range(300))}", 100)
    print(f"Local model: reads {usage.input_tokens / reading:.0f}, writes {usage.output_tokens / writing:.1f} tokens/s")


PARTS = {part.__name__: part for part in (start, command, long, listing, lag, crowd, growth, local)}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        with model_server.running() as server, tempfile.TemporaryDirectory() as folder:
            PARTS[sys.argv[1]](server, Path(folder, "runs.db"))
    else:
        for name in sys.argv[1:] or [name for name in PARTS if name != "local"]:
            subprocess.run([sys.executable, __file__, name], check=True)
