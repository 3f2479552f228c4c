"""Naming a model, its credentials, and the life of its client."""

import asyncio
import gzip
import json
import os
import shutil
import ssl
import subprocess
import sys

import anthropic
import openai
import pytest
from loopback import Loopback, Raw

from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import Message
from fsm_agent.models import (
    AnthropicModel,
    ChatModel,
    LocalModel,
    ModelFailure,
    Request,
    ResponsesModel,
    TextProtocol,
    resolve,
)

every_api = pytest.mark.parametrize("name", ["m", "openai:m", "anthropic:m"])
SECRETS = ["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
SECRETS += ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def ask(model):
    return asyncio.run(model.reply(Request("", [Message("user", "Go")])))


def run_script(body, url=""):
    head = f"""if True:
        import asyncio, os, sys, threading
        from fsm_agent.machine.messages import Message
        from fsm_agent.models import Request, resolve

        def ask(name="m"):
            return resolve(name, base_url={url!r})[0].reply(Request("", [Message("user", "Go")]))
    """
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", head + body]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt-5.5", ChatModel),
        ("llama3:8b", ChatModel),
        ("ft:gpt-4o:acme::id", ChatModel),
        ("localai-model", ChatModel),
        ("openai:ft:gpt-4o:acme", ResponsesModel),
        ("anthropic:claude-haiku-4-5", AnthropicModel),
        ("local:org/repo", LocalModel),
    ],
)
def test_a_name_picks_its_api(name, kind):
    (model,) = resolve(name)
    assert (type(model), model.name) == (kind, name)


def test_a_list_may_mix_names_and_objects_and_be_wrapped():
    own = TextProtocol(ChatModel("own"))
    models = resolve(["a", own, "local"], protocol="text")
    assert [type(model.model) for model in models] == [ChatModel, ChatModel, LocalModel]
    assert models[1] is own


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("", {}),
        ("openai:", {}),
        ("local:", {}),
        ([], {}),
        (None, {}),
        (ChatModel, {}),
        ("m", {"protocol": "xml"}),
        ("m", {"base_url": "localhost:8000"}),
        ("m", {"base_url": ""}),
        ("m", {"base_url": "http://me:hunter2@host:port"}),
        ("local", {"base_url": "http://localhost"}),
        (ChatModel("m"), {"api_key": "k"}),
        ("m", {"settings": {"messages": []}}),
        ("m", {"settings": {"temperature": object()}}),
        ("m", {"headers": {"a": 1}}),
        ("m", {"client": openai}),
        ("anthropic:m", {"client": openai.AsyncOpenAI(api_key="k")}),
    ],
)
def test_a_bad_value_is_refused_at_once(model, options):
    with pytest.raises(UsageError) as refusal:
        resolve(model, **options)
    assert "hunter2" not in str(refusal.value)


def test_building_models_loads_no_sdk():
    run_script("""
        import fsm_agent.prices
        resolve(["m", "openai:m", "anthropic:m", "local"], protocol="text")
        assert not {"openai", "anthropic", "httpx2", "aiohttp", "torch", "pydantic"} & set(sys.modules)
    """)


def test_a_missing_sdk_names_its_extra():
    with Loopback("ok") as server:
        script = """
        sys.modules["anthropic"] = None
        try:
            asyncio.run(ask("anthropic:m"))
        except ImportError as error:
            sys.exit("fsm-agent[anthropic]" not in str(error))
        sys.exit(1)
        """
        run_script(script, server.url)


@pytest.mark.parametrize(("name", "variable"), [("m", "OPENAI_API_KEY"), ("anthropic:m", "ANTHROPIC_API_KEY")])
def test_a_missing_key_names_its_variable(name, variable):
    with pytest.raises(ModelFailure, match=variable) as failure:
        ask(resolve(name)[0])
    assert not failure.value.fact.transient


@every_api
@pytest.mark.parametrize("api_key", [None, "mine"])
def test_nothing_in_the_environment_goes_to_a_base_url(name, api_key, monkeypatch):
    for variable in SECRETS:
        monkeypatch.setenv(variable, "ambient")
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, "X-Gate: ambient\nauthorization: Bearer ambient\nUser-Agent: ambient")
    with Loopback("ok") as server:
        ask(resolve(name, base_url=server.url, api_key=api_key, headers={"X-Team": "blue"})[0])
    headers = server.requests[0].headers
    assert "ambient" not in str(headers)
    assert (headers.get("authorization"), headers["x-team"]) == (api_key and "Bearer mine", "blue")


