import asyncio
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import helpers
import pytest
from mcp import Client

from fsm_agent import Agent, Diverged, Limits
from fsm_agent.errors import AgentError, MissingExtra, OutcomeUnknown, ToolError, UsageError
from fsm_agent.machine.messages import Image
from fsm_agent.testing import ScriptedModel, assert_replays, call
from fsm_agent.toolkit.mcp import MCP

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
OLD_SERVER = [sys.executable, str(Path(__file__).with_name("mcp_handshake_server.py"))]
SECRET = "hunter2-secret"


def tools_of(server):
    return {tool.name: tool for tool in asyncio.run(server.load_tools())}


def use(server, name, **arguments):
    return asyncio.run(tools_of(server)[name](**arguments))


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


eventually = partial(helpers.eventually, seconds=30)


@contextmanager
def http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = subprocess.Popen([*SERVER, "http", str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    with process:
        try:
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with http_server() as port:
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture(scope="module", params=["stdio", "http"])
def server(request, url):
    with MCP(SERVER if request.param == "stdio" else url) as server:
        yield server


def test_tools_have_the_servers_description_and_schema(server):
    add = tools_of(server)["add"]
    assert (add.spec.description, add.spec.parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert use(server, "add", a=2, b=3) == "5"


def test_one_connection_serves_every_thread_and_event_loop(server):
    with ThreadPoolExecutor(6) as pool:
        seen = set(pool.map(lambda _: (tools_of(server)["pid"], use(server, "pid")), range(12)))
    assert len(seen) == 1


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [text("a"), text("b")]}, "a\nb"),
        ({"content": [], "structuredContent": {"n": 1}}, '{"n":1}'),
        ({"content": [text('{"n": 1}')], "structuredContent": {"n": 1}}, '{"n": 1}'),
        ({"content": [text("Found one")], "structuredContent": {"id": 7}}, 'Found one\n{"id":7}'),
        ({"content": [{"type": "resource", "resource": {"uri": "a://b", "text": "c"}}]}, "[Resource a://b]\nc"),
        ({"content": [{"type": "resource_link", "uri": "a://b", "name": "c"}]}, "[Resource c: a://b]"),
        (
            {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]},
            "[audio/wav content of about 3 bytes, which cannot be shown]",
        ),
    ],
)
def test_each_kind_of_content_becomes_text(server, result, expected):
    assert use(server, "echo", result=result) == expected


def test_a_large_image_arrives_whole(server):
    assert use(server, "picture", size=2_000_000) == ["A picture", Image.from_bytes(b"\x89PNG" + bytes(2_000_000))]


def test_an_error_result_is_a_known_failure(server):
    with pytest.raises(ToolError, match="Out of stock") as caught:
        use(server, "fail")
    assert not isinstance(caught.value, OutcomeUnknown)


def test_a_call_that_is_given_up_leaves_the_connection_working(server):
    before = use(server, "pid")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(tools_of(server)["wait"](), 0.1))
    assert use(server, "pid") == before


def test_a_server_with_the_older_handshake_and_paged_tools_works():
    with MCP(OLD_SERVER) as server:
        assert list(tools_of(server)) == ["pid", "refuse"]
        with pytest.raises(ToolError, match="answered with an error: Not allowed"):
            use(server, "refuse")


def test_options_choose_name_and_guard_the_tools(url):
    with MCP(url, prefix="shop_", only=["add", "pay"], approval=["pay"], timeout=7) as server:
        found = {name: (t.spec.approval, t.spec.idempotent, t.timeout) for name, t in tools_of(server).items()}
        assert found == {"shop_add": ("never", False, 7), "shop_pay": ("always", False, 7)}
        assert use(server, "shop_add", a=1, b=1) == "2"
    with MCP(url, trust_annotations=True, idempotent=["pid"]) as server:
        assert {name for name, tool in tools_of(server).items() if tool.spec.idempotent} == {"add", "pid"}
    with MCP(url, approval=["pya"]) as server, pytest.raises(UsageError, match=r"approval names pya.*It has: add"):
        tools_of(server)


