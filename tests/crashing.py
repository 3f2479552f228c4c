"""A job with side effects of every kind, and the person who looks after it. For the crash tests and the soak."""

import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from helpers import replies_so_far

from fsm_agent import Agent, AlreadyDecided, Context, Limits, Machine, RunBusy, tool
from fsm_agent.testing import ScriptedModel, call

EFFECTS = ("mail", "pay", "refund", "ship", "text", "Audit")


def fork(target, *args):
    """A real process that starts at once, with everything imported."""
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    return process


class Job:
    """Each run does each of `EFFECTS` once. The ledger is a file, so it outlives the process."""

    def __init__(self, location, ledger, seed=0, pause=0.0):
        self.ledger, self.pause = Path(ledger), pause
        self.ledger.touch()
        order = random.Random(seed)

        def effect(ctx: Context, what: str) -> str:
            return self.do(ctx.deps, what)

        def look(what: str) -> str:
            return what

        def script(*lines):
            def line(request):
                results = [message.content for message in request.messages if message.role == "tool"]
                at = replies_so_far(request)
                return lines[at] if at < len(lines) else " ".join(results)

            return ScriptedModel(line)

        lines = [
            [call("effect", what="mail"), call("look", what="stock"), call("effect", what="text")],
            call("effect", what="pay"),
            call("effect", what="refund"),
            call("courier", task="Ship it"),
            "Thought: nearly there.",
        ]
        order.shuffle(lines)
        effects = tool(effect, approval=lambda arguments: arguments["what"] == "refund")
        courier = Agent(script(call("effect", what="ship")), tools=[effects])
        machine = (
            Machine.react()
            .with_state("Audit", lambda run, ctx: self.do(ctx.deps, "Audit"))
            .reroute("CheckStop", "completed", to="Audit")
            .with_transition("Audit", "Done")
        )
        tools = [effects, tool(look, idempotent=True), courier.as_tool("courier", "Ships.")]
        self.agent = Agent(script(*lines), tools=tools, machine=machine, store=location, limits=Limits(backoff=0))

    def do(self, run_id, what):
        time.sleep(self.pause * random.random())
        ledger = os.open(self.ledger, os.O_WRONLY | os.O_APPEND)
        os.write(ledger, f"{run_id} {what}\n".encode())
        os.close(ledger)
        time.sleep(self.pause * random.random())
        return f"did-{what}"

    def done(self):
        return Counter(tuple(line.split()) for line in self.ledger.read_text().splitlines())

    def finish(self, run_id):
        """Drive the run to its end. For an interrupted call, look in the ledger, as a person would."""
        while True:
            with suppress(RunBusy, AlreadyDecided):
                run = self.agent.run("Go", run_id=run_id, deps=run_id)
                if run.status == "done":
                    return run
                for item in run.pending:
                    what = item.arguments.get("what", item.tool)
                    if item.kind == "interrupted" and f"{run_id} {what}\n" in self.ledger.read_text():
                        self.agent.store.resolve(item.id, f"did-{what}")
                    else:
                        self.agent.store.approve(item.id)

    def each_once(self, *run_ids):
        return Counter((run_id, what) for run_id in run_ids for what in EFFECTS)
