"""The three APIs: what is sent, and how replies and streams are read."""

import asyncio
import json

import httpx2
import openai
import pytest
from attrs import evolve
from loopback import Loopback, Raw, Say, sse

from fsm_agent.machine.messages import Image, Message, Opaque, ToolCall, Usage
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.models import ModelFailure, Request, resolve
from fsm_agent.models.base import CallDelta, ReasoningDelta, TextDelta

every_api = pytest.mark.parametrize("name", ["m", "openai:m", "anthropic:m"])
TOOLS = (ToolSpec("math.sum", "Add.", {"type": "object", "properties": {}}),)
TASK = Message("user", "Go")
PNG = Image("data:image/png;base64,iVBORw==")


def exchange(name, answer, messages=(TASK,), *, emit=None, tools=TOOLS, settings=None, **fields):
    """The reply, and the body of the request."""
    with Loopback(answer) as server:
        (model,) = resolve(name, base_url=server.url, settings=settings)
        reply = asyncio.run(model.reply(Request("Be brief.", messages, tools, **fields), emit))
    return reply, server.requests[0].body


def called(*calls, text="", opaque=None, images=()):
    results = [Message("tool", "", images, call_id=call.id, failed=True) for call in calls]
    return [TASK, Message("assistant", text, calls=calls, opaque=opaque), *results]


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def text_of(deltas):
    return "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))


@every_api
@pytest.mark.parametrize("cut", [False, True])
def test_a_streamed_reply_equals_the_unstreamed_one(name, cut):
    say = Say("Zoë \u2028<b> adds.", [("math_sum", {"a": "é"}), ("math_sum", {})], cut, "Hmm, a sum.", (70, 9))
    deltas = []
    whole, sent = exchange(name, say)
    streamed, _ = exchange(name, say, emit=deltas.append)
    assert "stream" not in sent
    assert streamed == whole
    assert (whole.text, whole.reasoning, whole.usage) == (say.text, say.reasoning, Usage(70, 9))
    assert (whole.finish, whole.model, whole.provider) == ("length" if cut else "stop", "m", "127.0.0.1")
    assert text_of(deltas) == say.text
    assert "".join(delta.reasoning for delta in deltas if isinstance(delta, ReasoningDelta)) == say.reasoning
    first = "".join(delta.arguments for delta in deltas if isinstance(delta, CallDelta) and delta.index == 0)
    assert json.loads(first) == json.loads(whole.calls[0].arguments) == {"a": "é"}


@every_api
@pytest.mark.parametrize("events", [0, 1, 4, -3])
def test_a_stream_that_ends_early_is_never_half_a_reply(name, events):
    with pytest.raises(ModelFailure) as failure:
        exchange(name, Say("Some text", [("math_sum", {"a": 1})], events=events), emit=[].append)
    assert failure.value.fact.transient


@pytest.mark.parametrize(
    ("name", "stream"),
    [
        ("m", sse(chunk(content="Hal"), drop=True)),
        ("m", sse(chunk(content="Hal"), '{"choices": [')),
        ("m", sse(chunk(content="Hal"), chunk("error"), "[DONE]")),
        ("m", sse(chunk(content="Hal"), {"error": {"code": 502, "message": "Gone"}}, "[DONE]")),
        ("m", sse("[DONE]")),
        ("openai:m", sse({"type": "error", "code": "server_error", "message": "Oops"})),
        ("openai:m", sse({"type": "response.failed", "response": {"error": {"code": "server_error"}}})),
        ("anthropic:m", sse({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})),
    ],
)
def test_a_stream_that_breaks_is_a_transient_failure(name, stream):
    with pytest.raises(ModelFailure) as failure:
        exchange(name, stream, emit=[].append)
    assert failure.value.fact.transient


def test_a_stream_is_whole_once_it_says_so():
    assert exchange("m", sse(chunk("stop", content="Hi"), "[DONE]", drop=True), emit=[].append)[0].text == "Hi"
    assert exchange("m", sse(chunk("stop", content="Hi")), emit=[].append)[0].text == "Hi"