def test_env_cwd_and_headers_reach_the_server_and_our_own_keys_do_not(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with MCP(SERVER, env={"SHOP": "open"}, cwd=tmp_path) as server:
        seen = use(server, "surroundings")
    assert seen.startswith(str(tmp_path))
    assert "'SHOP': 'open'" in seen
    assert SECRET not in seen
    with MCP(url, headers={"X-Shop": "open"}) as server:
        assert "'x-shop': 'open'" in use(server, "surroundings")


def test_death_in_a_call_is_an_unknown_outcome_and_the_next_call_reconnects(tmp_path):
    with MCP(SERVER) as server:
        tools, child = tools_of(server), use(server, "spawn")
        with pytest.raises(OutcomeUnknown):
            use(server, "pay", ledger=str(tmp_path / "ledger"), then="die")
        assert asyncio.run(tools["add"](a=1, b=2)) == "3"
        assert tools_of(server) == tools
    assert len((tmp_path / "ledger").read_text().split()) == 1
    eventually(lambda: not running(child))


def test_death_between_calls_costs_no_call():
    with MCP(OLD_SERVER) as server:
        first = use(server, "pid")
        os.kill(int(first), signal.SIGKILL)
        eventually(lambda: not running(first))
        assert use(server, "pid") != first


def test_an_http_server_dies_in_a_call_stays_down_and_comes_back(tmp_path):
    with http_server() as port, MCP(f"http://127.0.0.1:{port}/mcp") as server:
        add = tools_of(server)["add"]
        with pytest.raises(OutcomeUnknown):
            use(server, "pay", ledger=str(tmp_path / "ledger"), then="die")
        with pytest.raises(ConnectionError, match="not made"):
            asyncio.run(add(a=1, b=2))
        with http_server(port):
            assert asyncio.run(add(a=1, b=2)) == "3"


def test_a_session_that_a_restarted_server_forgot_is_made_again(monkeypatch):
    monkeypatch.setattr("mcp.Client", partial(Client, mode="legacy"))  # Only the older protocol has sessions.
    with http_server() as port:
        server = MCP(f"http://127.0.0.1:{port}/mcp")
        first = use(server, "pid")
    with http_server(port), server:
        assert use(server, "pid") != first


def test_closing_during_a_call_is_an_unknown_outcome(server, tmp_path):
    async def scenario():
        async with server:
            tools = {tool.name: tool for tool in await server.load_tools()}
            waiting = asyncio.create_task(tools["wait"]())
            await tools["pid"]()
        await waiting

    with pytest.raises(OutcomeUnknown):
        asyncio.run(scenario())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_servers_close_in_either_order(order):
    servers = [MCP(OLD_SERVER), MCP(OLD_SERVER)]
    pids = [use(server, "pid") for server in servers]
    for index in order:
        assert use(servers[index], "pid") == pids[index]
        servers[index].close()
        assert not running(pids[index])


def test_a_server_lives_as_long_as_its_tools_are_held():
    tool = tools_of(MCP(OLD_SERVER))["pid"]
    pid = asyncio.run(tool())
    assert asyncio.run(tool()) == pid
    del tool
    eventually(lambda: not running(pid))


def test_a_program_that_never_closes_its_server_exits_cleanly():
    code = f"from test_mcp import *; server = MCP({OLD_SERVER}); print(use(server, 'pid'))"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not running(int(done.stdout))


LEAK = "import os, sys; sys.exit(f'Bad token {sys.argv[1][8:]} {os.environ[\"KEY\"]}')"


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        (["no-such-program", SECRET], {}, "'no-such-program' could not start.*No such file"),
        ([sys.executable, "-c", LEAK, f"--token={SECRET}"], {"env": {"KEY": SECRET[::-1]}}, r"Bad token \*\*\* \*\*\*"),
        (["sh", "-c", "cat > /dev/null; exit"], {"connect_timeout": 0.2, "label": "mute"}, "'mute'.*connect_timeout"),
    ],
)
def test_a_server_that_cannot_start_is_named_without_secrets(command, options, cause):
    with pytest.raises(AgentError, match=cause) as caught:
        tools_of(MCP(command, **options))
    assert SECRET not in str(caught.value)


