"""Runs and pending items as the JSON that the page's scripts show."""

import json
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from fsm_agent import prices
from fsm_agent.drawing import Diagram
from fsm_agent.drawing.chart import Chart, key_of
from fsm_agent.drawing.graph import Graph
from fsm_agent.errors import AgentError
from fsm_agent.machine.facts import Step, reply_in
from fsm_agent.machine.messages import to_json
from fsm_agent.machine.setup import Setup
from fsm_agent.machine.story import Entry, Narrator
from fsm_agent.store.inbox import Pending
from fsm_agent.store.run import Run
from fsm_agent.views.page_context import Contexts

Json = dict[str, Any]

COLOURS = {"guidance": "note", "pause": "wait", "decision": "wait", "forced_answer": "answer"}


def listed(run: Run[Any]) -> Json:
    """A row of the list. It reads none of the run's steps."""
    return {
        "id": run.id,
        "status": run.status,
        "note": _note(run),
        "task": run.title,
        "origin": ", ".join(f"{link['role']} {link['id']}" for link in _origins(run)),
        "seq": run.seq,
        "tokens": run.usage.total_tokens,
        "updated": _millis(run.updated_at),
    }


def pending_data(item: Pending) -> Json:
    """The arguments are text: as JSON, JavaScript would round their large integers."""
    arguments = json.dumps(item.arguments, indent=2, ensure_ascii=False)
    # Whoever approves must see what will run, and some characters are invisible or reorder their neighbours.
    visible = "".join(char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1] for char in arguments)
    return {name: getattr(item, name) for name in ("id", "run_id", "kind", "tool", "reason")} | {"arguments": visible}


def run_data(run: Run[Any], relatives: Iterable[Json] = ()) -> Json:
    """All that stepping through the run needs, so that no step waits for the server."""
    setups = [step.setup for step in run.steps if step.setup]
    chart = Chart(setups, map(key_of, run.steps))
    return {
        **listed(run),
        **_walk(run.steps, chart, setups),
        "error": run.error,
        "input_tokens": run.usage.input_tokens,
        "output_tokens": run.usage.output_tokens,
        "relatives": [*_origins(run), *relatives],
        "svg": _picture(chart.plain()),
        "states": chart.ids,
        "setups": [_setup(setup) for setup in setups],
    }


def cost_data(run: Run[Any]) -> Json:
    """Apart from the rest, which a page shows first: pricing a long run takes more time than all of that."""
    each = {step.seq: _dollars(prices.cost(reply, step.at)) for step in run.steps if (reply := reply_in(step.fact))}
    return {"total": _dollars(run.cost), "steps": each}


def _walk(steps: list[Step], chart: Chart, setups: list[Setup]) -> Json:
    """A long run takes the same few rows of the table again and again, so each step only points to its move."""
    narrator, contexts = Narrator(), Contexts()
    rows: list[Json] = []
    trace: list[Json] = []
    moves: dict[object, Json] = {}
    setup, unshown = -1, None
    for step in steps:
        setup += step.setup is not None
        sent = contexts.sent(narrator.run, step)
        if reply := reply_in(step.fact):
            unshown = step.seq
        # A model call's tokens go on the next entry. For an answer, that comes some steps later.
        for entry in narrator.tell(step):
            trace.append(_entry(entry, step) | {"call": unshown})
            unshown = None
        if (key := (setup, step.seq == 1, key_of(step))) not in moves:
            moves[key] = _move(step, setups[setup], chart) | {"number": len(moves), "setup": setup}
        rows.append(
            {
                "move": moves[key]["number"],
                "at": _millis(step.at),
                "tokens": narrator.run.usage.total_tokens,
                "call": reply and {"model": reply.model, "tokens": reply.usage.total_tokens},
                "asked": sent is not None,
                "view": sent or contexts.of(narrator.run),
            }
        )
    return {
        "steps": rows,
        "moves": list(moves.values()),
        "trace": trace,
        "models": list(dict.fromkeys(row["call"]["model"] for row in rows if row["call"])),
        "transcripts": contexts.transcripts,
        "messages": contexts.messages,
    }


def _move(step: Step, setup: Setup, chart: Chart) -> Json:
    return {
        "source": step.source,
        "dest": step.dest,
        "guard": step.guard,
        "meaning": setup.meaning(step.source, step.guard),
        "arrow": chart.link_id(step),
    }


def _entry(entry: Entry, step: Step) -> Json:
    arguments = "" if entry.args is None or entry.kind == "decision" else _spelt(entry.args)
    return {
        "seq": step.seq,
        "kind": COLOURS.get(entry.kind, entry.kind),
        "title": " · ".join(filter(None, (entry.kind.replace("_", " "), entry.tool))),
        "text": "\n".join(filter(None, (entry.text, arguments))),
        "images": [image.url for image in entry.images],
        "child": entry.child,
    }


def _spelt(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _setup(setup: Setup) -> Json:
    tools = [{"name": tool.name, "text": f"{tool.description}\n{to_json(tool.parameters)}"} for tool in setup.tools]
    return {"system": setup.system, "tools": tools}


@lru_cache(maxsize=32)
def _picture(graph: Graph) -> str | None:
    try:
        return Diagram(graph).svg
    except AgentError:  # The page then lists the states.
        return None


def _note(run: Run[Any]) -> str | None:
    if run.status == "running":
        return f"in {run.state}" if run.active else "needs resume"
    if run.error:
        return "after an error"
    return None if run.stop_reason in ("completed", "cancelled") else run.stop_reason


def _origins(run: Run[Any]) -> list[Json]:
    parent = [{"role": "sub-agent of", "id": run.parent}] if run.parent else []
    fork = [{"role": f"forked at step {run.forked_from[1]} of", "id": run.forked_from[0]}] if run.forked_from else []
    return parent + fork


def _millis(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _dollars(cost: Decimal | None) -> float | None:
    return None if cost is None else float(cost)
