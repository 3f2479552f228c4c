"""The examples, run as their docstrings say."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
from helpers import eventually
from loopback import Loopback, Say

EXAMPLES = Path(__file__).parents[1] / "examples"


def environment(server):
    return os.environ | {"FSM_AGENT_MODEL": "any", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-test-key"}


def python(*words, folder, server):
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment(server), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tokyo(tmp_path):
    def observed(seen):
        return [message["content"] for message in seen.body["messages"] if message["role"] == "tool"]

    def divide(seen):
        tokyo, japan = (text.split("about ")[1].split()[0] for text in observed(seen))
        return Say(calls=[("calculator", {"expression": f"round({tokyo} / {japan} * 100, 1)"})])

    searches = [Say(calls=[("search", {"query": f"population of {place}"})]) for place in ("Tokyo", "Japan")]
    with Loopback(*searches, divide, lambda seen: f"It is {observed(seen)[-1]}%.") as server:
        assert "It is 11.3%." in python(EXAMPLES / "tokyo.py", "any", folder=tmp_path, server=server)


def doubling(n):
    return Say(calls=[("calculator", {"expression": f"{n} * 2"})])


@pytest.mark.parametrize(
    ("name", "script", "stop_reason", "last_message"),
    [
        ("plan_first", ["1. Say 14", "14"], "completed", "Plan:\n1. Say 14"),
        ("review", ["15", "It is off by one.", "14", "**Yes.**"], "completed", "Say YES"),
        ("stop_condition", [doubling(7), doubling(14), doubling(28), "14"], "enough_results", "stop now"),
    ],
)
def test_a_changed_machine_runs_and_its_diagram_is_current(tmp_path, name, script, stop_reason, last_message):
    agent = ("--agent", f"{EXAMPLES / name}.py:agent")
    with Loopback(*script) as server:
        run = json.loads(python("-m", "fsm_agent", "run", "Go", *agent, "--json", folder=tmp_path, server=server))
        python(
            "-m", "fsm_agent", "diagram", *agent, "--check", EXAMPLES / f"{name}.svg", folder=tmp_path, server=server
        )
    assert (run["answer"], run["stop_reason"], len(server.requests)) == ("14", stop_reason, len(script))
    assert last_message in server.requests[-1].body["messages"][-1]["content"]


@contextmanager
def service(folder, server):
    """Ends with a kill."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "support_service:app", "--port", str(port)]
    web = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_up():
        with suppress(httpx2.TransportError):
            return web.get("/inbox").is_success

    with subprocess.Popen(command, cwd=folder, env=environment(server)) as process, web:
        try:
            eventually(is_up)
            yield web
        finally:
            process.kill()


def test_the_support_service_survives_restarts_and_refunds_once(tmp_path):
    refund = Say(calls=[("refund", {"order_id": "42", "amount": 180})])
    with Loopback(Say(calls=[("find_order", {"order_id": "42"})]), refund, "Refunded.") as server:
        with service(tmp_path, server) as web:
            assert web.put("/tickets/7", json={"text": "Refund order 42"}).json()["status"] == "paused"
        with service(tmp_path, server) as web:
            [item] = web.get("/inbox").json()
            assert web.post(f"/inbox/{item['id']}/approve").json()["answer"] == "Refunded."
            assert web.post(f"/inbox/{item['id']}/approve").status_code == 409
            assert web.put("/tickets/7", json={"text": "Refund order 42"}).json()["answer"] == "Refunded."
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        assert db.execute("SELECT order_id, amount FROM refunds").fetchall() == [("42", 180)]
    assert len((EXAMPLES / "support_agent.py").read_text().splitlines()) < 30
