import asyncio
import json
import logging
import socket
import subprocess
import sys

import pytest
from helpers import by_position, echo, recorder, replies_so_far
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from fsm_agent import Agent, Context, Limits, ModelError, tool
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Usage
from fsm_agent.models import ModelFailure
from fsm_agent.runner.otel import CAPTURE
from fsm_agent.testing import call


@pytest.fixture
def spans(monkeypatch):
    """The finished spans whose name starts so. The API lets a process set its provider only once, hence the patch."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    monkeypatch.delenv(CAPTURE, raising=False)
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]


def lineage(spans, name):
    by_id = {span.context.span_id: span for span in spans()}
    line = spans(name)[:1]
    while line[0].parent:
        line.insert(0, by_id[line[0].parent.span_id])
    return [span.name for span in line]


def everything(spans):
    return "".join(span.to_json() for span in spans())


def test_a_run_gives_agent_chat_and_tool_spans(make, spans):
    agent = make([call("echo", text="a"), Reply("done", usage=Usage(30, 4, 20, 5), model="m-1")], echo, name="desk")
    run = agent.run("go", run_id="r")
    assert [span.name for span in spans()] == [
        "chat scripted",
        "execute_tool echo",
        "chat scripted",
        "invoke_agent desk",
    ]
    first, used, last, whole = spans()
    assert {span.parent.span_id for span in (first, used, last)} == {whole.context.span_id}
    assert (last.kind, used.kind, whole.kind) == (SpanKind.CLIENT, SpanKind.INTERNAL, SpanKind.INTERNAL)
    assert dict(last.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "desk",
        "gen_ai.conversation.id": "r",
        "gen_ai.provider.name": "custom",
        "gen_ai.request.model": "scripted",
        "gen_ai.response.model": "m-1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 4,
        "gen_ai.usage.cache_read.input_tokens": 20,
        "gen_ai.usage.cache_write.input_tokens": 5,
    }
    assert first.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert used.attributes["gen_ai.tool.call.id"] == run.messages[1].calls[0].id
    assert whole.attributes["gen_ai.usage.input_tokens"] == run.usage.input_tokens
    assert (whole.attributes["fsm_agent.status"], whole.attributes["fsm_agent.stop_reason"]) == ("done", "completed")
    assert all(span.status.status_code is StatusCode.UNSET for span in spans())


@pytest.mark.parametrize("calls", [1, 60])
def test_every_transition_is_an_event_however_long_the_run(make, spans, calls):
    script = [*(call("echo", text=str(number)) for number in range(calls)), "done"]
    run = make(script, echo, limits=Limits(max_iterations=100)).run("go")
    events = sorted((dict(e.attributes) for span in spans() for e in span.events), key=lambda e: e["fsm_agent.seq"])
    seen = [(event["fsm_agent.source"], event["fsm_agent.dest"], event.get("fsm_agent.guard")) for event in events]
    assert seen == [(step.source, step.dest, step.guard) for step in run.steps]
    assert not any(span.dropped_events for span in spans())
    assert bool(spans("transitions")) == (calls > 1)


async def _read(stream):
    return [event async for event in stream]


@pytest.mark.parametrize(
    "drive",
    [
        lambda agent: agent.run("go"),
        lambda agent: asyncio.run(agent.arun("go")),
        lambda agent: list(agent.stream("go")),
        lambda agent: asyncio.run(_read(agent.astream("go"))),
    ],
    ids=["run", "arun", "stream", "astream"],
)
def test_spans_nest_from_the_caller_through_sub_agents_into_tools(make, spans, drive):
    tracer = trace.get_tracer("application")

    def query() -> None:
        tracer.start_span("SELECT").end()

    async def fetch() -> None:
        tracer.start_span("GET").end()

    inner = make([[call("query"), call("fetch")], "found"], query, fetch, name="inner")
    outer = make([call("ask", task="look"), "done"], inner.as_tool("ask", "Ask."), name="outer")
    with tracer.start_as_current_span("request"):
        drive(outer)
    above = ["request", "invoke_agent outer", "execute_tool ask", "invoke_agent inner"]
    assert lineage(spans, "SELECT") == [*above, "execute_tool query", "SELECT"]
    assert lineage(spans, "GET") == [*above, "execute_tool fetch", "GET"]


def test_failures_have_a_type_and_no_text(make, spans):
    @tool(idempotent=True, retries=1)
    def flaky(text: str) -> str:
        raise ConnectionError("PRIVATE")

    with pytest.raises(ModelError):
        make([call("flaky", text="PRIVATE"), ModelFailure("PRIVATE")], flaky, instructions="PRIVATE").run("PRIVATE")
    failed = [span.attributes["error.type"] for span in spans() if span.status.status_code is StatusCode.ERROR]
    assert failed == ["transient_error", "tool_error", "ModelFailure", "RunHalted"]
    assert "PRIVATE" not in everything(spans)


@pytest.mark.parametrize(
    ("option", "variable", "shown"),
    [
        (False, "", False),
        (False, "NO_CONTENT", False),
        (False, "EVENT_ONLY", False),
        (True, "", True),
        (False, "true", True),
        (False, "SPAN_ONLY", True),
    ],
)
def test_message_text_is_there_only_when_asked_for(make, spans, monkeypatch, option, variable, shown):
    def look(ctx: Context[str], text: str) -> str:
        return "WORDS of the result"

    monkeypatch.setenv(CAPTURE, variable)
    make([call("look", text="WORDS"), "WORDS, answered"], look, trace_content=option).run("WORDS?", deps="SECRET")
    assert "SECRET" not in everything(spans)
    assert ("WORDS" in everything(spans)) == shown
    if shown:
        task, asked, result = json.loads(spans("chat")[1].attributes["gen_ai.input.messages"])
        assert task == {"role": "user", "parts": [{"type": "text", "content": "WORDS?"}]}
        assert asked["parts"][0]["arguments"] == {"text": "WORDS"}
        assert result["parts"][0]["id"] == asked["parts"][0]["id"]
        assert spans("execute_tool")[0].attributes["gen_ai.tool.call.result"] == "WORDS of the result"
        assert "WORDS, answered" in spans("invoke_agent")[0].attributes["gen_ai.output.messages"]


def test_a_provider_is_named_and_its_key_is_not(spans, closed_port):
    url = f"http://127.0.0.1:{closed_port}/v1"
    options = {"store": ":memory:", "limits": Limits(backoff=0), "trace_content": True}
    agent = Agent("anthropic:claude-x", base_url=url, api_key="SECRET", settings={"temperature": 0.5}, **options)
    with pytest.raises(ModelError):
        agent.run("go")
    attributes = spans("chat claude-x")[0].attributes
    assert (attributes["gen_ai.provider.name"], attributes["gen_ai.request.temperature"]) == ("anthropic", 0.5)
    assert "SECRET" not in everything(spans)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_a_pause_a_repeat_and_a_cancel_are_no_errors(make, spans):
    def script(request):
        if replies_so_far(request):
            agent.store.cancel("r")
        return call("pay", amount=1)

    agent = make(script, recorder(approval=True)[0])
    agent.store.approve(agent.run("go", run_id="r").pending[0].id)
    assert agent.run("go", run_id="r").status == "cancelled"
    assert [span.attributes["fsm_agent.status"] for span in spans("invoke_agent")] == ["paused", "repeat", "left"]
    assert not any("error.type" in span.attributes for span in spans("invoke_agent"))


def test_unused_it_is_not_imported_and_nothing_is_logged():
    code = """
import sys
from fsm_agent import Agent
from fsm_agent.testing import ScriptedModel, call

def broken():
    raise OSError

Agent(ScriptedModel([call("broken"), "ok"]), tools=[broken], store=":memory:").run("go")
assert "fsm_agent.runner.otel" not in sys.modules and "opentelemetry.trace" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_log_has_each_step_and_the_ending_but_no_message(make, caplog):
    with caplog.at_level(logging.DEBUG, "fsm_agent"):
        run = make(by_position(call("echo", text="PRIVATE"), "PRIVATE"), echo).run("PRIVATE", run_id="r")
    steps = [record.getMessage() for record in caplog.records if record.levelno == logging.DEBUG]
    assert len(steps) == run.seq and "Done -> Observe" in steps[0]
    assert caplog.records[-1].getMessage() == f"Run 'r' is done after {run.seq} steps (completed)"
    assert "PRIVATE" not in caplog.text


def test_a_failed_model_call_is_a_warning(make, caplog):
    caplog.set_level("WARNING", "fsm_agent")
    make([ModelFailure("overloaded", transient=True), "ok"]).run("go")
    assert [(record.name, record.levelname) for record in caplog.records] == [("fsm_agent", "WARNING")]
    assert "overloaded" in caplog.text
