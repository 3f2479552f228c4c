import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.tools import search, web_search

KEY = "tvly-secret-key"
PAGE = {"title": "Tokyo", "url": "https://example.org/tokyo", "content": "14.0 million people", "score": 0.9}


@pytest.fixture
def tavily(monkeypatch):
    """A loopback server, which also stands in for the default address so that no test can reach the real one."""
    state = SimpleNamespace(requests=[], status=200, body={"answer": None, "results": [PAGE]})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], request))
            self.send_response(state.status)
            self.end_headers()
            self.wfile.write((state.body if isinstance(state.body, str) else json.dumps(state.body)).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(sys.modules[web_search.__module__], "TAVILY_URL", state.url)
        monkeypatch.delenv("TAVILY_API_KEY", raising=False)
        yield state
        server.shutdown()


def test_a_search_sends_tavilys_request_and_lists_the_pages(tavily):
    result = web_search(KEY, max_results=2, options={"topic": "news"})("東京 population")
    assert result == "[1] Tokyo\nhttps://example.org/tokyo\n14.0 million people"
    body = {"query": "東京 population", "max_results": 2, "topic": "news"}
    assert tavily.requests == [("/search", f"Bearer {KEY}", body)]


def test_the_key_is_read_at_each_call_and_its_absence_is_explained(tavily, monkeypatch):
    tool = web_search()
    with pytest.raises(ToolError, match="Set TAVILY_API_KEY"):
        tool("Tokyo")
    monkeypatch.setenv("TAVILY_API_KEY", f"{KEY}\n")
    tool("Tokyo")
    assert [key for _, key, _ in tavily.requests] == [f"Bearer {KEY}"]


def test_the_environments_key_is_not_sent_to_another_server(tavily, monkeypatch):
    monkeypatch.setenv("TAVILY_API_KEY", KEY)
    web_search(base_url=f"{tavily.url}/proxy/")("Tokyo")
    assert tavily.requests[0][:2] == ("/proxy/search", None)


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, ToolError), (401, ToolError), (432, ToolError), (429, ConnectionError), (500, ConnectionError)],
)
def test_an_error_has_the_services_message_without_the_key(tavily, status, kind):
    tavily.status, tavily.body = status, {"detail": {"error": f"Refused {KEY}"}}
    with pytest.raises(kind, match=rf"HTTP {status}: Refused \*\*\*"):
        web_search(KEY)("Tokyo")


@pytest.mark.parametrize("body", ["<html>Sign in</html>", [], {"results": None}, {"results": ["a"]}])
def test_a_reply_in_another_form_is_an_error(tavily, body):
    tavily.body = body
    with pytest.raises(ToolError, match="not a list of results"):
        web_search(KEY)("Tokyo")


def test_no_results_and_no_query_are_said_plainly(tavily):
    tavily.body = {"results": []}
    assert "No results" in web_search(KEY)("zzz")
    with pytest.raises(ToolError, match="1 to 400"):
        web_search(KEY)(" ")


def test_network_faults_are_of_the_kinds_that_are_retried():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        tool = web_search(KEY, f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
        with pytest.raises((ConnectionError, TimeoutError)):
            tool("Tokyo")
        silent.listen()
        with pytest.raises(TimeoutError):
            tool("Tokyo")


@pytest.mark.parametrize("options", [{"max_results": 0}, {"max_results": 21}, {"timeout": 0}, {"base_url": "host"}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        web_search(**options)


def test_importing_the_tools_loads_no_http_library():
    assert (search.name, search.spec.idempotent, search.spec.parameters["required"]) == ("search", True, ["query"])
    code = "import sys, fsm_agent.tools; assert not {'httpx2', 'aiohttp', 'openai', 'mcp'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
