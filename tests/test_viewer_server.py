"""Whom the viewer's server lets in, and how it starts."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from fsm_agent import Agent, AgentError, Store, tool
from fsm_agent.testing import ScriptedModel, call
from fsm_agent.views.web import Viewer, serve


@contextmanager
def serving(store):
    viewer = Viewer(store)
    thread = threading.Thread(target=viewer.run)
    thread.start()
    try:
        yield viewer.address
    finally:
        viewer.stop()
        thread.join()


def fetch(address, path="/", body=None, query=None, **headers):
    url = urlsplit(address)
    headers = {name: value for name, value in ({"Origin": f"http://{url.netloc}"} | headers).items() if value}
    with closing(HTTPConnection(url.netloc, timeout=30)) as connection:
        target = f"{path}?{url.query if query is None else query}"
        connection.request("GET" if body is None else "POST", target, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@tool(approval=True)
def send(to: str) -> str:
    return "Sent"


@pytest.fixture
def store():
    store = Store(":memory:")
    Agent(ScriptedModel([call("send", to="é\u202emoc")]), tools=[send], store=store).run("Secret \ud800", run_id="r")
    return store


@pytest.fixture
def address(store):
    with serving(store) as address:
        yield address


def test_every_path_needs_the_token(address, store):
    for query in ("", "token=", "token=wrong", "token=%C3%A9"):
        for path in ("/", "/api/runs", "/api/run", "/api/costs", "/api/pending", "/api/waiting"):
            assert fetch(address, path, query=query).status == 403
        assert fetch(address, "/api/cancel", {"id": "r"}, query=query).status == 403
    assert "Secret" in fetch(address, "/api/runs").text
    assert store.get("r").status == "paused"


def test_only_loopback_names_are_answered(address):
    assert address.startswith("http://127.0.0.1:")
    assert fetch(address, Host="localhost:9000").status == 200
    for host in ("other.invalid", "localhost.other.invalid", "127.0.0.1.other.invalid:80"):
        assert fetch(address, Host=host).status == 403


def test_only_its_own_page_may_write(address, store):
    for origin in ("http://other.invalid", "http://127.0.0.1:1", "null", None):
        assert fetch(address, "/api/cancel", {"id": "r"}, Origin=origin).status == 403
    assert fetch(address, "/api/cancel").status == 405
    assert store.get("r").status == "paused"


def test_the_page_has_a_strict_policy(address):
    policy = fetch(address).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_bad_requests_get_a_reason_and_decide_nothing(address, store):
    item = store.pending()[0].id
    for body in ([1], {"id": 1}, {"id": item}, {"id": item, "verdict": "resolve"}, {"id": item, "verdict": "drop"}):
        assert fetch(address, "/api/decide", body).status == 400
    for query in ("page=0", "page=x", "status=odd"):
        assert fetch(f"{address}&{query}", "/api/runs").status == 400
    assert [fetch(address, "/api/decide", {"id": item, "verdict": "approve"}).status for _ in range(2)] == [204, 409]


def test_invisible_characters_in_arguments_are_spelt_out(address):
    [item] = json.loads(fetch(address, "/api/pending").text)["items"]
    assert "é\\u202emoc" in item["arguments"]


def test_an_unchanged_run_is_not_sent_again(address, store):
    version = json.loads(fetch(f"{address}&id=r", "/api/run").text)["version"]
    assert fetch(f"{address}&id=r&version={version}", "/api/run").status == 204
    store.reject(store.pending()[0].id)
    assert fetch(f"{address}&id=r&version={version}", "/api/run").status == 200


def test_a_port_in_use_is_a_clear_error(address, store):
    port = urlsplit(address).port
    with pytest.raises(AgentError, match=f"port {port}"):
        serve(store, port, print)


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGINT.")
def test_serve_announces_a_live_address_and_stops_on_ctrl_c():
    code = """if True:
        import signal, fsm_agent, fsm_agent.views.web as web
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it as ignored.
        web.serve(fsm_agent.Store(":memory:"), 0, print)
    """
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert fetch(server.stdout.readline().strip()).status == 200
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_without_the_extra_export_works_and_serving_names_the_fix():
    code = """if True:
        import sys
        sys.modules["starlette"] = sys.modules["uvicorn"] = None
        import fsm_agent.views.page
        import fsm_agent.views.web
    """
    assert "fsm-agent[ui]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
