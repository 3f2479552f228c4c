"""Spans by OpenTelemetry's conventions for generative AI. docs/tracing.md lists what they hold."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from fsm_agent.machine.facts import CallFact, CallFinished, CallRetried, Reply, Step
from fsm_agent.machine.messages import Message, Usage, to_json
from fsm_agent.machine.state import Call, RunState
from fsm_agent.models import LocalModel, Model, Request, TextProtocol
from fsm_agent.models.remote import RemoteModel
from fsm_agent.runner import otel_content
from fsm_agent.runner.kit import Kit
from fsm_agent.runner.tracing import Spans
from fsm_agent.store.lease import IdTaken, LeaseLost

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
EVENTS_PER_SPAN = 120
"""By default the SDK keeps 128 events a span, and drops the oldest. Some room is left for the application's."""

_FAILURES = {"error": "tool_error", "unknown": "outcome_unknown"}
_FINISHES = {"length": "length", "refusal": "content_filter"}
_SETTINGS = {name: name for name in ("temperature", "top_p", "top_k", "seed", "max_tokens")} | {
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}

Attributes = dict[str, Any]


class OtelSpans(Spans):
    """The spans of one owner's stretch of a run."""

    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._tracer = trace.get_tracer("fsm_agent")
        self._content = kit.trace_content or os.getenv(CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
        self._shared: Attributes = {"gen_ai.agent.name": kit.name}
        self._usage = Usage()
        self._run: Span = trace.INVALID_SPAN
        self._events: Span = trace.INVALID_SPAN
        self._room = EVENTS_PER_SPAN

    @contextmanager
    def _span(self, operation: str, subject: str, attributes: Attributes, kind: SpanKind) -> Iterator[Span]:
        """An exception's message is left out: it may quote the conversation."""
        with self._tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=kind,
            attributes={"gen_ai.operation.name": operation, **self._shared, **attributes},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except (IdTaken, LeaseLost):
                raise
            except BaseException as error:
                _fail(span, type(error).__qualname__)
                raise

    def _say(self, span: Span, content: Callable[[], dict[str, Any]]) -> None:
        if self._content and span.is_recording():
            span.set_attributes({key: v if isinstance(v, str) else to_json(v) for key, v in content().items()})

    @contextmanager
    def run(self, run_id: str) -> Iterator[Callable[[RunState], None]]:
        def report(run: RunState) -> None:
            if run.status != "running":
                span.set_attribute("fsm_agent.status", run.status)
            if run.stop_reason:
                span.set_attribute("fsm_agent.stop_reason", run.stop_reason)
            if run.error:
                _fail(span, "RunHalted")
            self._say(span, lambda: otel_content.turn(run))

        self._shared["gen_ai.conversation.id"] = run_id
        attributes = {**_described(self._kit.models[0]), "fsm_agent.status": "left"}
        with self._span("invoke_agent", self._kit.name, attributes, SpanKind.INTERNAL) as span:
            self._run = self._events = span
            try:
                yield report
            except IdTaken:
                span.set_attribute("fsm_agent.status", "repeat")
                raise
            finally:
                span.set_attributes(_tokens(self._usage))
                self._end_overflow()

    @contextmanager
    def model(self, model: Model, request: Request) -> Iterator[Callable[[Reply], None]]:
        def report(reply: Reply) -> None:
            self._usage += reply.usage
            finish = {"stop": "tool_call" if reply.calls else "stop", **_FINISHES}[reply.finish]
            named = {"gen_ai.response.model": reply.model, "gen_ai.provider.name": reply.provider}
            span.set_attributes({key: value for key, value in named.items() if value})
            span.set_attributes({**_tokens(reply.usage), "gen_ai.response.finish_reasons": [finish]})
            said = Message("assistant", reply.text, calls=reply.calls)
            self._say(span, lambda: otel_content.output(said, finish, reply.reasoning))

        attributes = _described(model)
        kind = SpanKind.INTERNAL if attributes["gen_ai.provider.name"] == "local" else SpanKind.CLIENT
        with self._span("chat", attributes["gen_ai.request.model"], attributes, kind) as span:
            self._say(span, lambda: otel_content.request(request))
            yield report

    @contextmanager
    def tool(self, call: Call) -> Iterator[Callable[[CallFact], None]]:
        def report(fact: CallFact) -> None:
            if isinstance(fact, CallRetried):
                _fail(span, "transient_error")
            elif isinstance(fact, CallFinished) and fact.outcome in _FAILURES:
                _fail(span, _FAILURES[fact.outcome])
            elif isinstance(fact, CallFinished):
                result = fact.content
                self._say(span, lambda: {"gen_ai.tool.call.result": result})

        attributes = {
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.written.id,
        }
        with self._span("execute_tool", call.tool, attributes, SpanKind.INTERNAL) as span:
            self._say(span, lambda: {"gen_ai.tool.call.arguments": call.arguments})
            yield report

    def transitions(self, steps: Sequence[Step]) -> None:
        for step in steps if self._run.is_recording() else ():
            at = int(step.at.timestamp() * 1e9)
            if not self._room:
                self._end_overflow()
                parent = trace.set_span_in_context(self._run)
                self._events = self._tracer.start_span("transitions", parent, attributes=self._shared, start_time=at)
                self._room = EVENTS_PER_SPAN
            fields: Attributes = {"seq": step.seq, "source": step.source, "dest": step.dest, "guard": step.guard}
            attributes = {f"fsm_agent.{name}": value for name, value in fields.items() if value is not None}
            self._events.add_event("fsm_agent.transition", attributes, at)
            self._room -= 1

    def _end_overflow(self) -> None:
        if self._events is not self._run:
            self._events.end()


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _described(model: Model) -> Attributes:
    """Before the reply names its server, the provider is that of the API."""
    if isinstance(model, TextProtocol):
        return _described(model.model)
    provider, name, settings = "custom", model.name, {}
    if isinstance(model, RemoteModel):
        provider, name, settings = model.provider.name, name.removeprefix(model.prefix), model._settings
    elif isinstance(model, LocalModel):
        provider, name, settings = "local", name.removeprefix("local:"), model._settings
    numbers = {_SETTINGS[key]: v for key, v in settings.items() if key in _SETTINGS and isinstance(v, int | float)}
    return {"gen_ai.provider.name": provider} | {
        f"gen_ai.request.{key}": value for key, value in {"model": name, **numbers}.items()
    }


def _tokens(usage: Usage) -> Attributes:
    cached = {"cache_read.input_tokens": usage.cache_read_tokens, "cache_write.input_tokens": usage.cache_write_tokens}
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return {f"gen_ai.usage.{name}": count for name, count in (counts | {k: v for k, v in cached.items() if v}).items()}