def test_a_server_that_will_not_stream_is_still_heard():
    deltas = []
    reply, _ = exchange("m", Raw({"choices": [{"message": {"content": "Hi"}}]}), emit=deltas.append)
    assert (reply.text, deltas) == ("Hi", [TextDelta("Hi")])


def fragment(index, arguments, name=None, id=None):
    return chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment(0, '{"x"', "a", "1"), fragment(1, '{"y"', "b", "2"), fragment(0, ":1}"), fragment(1, ":2}")],
        [fragment(0, '{"x":1}', "a", "1"), fragment(0, '{"y":2}', "b", "2")],
        [fragment(None, {"x": 1}, "a"), fragment(None, {"y": 2}, "b")],
        [fragment(0, '{"x":1}', "a", ""), fragment(0, '{"y":2}', "b", "")],
        [
            *(fragment(None, '{"x"', "a", "1"), fragment(None, '{"y"', "b", "2")),
            *(fragment(None, ":1}", id="1"), fragment(None, ":2}", id="2")),
        ],
        [fragment(3, '{"x"', "a", "1"), fragment(3, ":1}", "a", "1"), fragment(4, '{"y":2}', "b", "1")],
    ],
)
def test_fragments_of_parallel_calls_reach_their_own_call(fragments):
    reply, _ = exchange("m", sse(*fragments, "[DONE]"), emit=[].append)
    assert [(call.name, call.arguments) for call in reply.calls] == [("a", '{"x":1}'), ("b", '{"y":2}')]


@every_api
@pytest.mark.parametrize("arguments", ["", "null", "[1]", '{"a": ', '```json\n{"a": 1}\n```', '{"a": NaN}', '"\ud800'])
def test_any_past_call_is_sent_in_a_form_that_the_api_accepts(name, arguments):
    history = called(ToolCall("functions.sum:0", "math.sum", arguments), ToolCall("x" * 90, "", "{}"), text=" \n")
    exchange(name, "ok", [*history, Message("user", "Try again.")], tail=(Message("user", "Answer."),))


@every_api
def test_a_growing_conversation_is_sent_as_it_would_be_at_once(name):
    history = [*called(ToolCall("a", "math.sum", "{}"), images=(PNG,)), TASK, Message("assistant", "So."), TASK]
    memo = {}
    with Loopback("ok") as server:
        (model,) = resolve(name, base_url=server.url)
        for count in (1, 3, 3, 4, 5, 6):
            asyncio.run(model.reply(Request("", history[:count], TOOLS, (Message("user", "Once."),), memo=memo)))
        # The earlier messages are not read again, so that a change to them goes unseen.
        asyncio.run(model.reply(Request("", [evolve(TASK, content="Other"), *history[1:]], TOOLS, memo=memo)))
        asyncio.run(model.reply(Request("", history, TOOLS)))
    assert server.requests[-2].body == server.requests[-1].body
    assert [json.dumps(seen.body).count("Once.") for seen in server.requests] == [1] * 6 + [0] * 2


@every_api
def test_calls_can_be_forbidden_while_the_tools_stay_listed(name):
    _, sent = exchange(name, "ok", allow_calls=False, settings={"tool_choice": "auto"})
    assert sent["tools"]
    assert sent["tool_choice"] in ("none", {"type": "none"})
    assert "tool_choice" not in exchange(name, "ok", tools=(), allow_calls=False)[1]


@every_api
def test_settings_are_fields_of_the_request(name):
    _, sent = exchange(name, "ok", settings={"temperature": 0, "store": None, "cache_control": None})
    assert sent["temperature"] == 0
    assert "store" not in sent
    assert "cache_control" not in json.dumps(sent)


@every_api
def test_images_reach_the_model_from_tasks_and_results(name):
    history = called(ToolCall("a", "math.sum", "{}"), ToolCall("b", "math.sum", "{}"), images=(PNG,))
    history[0] = Message("user", "", (Image("https://example.com/a.png"),))
    sent = json.dumps(exchange(name, "ok", history)[1])
    assert (sent.count("iVBORw=="), sent.count("example.com/a.png")) == (2, 1)