def test_a_wrong_url_is_named_without_secrets(url):
    server = MCP(url.replace("//", f"//me:{SECRET}@") + f"/{SECRET}?token={SECRET}", headers={"X-Key": SECRET})
    with pytest.raises(AgentError, match=r"127\.0\.0\.1.*HTTP 404") as caught:
        tools_of(server)
    assert SECRET not in f"{caught.value} {server.label} {server!r}"


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (f"npx server --token {SECRET}", {}, "list of words"),
        ([f"npx server --token {SECRET}"], {}, "each word"),
        ([], {}, "list of words"),
        (SERVER, {"headers": {"a": "b"}}, "headers with a URL"),
        (SERVER, {"env": {"PORT": 1}}, "must be a string"),
        (SERVER, {"timeout": 0}, "above zero"),
        (SERVER, {"only": 3}, "tool names"),
        ("http://127.0.0.1/mcp", {"headers": {"X-Key": f"{SECRET}\n"}}, "line break"),
    ],
)
def test_wrong_set_up_is_refused_at_once(target, options, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        MCP(target, **options)
    assert SECRET not in str(caught.value)


def test_a_missing_sdk_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(MissingExtra, match=r"fsm-agent\[mcp\]"):
        tools_of(MCP(SERVER))


def agent_with(server, script, store=":memory:"):
    return Agent(ScriptedModel(script), tools=[server], store=store, limits=Limits(backoff=0))


def test_an_agent_asks_for_approval_before_the_server_hears_of_the_call(url, tmp_path):
    ledger = tmp_path / "ledger"
    script = [call("picture", size=9), call("pay", ledger=str(ledger)), "Paid."]
    with MCP(url, approval=lambda name, arguments: name == "pay" and arguments["then"] == "return") as server:
        agent = agent_with(server, script)
        run = agent.run("Pay")
        assert [(item.kind, item.tool) for item in run.pending] == [("approval", "pay")]
        assert not ledger.exists()
        agent.store.approve(run.pending[0].id)
        run = agent.resume(run.id)
    assert (run.answer, len(ledger.read_text().split())) == ("Paid.", 1)
    assert any(message.images for message in run.replay()[-1].messages)


def test_an_agent_does_not_repeat_a_call_in_which_the_server_died(tmp_path):
    pay = call("pay", ledger=str(tmp_path / "ledger"), then="die")
    with MCP(SERVER) as server:
        run = agent_with(server, [pay, pay]).run("Pay")
    assert [item.kind for item in run.pending] == ["interrupted"]
    assert len((tmp_path / "ledger").read_text().split()) == 1


def test_a_kill_during_a_call_pauses_the_run_and_leaves_no_server(url, tmp_path):
    ledger, store = tmp_path / "ledger", str(tmp_path / "runs.db")
    script = f"[call('pay', ledger={str(ledger)!r}, then='hang')]"
    code = f"from test_mcp import *; agent_with(MCP(SERVER), {script}, {store!r}).run('Pay', run_id='r')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent) as owner:
        try:
            eventually(lambda: ledger.exists() and ledger.read_text())
        finally:
            owner.kill()
    eventually(lambda: not running(int(ledger.read_text())))
    with MCP(url) as server:
        agent = agent_with(server, ["Paid."], store)
        (item,) = agent.resume("r").pending
        assert (item.kind, item.tool) == ("interrupted", "pay")
        agent.store.resolve(item.id, "paid")
        assert agent.resume("r").answer == "Paid."
    assert len(ledger.read_text().split()) == 1


def test_a_submitted_run_replays(url):
    with MCP(url) as server:
        agent = Agent(ScriptedModel(["Hi"]), tools=[server], store=":memory:")
        agent.resume(run_id := agent.submit("Go"))
        assert_replays(agent, agent.store.export(run_id))
    with pytest.raises(Diverged, match="list of tools"):
        assert_replays(Agent(ScriptedModel([])), agent.store.export(run_id))
