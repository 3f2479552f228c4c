"""How fast the viewer's pages open and its steps move, in Chromium, on a large store.

python benchmarks/viewer.py [--runs 10000] [--steps 5000]
"""

import argparse
import asyncio
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from itertools import count
from pathlib import Path

from attrs import evolve
from playwright.sync_api import Browser, sync_playwright

from fsm_agent import Agent, Limits, Store, tool
from fsm_agent.machine.facts import Reply
from fsm_agent.models.base import Request
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.views.web import serve

STEPS_PER_CALL = 6
REPEATS = 5
PRICED = Reply(model="gpt-5.4-mini", provider="openai")

# Milliseconds from the start of navigation until the frame that shows `selector` has been painted.
OPENED = """selector => new Promise((done, fail) => {
  setTimeout(() => fail(new Error(`The page never showed ${selector}`)), 30000);
  const check = () => document.querySelector(selector)
    ? setTimeout(() => done(performance.now())) : requestAnimationFrame(check);
  requestAnimationFrame(check);
})"""

# Milliseconds of script and layout for each move of the slider.
MOVED = """async places => {
  const slider = document.querySelector("input[type=range]"), times = [];
  for (const place of places) {
    await new Promise(requestAnimationFrame);
    const start = performance.now();
    slider.value = place;
    slider.dispatchEvent(new Event("input"));
    document.body.offsetHeight;
    times.push(performance.now() - start);
  }
  return times;
}"""


@tool(idempotent=True)
def read(page: int) -> str:
    """Read a page."""
    return f"Page {page}. ".ljust(1_000, "x")


@tool(approval=True)
def refund(amount: int) -> str:
    """Refund an order."""
    return "Refunded"


async def fill(store: Store, runs: int, steps: int) -> None:
    """One short run in ten waits for approval. The newest run is the long one."""
    numbers = count()

    def short(request: Request) -> Reply:
        return evolve(PRICED, text="Done.") if next(numbers) % 10 else evolve(PRICED, calls=(call("refund", amount=5),))

    agent = Agent(ScriptedModel(short), tools=[refund], store=store)
    for start in range(0, runs, 100):
        await asyncio.gather(*(agent.arun(f"Ticket {n}", run_id=f"t{n}") for n in range(start, min(start + 100, runs))))
    calls = -(-steps // STEPS_PER_CALL)
    script = [evolve(PRICED, text="I will read on.", calls=(call("read", page=n),)) for n in range(calls)]
    reader = Agent(
        ScriptedModel([*script, evolve(PRICED, text="Read.")]), tools=[read], store=store, limits=Limits(calls + 1)
    )
    await reader.arun("Read the book.", run_id="long")


def run_server(path: Path, addresses: multiprocessing.SimpleQueue) -> None:
    serve(Store(path), 0, addresses.put)


def measure(browser: Browser, address: str, steps: int) -> None:
    pages = {
        "list of runs": ("#runs", "tbody tr"),
        "search": ("#runs?search=Ticket+77", "tbody tr"),
        "inbox": ("#inbox", ".inbox .card"),
        "short run": ("#run?id=t1", ".node.now"),
        "long run": ("#run?id=long", ".node.now"),
    }
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    print(f"{'Opening, ms':<20}{'first':>8}{'median':>8}")
    for name, (route, selector) in pages.items():
        times, priced = [], []
        for _ in range(REPEATS):
            page.goto("about:blank")
            page.goto(address + route, wait_until="commit")
            times.append(page.evaluate(OPENED, selector))
            if route.startswith("#run?"):  # Prices come after the page, and would slow the next opening.
                priced.append(page.evaluate(OPENED, ".cost:not(:empty)"))
        for label, figures in ((name, times), ("  with its prices", priced)):
            if figures:
                print(f"{label:<20}{figures[0]:>8.0f}{statistics.median(figures):>8.0f}")
    print(f"{'Moving, ms':<20}{'worst':>8}{'median':>8}")
    for name, places in {"one step": range(steps, steps - 100, -1), "a jump": range(1, steps, steps // 50)}.items():
        times = page.evaluate(MOVED, list(places))
        print(f"{name:<20}{max(times):>8.1f}{statistics.median(times):>8.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=5_000)
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("There is no chromium on PATH.")
    with tempfile.TemporaryDirectory() as folder, Store(path := Path(folder, "runs.db")) as store:
        asyncio.run(fill(store, options.runs, options.steps))
        steps = store.get("long").seq
        print(f"{len(store.runs()):,} runs, {len(store.pending()):,} pending items, a run of {steps:,} steps")
        context = multiprocessing.get_context("spawn")  # The server starts cold, as it does for a user.
        server = context.Process(target=run_server, args=(path, addresses := context.SimpleQueue()))
        server.start()
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
                measure(browser, addresses.get(), steps)
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