def test_claude_gets_parallel_results_in_one_message_and_a_cache_mark():
    _, sent = exchange("anthropic:m", "ok", called(ToolCall("a", "t", "{}"), ToolCall("b", "t", "{}")))
    results = sent["messages"][-1]["content"]
    assert [(block["tool_use_id"], block["is_error"]) for block in results] == [("a", True), ("b", True)]
    assert sent["cache_control"] == sent["system"][0]["cache_control"] == {"type": "ephemeral"}


@every_api
def test_a_schema_is_sent_in_a_form_that_the_apis_take(name):
    pair = {"type": "array", "prefixItems": [{"type": "number"}] * 2}
    either = {"type": "object", "anyOf": [{"properties": {"at": pair}}, {"required": ["name"]}]}
    _, sent = exchange(name, "ok", tools=(ToolSpec("a", "Find.", either), ToolSpec("b", "", {"type": "object"})))
    offered = [each.get("function", each) for each in sent["tools"]]
    schemas = [each.get("parameters") or each["input_schema"] for each in offered]
    assert schemas == [{"type": "object", "properties": each} for each in ({"at": pair | {"items": {}}}, {})]
    assert '"required":["name"]' in offered[0]["description"]
    assert "items" not in pair


@pytest.mark.parametrize(
    ("host", "stand_in"),
    [("api.deepseek.com", '"reasoning_content":""'), ("generativelanguage.googleapis.com", "skip_thought_signature")],
)
def test_a_host_that_demands_reasoning_gets_a_stand_in_for_another_models_call(host, stand_in):
    sent = []

    def answer(request):
        sent.append(request.content.decode())
        return httpx2.Response(200, json={"choices": [{"message": {"content": "ok"}}]})

    offline = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    (model,) = resolve("m", client=openai.AsyncOpenAI(base_url=f"https://{host}", api_key="k", http_client=offline))
    history = called(ToolCall("a", "t", "{}"))
    asyncio.run(model.reply(Request("", history, TOOLS)))
    assert sent[0].count(stand_in) == 1
    assert stand_in not in json.dumps(exchange("m", "ok", history)[1], separators=",:")


def test_mistral_gets_its_own_ids_and_no_user_message_after_a_result():
    _, sent = exchange("devstral-small", "ok", called(ToolCall("call_1", "t", "{}")), tail=(TASK,))
    assert [message["role"] for message in sent["messages"]][-3:] == ["tool", "assistant", "user"]
    call_id = sent["messages"][-3]["tool_call_id"]
    assert (len(call_id), call_id.isalnum()) == (9, True)


@every_api
def test_reasoning_goes_back_to_its_maker_alone_with_the_calls_as_the_runner_left_them(name):
    reply, _ = exchange(name, Say("Adding up.", [("math_sum", {"a": 12345}, "")], reasoning="Secretly"))
    stored = json.dumps(reply.opaque.data)
    assert "Adding up." not in stored
    assert "12345" not in stored
    opaque = Opaque(reply.opaque.owner, json.loads(stored))
    history = called(evolve(reply.calls[0], id="new_id"), text=reply.text, opaque=opaque)
    for other in ("m", "openai:m", "anthropic:m", name + "2"):
        sent = json.dumps(exchange(other, "ok", history)[1])
        assert ("Secretly" in sent) == (other == name)
        assert (sent.count("Adding up."), sent.count("12345"), sent.count("new_id")) == (1, 1, 2)


def test_claudes_blocks_go_back_unchanged_and_in_order():
    blocks = [
        {"type": "thinking", "thinking": "One", "signature": "s1"},
        {"type": "text", "text": "First. "},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": "Second."},
        {"type": "tool_use", "id": "a", "name": "t", "input": {"k": 1}},
    ]
    reply, _ = exchange("anthropic:m", Raw({"content": blocks}))
    _, sent = exchange("anthropic:m", "ok", called(*reply.calls, text=reply.text, opaque=reply.opaque))
    assert sent["messages"][1]["content"] == blocks


def test_a_phase_is_kept_and_reasoning_that_led_to_nothing_is_not():
    said = {"type": "message", "id": "m1", "phase": "commentary", "content": [{"type": "output_text", "text": "So"}]}
    output = [said, {"type": "reasoning", "id": "r1", "summary": [], "encrypted_content": "sealed"}]
    reply, _ = exchange("openai:m", Raw({"status": "incomplete", "output": output}))
    _, sent = exchange("openai:m", "ok", [*called(text=reply.text, opaque=reply.opaque), TASK])
    assert [item.get("phase") for item in sent["input"]] == [None, "commentary", None]