@every_api
def test_the_environments_key_goes_to_the_environments_server(name, monkeypatch):
    (model,) = resolve(name)
    with Loopback("ok") as server:
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url)
            monkeypatch.setenv(f"{provider}_API_KEY", "set-later")
        ask(model)
    assert server.requests[0].headers["authorization"] == "Bearer set-later"


def test_in_a_mixed_list_a_key_stays_with_its_provider(monkeypatch):
    with Loopback("ok") as first, Loopback("ok") as second:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", second.url)
        for model in resolve(["m", "anthropic:m", "openai:m"], base_url=first.url, api_key="k1", headers={"A": "k2"}):
            ask(model)
    assert [seen.headers["authorization"] for seen in first.requests] == ["Bearer k1"] * 2
    assert not {"authorization", "a"} & set(second.requests[0].headers)


def test_the_users_own_client_carries_the_request():
    with Loopback("ok") as server:
        azure = openai.AsyncAzureOpenAI(azure_endpoint=server.url, api_key="k", api_version="1")
        ask(ChatModel("mine", client=azure))
        ask(ResponsesModel("m", client=openai.AsyncOpenAI(base_url=server.url, api_key="k")))
        ask(resolve(["m", "anthropic:m"], client=anthropic.AsyncAnthropic(base_url=server.url, api_key="k"))[1])
    paths = ["/openai/deployments/mine/chat/completions?api-version=1", "/responses", "/v1/messages"]
    assert [seen.path for seen in server.requests] == paths


def test_a_proxy_in_the_environment_is_used(monkeypatch):
    with Loopback("direct") as server, Loopback("proxied") as proxy:
        model = ChatModel("m", base_url=server.url)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert ask(model).text == "proxied"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert ask(model).text == "direct"


def test_no_way_of_running_loops_leaves_a_warning():
    script = """
        import warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        asyncio.run(ask())
        asyncio.run(ask("anthropic:m"))
        background = asyncio.new_event_loop()
        threading.Thread(target=background.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(ask(), background).result()
        if not os.fork():
            asyncio.run(ask())
            sys.exit()
        assert os.wait()[1] == 0
        asyncio.run_coroutine_threadsafe(ask(), background).result()
        asyncio.new_event_loop().run_until_complete(ask())
    """
    with Loopback("ok") as server:
        run_script(script, server.url)


def test_two_thousand_requests_at_once_fit_in_the_usual_limit_of_open_files():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        async def crowd():
            await asyncio.gather(*(ask() for _ in range(2000)))

        asyncio.run(crowd())
    """
    with Loopback("ok") as server:
        run_script(script, server.url)
    assert len(server.requests) == 2_000


def test_a_redirect_is_not_followed_and_no_cookie_is_kept():
    with Loopback("stolen") as other:
        moved = Raw("", 307, {"location": f"{other.url}/v1/messages", "set-cookie": "session=1"})
        with Loopback(moved, "fine") as server:
            model = AnthropicModel("m", base_url=server.url.replace("127.0.0.1", "localhost"), api_key="secret-key")
            with pytest.raises(ModelFailure, match="307"):
                ask(model)
            assert ask(model).text == "fine"
    assert other.requests == [] and "cookie" not in server.requests[1].headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_compressed_reply_is_read(stream):
    body = json.dumps({"choices": [{"message": {"content": "packed"}}]}).encode()
    with Loopback(Raw(gzip.compress(body), headers={"content-encoding": "gzip"})) as server:
        request = Request("", [Message("user", "Hi")])
        reply = asyncio.run(ChatModel("m", base_url=server.url).reply(request, [].append if stream else None))
    assert reply.text == "packed"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_is_verified(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run(["openssl", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = Loopback("safe")
    server._server.socket = context.wrap_socket(server._server.socket, server_side=True)
    url = server.url.replace("http", "https")
    code = f"import fsm_agent; print(fsm_agent.Agent('m', base_url='{url}', store=':memory:').run('Hi').answer)"
    with server:
        trusting, wary = (
            subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
            for env in ({"SSL_CERT_FILE": str(certificate)}, {})
        )
    assert trusting.stdout == "safe\n" and "certificate" in wary.stderr and len(server.requests) == 1
