"""A scripted server for all three APIs, on 127.0.0.1.

    with Loopback(Say("Looking.", calls=[("lookup", {"key": "a"})]), "The answer.") as server:
        Agent("any", base_url=server.url, tools=[lookup]).run("Go")     # or "openai:any", "anthropic:any"
    server.requests[1].body["messages"]                                 # also .path, .headers, .api

Each request takes the next entry of the script, and the last entry repeats. An entry is a string, a `Say`, a `Raw`, or
a function of the `Seen` request that returns one of those. A `Say` is written in the request's API, and streamed if
the request asks. A transcript that the real API would refuse gets a 400, and fails the `with` block at its end.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from typing import Any

APIS = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}


@dataclass
class Say:
    """A reply. A call is `(name, arguments)` or `(name, arguments, id)`; arguments are an object or raw text."""

    text: str = ""
    calls: Any = ()
    cut: bool = False
    """The output limit ended it."""
    reasoning: str = ""
    usage: tuple[int, int] = (10, 5)
    events: int | None = None
    """End the stream early, as `events[:n]` would."""


@dataclass
class Raw:
    """A response as given. A dict is sent as JSON. `drop` closes the connection before the promised last byte."""

    body: Any = ""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    content_type: str = "application/json"
    drop: bool = False


@dataclass
class Seen:
    """A request. The names of `headers` are in lower case."""

    api: str
    path: str
    headers: dict[str, str]
    body: dict[str, Any]


def sse(*events: Any, drop: bool = False) -> Raw:
    """A stream of these events, each a dict or the text of a data line."""
    lines = []
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        lines.append(f"{name}data: {_text(event)}\n\n")
    return Raw("".join(lines), content_type="text/event-stream", drop=drop)


class Loopback:
    def __init__(self, *script: Any) -> None:
        self.script = list(script)
        self.requests: list[Seen] = []
        self.refused: list[str] = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.respond = self._respond
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> "Loopback":
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        assert not self.refused, self.refused

    def _respond(self, seen: Seen) -> Raw:
        with self._lock:
            self.requests.append(seen)
            number = len(self.requests)
            entry = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        try:
            check_transcript(seen.api, seen.body)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            self.refused.append(f"request {number}: {error!r}")
            return Raw({"error": {"type": "invalid_request_error", "message": self.refused[-1]}}, 400)
        entry = entry(seen) if callable(entry) else entry
        if isinstance(entry, Raw):
            return entry
        say = Say(entry) if isinstance(entry, str) else entry
        calls = [
            (call[2] if len(call) > 2 else f"call_{number}_{place}", call[0], _text(call[1]))
            for place, call in enumerate(say.calls)
        ]
        whole, events = _WRITERS[seen.api](say, calls, seen.body["model"])
        return sse(*events[: say.events]) if seen.body.get("stream") else Raw(whole)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])).decode())
        api = next(api for end, api in APIS.items() if self.path.partition("?")[0].endswith(end))
        raw = self.server.respond(Seen(api, self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        content = raw.body if isinstance(raw.body, bytes) else _text(raw.body).encode()
        self.send_response(raw.status)
        headers = {"content-type": raw.content_type, "content-length": str(len(content) + raw.drop), **raw.headers}
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
        self.close_connection = raw.drop

    def log_message(self, *_: object) -> None:
        pass


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _pieces(text: str) -> list[str]:
    return [text[at : at + 3] for at in range(0, len(text), 3)]


def _chat(say, calls, model):
    entries = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": text}} for id, name, text in calls
    ]
    message = {"role": "assistant", "content": say.text or None}
    message |= {"tool_calls": entries} if calls else {}
    message |= {"reasoning_content": say.reasoning} if say.reasoning else {}
    reason = "length" if say.cut else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": say.usage[0], "completion_tokens": say.usage[1]}
    deltas = [{"reasoning_content": piece} for piece in _pieces(say.reasoning)]
    deltas += [{"content": piece} for piece in _pieces(say.text)]
    for index, (id, name, text) in enumerate(calls):
        deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in _pieces(text)]
    events = [{"model": model, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}]
    events += [{"model": model, "choices": [], "usage": usage}, "[DONE]"]
    return {"model": model, "choices": [{"message": message, "finish_reason": reason}], "usage": usage}, events


def _responses(say, calls, model):
    items = []
    if say.reasoning:
        summary = [{"type": "summary_text", "text": say.reasoning}]
        item = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "sealed"}
        items.append((item, "reasoning_summary_text", say.reasoning))
    if say.text:
        content = [{"type": "output_text", "text": say.text}]
        items.append(({"type": "message", "id": "msg_1", "content": content}, "output_text", say.text))
    for id, name, text in calls:
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": text}
        items.append((item, "function_call_arguments", text))
    events = []
    for index, (item, kind, text) in enumerate(items):
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item | {"arguments": ""}} | at)
        events += [{"type": f"response.{kind}.delta", "delta": piece} | at for piece in _pieces(text)]
        events.append({"type": "response.output_item.done", "item": item} | at)
    whole = {
        "model": model,
        "status": "incomplete" if say.cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if say.cut else None,
        "output": [item for item, _, _ in items],
        "usage": {"input_tokens": say.usage[0], "output_tokens": say.usage[1]},
    }
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]


def _messages(say, calls, model):
    blocks = []
    if say.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(say.reasoning)]
        deltas.append({"type": "signature_delta", "signature": "sealed"})
        blocks.append(
            ({"type": "thinking", "thinking": ""}, {"thinking": say.reasoning, "signature": "sealed"}, deltas)
        )
    if say.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(say.text)]
        blocks.append(({"type": "text", "text": ""}, {"text": say.text}, deltas))
    for id, name, text in calls:
        rest = {}
        with suppress(ValueError):
            rest = {"input": json.loads(text)}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(text)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, rest, deltas))
    stop = {"stop_reason": "max_tokens" if say.cut else "tool_use" if calls else "end_turn"}
    usage = {"input_tokens": say.usage[0], "output_tokens": say.usage[1]}
    events = [{"type": "message_start", "message": {"model": model, "usage": usage | {"output_tokens": 1}}}]
    for index, (start, _, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": say.usage[1]}}]
    whole = {"model": model, "content": [start | rest for start, rest, _ in blocks], "usage": usage} | stop
    return whole, [*events, {"type": "message_stop"}]


_WRITERS = {"chat": _chat, "responses": _responses, "messages": _messages}


def check_transcript(api: str, body: dict[str, Any]) -> None:
    """Raise `AssertionError` unless the API would accept the request's tools and messages."""
    names = [tool.get("function", tool)["name"] for tool in body.get("tools", ())]
    assert body.get("tools") != [], "an empty list of tools"
    assert names or "tool_choice" not in body, "tool_choice without tools"
    assert len(set(names)) == len(names), "two tools with one name"
    for tool in body.get("tools", ()):
        schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
        assert not {"anyOf", "oneOf", "allOf"} & set(schema), "a choice at the top of a schema"
    waiting, seen, kind = [], set(), None
    for kind, *rest in _READERS[api](body):
        if kind == "call":
            id, name, arguments = rest
            assert id and id not in seen, f"the call id {id!r} is empty or used twice"
            assert isinstance(arguments, dict), "arguments that are no object"
            seen.add(id)
            waiting.append(id)
            names.append(name)
        elif kind == "result":
            assert waiting and waiting.pop(0) == rest[0], f"the result {rest[0]!r} is out of place"
        else:
            assert not waiting, f"no result for {waiting}"
    assert not waiting, f"no result for {waiting}"
    assert kind in ("user", "result"), "the last message is not on the user's side"
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names), f"a bad tool name in {names}"


