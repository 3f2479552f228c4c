"""Whole runs against a plain server that keeps to few of HTTP's niceties."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest

from fsm_agent import Agent, Limits, TextDelta

ANSWER = "Zoë \u2028owes 5 € 🙂"
PATHS = {"m": "/v1/chat/completions", "openai:m": "/v1/responses", "anthropic:m": "/v1/messages"}
ITEMS = [{"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}]
WHOLE = {
    "m": {"choices": [{"message": {"content": ANSWER}}]},
    "openai:m": {"output": ITEMS},
    "anthropic:m": {"content": [{"type": "text", "text": ANSWER}]},
}
EVENTS = {
    "m": [{"choices": [{"delta": {"content": ANSWER}}]}, {"choices": [{"finish_reason": "stop"}]}],
    "openai:m": [
        {"type": "response.output_text.delta", "delta": ANSWER},
        {"type": "response.completed", "response": {"output": ITEMS}},
    ],
    "anthropic:m": [
        {"type": "message_start", "message": {}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ANSWER}},
        {"type": "message_stop"},
    ],
}
every_api = pytest.mark.parametrize("name", PATHS)


@contextmanager
def serving(name, *, kind=None, chunked=False, newline="\n", last="\n\n", streams=True):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1" if chunked else "HTTP/1.0"
        disable_nagle_algorithm = True

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
            text = json.dumps(WHOLE[name], ensure_ascii=False, indent=1)
            if asked.get("stream") and streams:
                events = (f"data:{json.dumps(event, ensure_ascii=False)}" for event in EVENTS[name])
                text = "\n\n".join([": hello", *events]) + last
            self.send_response(200 if self.path == PATHS[name] else 404)
            for header, value in {"content-type": kind, "transfer-encoding": chunked and "chunked"}.items():
                if value:
                    self.send_header(header, value)
            self.send_header("connection", "close")
            self.end_headers()
            for byte in text.replace("\n", newline).encode():
                self.wfile.write(b"1\r\n%c\r\n" % byte if chunked else b"%c" % byte)
            self.wfile.write(b"0\r\n\r\n" * chunked)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def check(name, **options):
    agent = Agent(name, store=":memory:", limits=Limits(backoff=0), **options)
    shown = "".join(event.text for event in agent.stream("Go") if isinstance(event, TextDelta))
    run = agent.run("Go")
    assert shown == run.answer == ANSWER
    assert run.usage.output_tokens > 0


@every_api
@pytest.mark.parametrize(
    "manner",
    [
        {},
        {"chunked": True, "newline": "\r\n"},
        {"kind": "text/event-stream; charset=iso-8859-1", "last": "\n"},
        {"kind": "application/json", "last": ""},
        {"streams": False},
    ],
    ids=str,
)
def test_a_reply_is_read_however_it_is_framed_and_labelled(name, manner):
    with serving(name, **manner) as url:
        check(name, base_url=f"{url}/v1")


@every_api
def test_a_base_url_may_end_in_a_slash_or_be_the_whole_address(name):
    with serving(name) as url:
        check(name, base_url=f"{url}/v1/")
        check(name, base_url=url + PATHS[name])


@every_api
@pytest.mark.parametrize("prefix", ["", "Async"])
def test_the_users_client_may_be_sync_or_async(name, prefix):
    with serving(name, chunked=True) as url:
        if name == "anthropic:m":
            check(name, client=getattr(anthropic, f"{prefix}Anthropic")(base_url=url, api_key="k"))
        else:
            check(name, client=getattr(openai, f"{prefix}OpenAI")(base_url=f"{url}/v1", api_key="k"))
