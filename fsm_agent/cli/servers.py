"""Commands that serve until they are stopped."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import click

from fsm_agent.cli.common import command, existing_store, print_json
from fsm_agent.cli.loading import load_agent, load_object
from fsm_agent.store.store import Store
from fsm_agent.views.terminal import say

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@command
@click.option("--agent", "reference", required=True, metavar="MODULE:NAME", help="The agent whose runs to drive.")
@click.option("--deps", metavar="MODULE:FACTORY", help="A function that builds deps. It may take the run's id.")
@click.option("--concurrency", type=click.IntRange(1), default=20, show_default=True, help="Runs at a time.")
def worker(reference: str, deps: str | None, concurrency: int, location: str | None) -> None:
    """Drive an agent's runs in the background.

    It takes those that were submitted, whose decisions are in, or whose process died. SIGTERM or Ctrl-C lets the runs
    in hand end; a second one stops at once.
    """
    from fsm_agent.worker import work

    agent, factory = load_agent(reference, location), load_object(deps) if deps else None
    if not logging.getLogger().handlers:  # Else the agent's module has set logging up.
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("fsm_agent").setLevel(logging.INFO)
    banner = f"Driving the runs of {agent.name!r} in {agent.store.database.label}"
    asyncio.run(_until_signalled(work(agent, deps=factory, concurrency=concurrency), banner))


async def _until_signalled(work: Coroutine[Any, Any, None], banner: str) -> None:
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()

    def drain() -> None:
        task.cancel()
        say("Finishing the runs in hand. A second signal stops at once.", err=True)

    def on_signal(number: int, frame: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(drain)

    for each in STOP_SIGNALS:
        signal.signal(each, on_signal)
    say(banner, err=True)
    with suppress(asyncio.CancelledError):
        await task


@command
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
def ui(port: int, location: str | None, as_json: bool) -> None:
    """Serve the viewer on this machine, and print its address."""
    from fsm_agent.views.web import serve

    store = Store() if location is None else existing_store(location)
    serve(store, port, lambda address: print_json({"address": address}) if as_json else say(address))