def test_signatures_in_a_chat_stream_go_back_whole():
    signature = {"google": {"thought_signature": "abc"}}
    detail = {"type": "reasoning.text", "index": 0}
    stream = sse(
        chunk(reasoning_details=[detail | {"text": "a"}]),
        chunk(reasoning_details=[detail | {"text": "b", "signature": "s"}]),
        chunk("stop", tool_calls=[{"id": "a", "function": {"name": "t"}, "extra_content": signature}]),
    )
    reply, _ = exchange("m", stream, emit=[].append)
    said = exchange("m", "ok", called(*reply.calls, opaque=reply.opaque))[1]["messages"][2]
    assert said["reasoning_details"] == [detail | {"text": "ab", "signature": "s"}]
    assert said["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("m", {"choices": [{"message": {"content": None, "refusal": "No."}}]}),
        ("m", {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]}),
        ("m", {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        ("openai:m", {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}),
        ("openai:m", {"output": [], "status": "incomplete", "incomplete_details": {"reason": "content_filter"}}),
        ("anthropic:m", {"content": [{"type": "tool_use", "id": "a", "name": "t"}], "stop_reason": "refusal"}),
    ],
)
def test_a_refusal_has_words_and_no_calls(name, body):
    reply, _ = exchange(name, Raw(body))
    assert (reply.finish, reply.calls, bool(reply.text)) == ("refusal", (), True)


CALL = '<tool_call>\n{"name": "math_sum", "arguments": {"a": "</tool_call>"}}\n</tool_call>'


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("content", "text", "calls", "finish"),
    [
        (CALL, "", 1, "stop"),
        (f"1 < 2. {CALL}\n{CALL}\nIt is 99.", "1 < 2. ", 2, "stop"),
        (f" <think>Maybe {CALL}</think>\n\nNo need.", "No need.", 0, "stop"),
        (f"<think>Hmm</think>{CALL.removesuffix('</tool_call>')}", "", 1, "stop"),
        ("Models write <tool_call> tags. <tool", "Models write <tool_call> tags. <tool", 0, "stop"),
        ("<think>Never closed", "", 0, "stop"),
        ("<thin", "<thin", 0, "stop"),
        (CALL[:45], "", 1, "length"),
    ],
)
def test_calls_written_as_content_are_read_and_never_shown(streamed, content, text, calls, finish):
    deltas = []
    reply, _ = exchange("m", content, emit=deltas.append if streamed else None)
    assert (reply.text, len(reply.calls), reply.finish) == (text, calls, finish)
    assert text_of(deltas) == (text if streamed else "")
    if finish == "stop":
        assert all(call == ToolCall("", "math_sum", '{"a":"</tool_call>"}') for call in reply.calls)


@pytest.mark.parametrize("streamed", [False, True])
def test_qwens_xml_form_is_read_by_the_declared_types(streamed):
    kinds = {"code": "string", "zip": "string", "n": "integer", "on": "boolean", "tags": "array"}
    tools = (ToolSpec("a.b", "", {"type": "object", "properties": {key: {"type": kinds[key]} for key in kinds}}),)
    values = {"code": '  x = "1"\n', "zip": "123", "n": 5, "on": True, "tags": [1]}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    call = f"<tool_call>\n<function=a_b>\n{inner}</function>\n</tool_call>"
    emit = [].append if streamed else None
    reply, _ = exchange("m", f"So. {call}\n{call}", tools=tools, emit=emit)
    assert (reply.text, [json.loads(call.arguments) for call in reply.calls]) == ("So. ", [values, values])
    assert exchange("m", call[:-40], tools=tools, emit=emit)[0].finish == "length"


def test_a_call_in_content_is_not_repaired_and_needs_tools():
    (call,) = exchange("m", '<tool_call>{"name": "math_sum", "arguments": {"a": 1,}}</tool_call>')[0].calls
    assert call.name == "math_sum"
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)
    assert exchange("m", CALL, tools=())[0].text == CALL
