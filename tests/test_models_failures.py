"""Errors of providers, proxies and networks."""

import asyncio
import socket
import time
from email.utils import formatdate

import pytest
from loopback import Loopback, Raw

from fsm_agent.machine.messages import Message
from fsm_agent.models import ChatModel, ModelFailure, Request, resolve

PAGE = "<!DOCTYPE html><html><style>p {color: red}</style><body><h1>Bad Gateway</h1></body></html>"


def failure_of(model, emit=None):
    with pytest.raises(ModelFailure) as failure:
        asyncio.run(model.reply(Request("", [Message("user", "Go")]), emit))
    return failure.value.fact


def answered(raw, name="m", emit=None, **options):
    with Loopback(raw) as server:
        fact = failure_of(resolve(name, base_url=server.url, **options)[0], emit)
    assert len(server.requests) == 1
    return fact


def error(message, status, headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


@pytest.mark.parametrize("name", ["m", "openai:m", "anthropic:m"])
@pytest.mark.parametrize("emit", [None, [].append], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("raw", "transient", "words"),
    [
        (error("Slow down", 429), True, "429: Slow down"),
        (error("Overloaded", 529), True, "Overloaded"),
        (error("Pay up", 429, code="insufficient_quota"), False, "Pay up"),
        (error("Spent", 429, details={"error_code": "enforced_spend_limit_reached"}), False, "Spent"),
        (error("Blocked", 200, code="bio_policy"), False, "Blocked"),
        (error("Unreadable", 200, code="image_parse_error"), False, "Unreadable"),
        (error("Unlabelled", 200, {"content-type": ""}, code=402), False, "Unlabelled"),
        (Raw("404 page not found", 404), False, "went to /"),
        (error("Never", 500, {"x-should-retry": "false"}), False, "Never"),
        (error("Who?", 401), False, "pass api_key"),
        (error("Upstream", 200, code=502), True, "Upstream"),
        (error("No credit", 200, code=402), False, "No credit"),
        (Raw({"error": "Just text"}, 404, content_type=""), False, "Just text"),
        (Raw([{"error": {"message": "In a list"}}], 400), False, "In a list"),
        (Raw({"detail": [{"msg": "Extra field"}]}, 422), False, "Extra field"),
        (Raw(PAGE, 502, content_type="text/html"), True, "502: Bad Gateway"),
        (Raw(PAGE, content_type="text/html"), True, "right? Bad Gateway"),
        (Raw({"hello": "world"}), True, "base_url"),
        (Raw("[]"), True, "base_url"),
        (Raw(b"\xff\x00\xfe" * 9_000, 503), True, "503"),
        (Raw('{"choices"', drop=True), True, "127.0.0.1"),
    ],
)
def test_an_error_is_one_short_line_that_says_whether_to_retry(name, emit, raw, transient, words):
    fact = answered(raw, name, emit)
    assert (fact.transient, fact.overflow) == (transient, False)
    assert words in fact.error
    assert len(fact.error) < 5_000
    assert not {"\n", "\0"} & set(fact.error)


@pytest.mark.parametrize(
    "raw",
    [
        error("Too much", 400, code="context_length_exceeded"),
        error("Too much", 400, type="invalid_request_prompt_too_long"),
        error("prompt is too long: 250000 tokens > 200000 maximum", 400),
        error("This model's maximum context length is 8192 tokens.", 400),
        error("Please reduce the length of the messages or completion.", 400),
        error("exceeded max context length by 12 tokens", 400),
        error("request (9000 tokens) exceeds the available context size (4096 tokens)", 400),
        error("Context size has been exceeded.", 500),
        error("Your input exceeds the context window of this model.", 200),
        error("The input token count (2000000) exceeds the maximum number of tokens allowed", 400),
        error("Your request exceeded model token limit: 262144", 400),
        error("`inputs` tokens + `max_new_tokens` must be <= 4096", 422),
        error("The number of tokens to keep is greater than the context length", 400),
        Raw(PAGE, 413),
    ],
)
def test_an_overflow_is_known_in_each_providers_words(raw):
    fact = answered(raw)
    assert (fact.overflow, fact.transient) == (True, False)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "0.5"}, 0.5),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
    ],
)
def test_retry_after_is_read_in_every_form(headers, seconds):
    assert answered(error("Wait", 429, headers)).retry_after == seconds


def test_retry_after_can_be_a_date_to_come():
    headers = {"Retry-After": formatdate(time.time() + 3_600, usegmt=True)}
    assert 0 < answered(error("Wait", 503, headers)).retry_after <= 3_600


def test_a_closed_port_and_a_silent_server_are_transient():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        closed = failure_of(ChatModel("m", base_url=url))
        own.listen()
        silent = failure_of(ChatModel("m", base_url=url, timeout=0.05))
    assert (closed.transient, "could not be reached" in closed.error) == (True, True)
    assert (silent.transient, "timed out" in silent.error) == (True, True)


@pytest.mark.parametrize("status", [200, 401])
def test_a_key_that_the_server_echoes_is_redacted(status):
    def echo(seen):
        return error(f"{'x' * 960} {seen.headers['authorization']} {seen.headers['x-api-key']}", status)

    fact = answered(echo, api_key="sk-first-secret\n", headers={"X-Api-Key": "second-secret"})
    assert "first" not in fact.error
    assert "second" not in fact.error


def test_a_password_in_the_url_logs_in_and_is_never_shown():
    with Loopback(lambda seen: error(f"hunter2 {seen.headers['authorization']} {seen.path}", 403)) as server:
        model = ChatModel("m", base_url=server.url.replace("//", "//me:hunter2@") + "/v1/?api-key=tip-top-secret")
        shown = f"{failure_of(model)} {model!r} {model.name}"
    assert server.requests[0].headers["authorization"] == "Basic bWU6aHVudGVyMg=="
    assert server.requests[0].path == "/v1/chat/completions?api-key=tip-top-secret"
    assert not any(secret in shown for secret in ("hunter2", "bWU6", "tip-top"))