def _read_chat(body):
    for message in body["messages"]:
        if message["role"] == "tool":
            assert isinstance(message["content"], str), "a result that is not text"
            yield "result", message["tool_call_id"]
            continue
        assert message["role"] != "assistant" or message["content"] or message.get("tool_calls"), "an empty reply"
        yield (message["role"],)
        for call in message.get("tool_calls", ()):
            yield "call", call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


def _read_responses(body):
    for item, following in pairwise([*body["input"], {}]):
        if item.get("type") == "reasoning":
            led_to = following.get("type") in ("reasoning", "message", "function_call")
            assert led_to and following.get("id"), "reasoning without its following item"
        elif item.get("type") == "function_call":
            yield "call", item["call_id"], item["name"], json.loads(item["arguments"])
        elif item.get("type") == "function_call_output":
            yield "result", item["call_id"]
        else:
            yield (item["role"],)


def _read_messages(body):
    assert body["max_tokens"] > 0
    for place, message in enumerate(body["messages"]):
        assert message["role"] == ("user", "assistant")[place % 2], "roles do not alternate"
        assert message["content"], "an empty message"
        for block in message["content"]:
            if block["type"] == "tool_use":
                assert re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]), "a bad call id"
                yield "call", block["id"], block["name"], block["input"]
            elif block["type"] == "tool_result":
                only_text = all(part["type"] == "text" for part in block["content"])
                assert only_text or not block["is_error"], "an image in an error"
                yield "result", block["tool_use_id"]
            else:
                assert block["type"] != "text" or block["text"].strip(), "an empty text block"
                assert block["type"] != "thinking" or block["signature"], "thinking without its signature"
                if message["role"] == "user":
                    yield ("user",)


_READERS = {"chat": _read_chat, "responses": _read_responses, "messages": _read_messages}
