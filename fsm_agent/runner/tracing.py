"""Where spans begin and end. They are real only once the application has set up OpenTelemetry."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from fsm_agent.machine.facts import CallFact, Reply, Step
from fsm_agent.machine.state import Call, RunState
from fsm_agent.models.base import Model, Request
from fsm_agent.runner.kit import Kit

_NOTHING = nullcontext(lambda outcome: None)


class Spans:
    """These do nothing. Each context gives a function to report the outcome to."""

    def run(self, run_id: str) -> AbstractContextManager[Callable[[RunState], None]]:
        return _NOTHING

    def model(self, model: Model, request: Request) -> AbstractContextManager[Callable[[Reply], None]]:
        return _NOTHING

    def tool(self, call: Call) -> AbstractContextManager[Callable[[CallFact], None]]:
        return _NOTHING

    def transitions(self, steps: Sequence[Step]) -> None:
        pass


def spans_for(kit: Kit) -> Spans:
    api = sys.modules.get("opentelemetry.trace")
    if api is None or isinstance(api.get_tracer_provider(), api.ProxyTracerProvider | api.NoOpTracerProvider):
        return Spans()
    from fsm_agent.runner.otel import OtelSpans

    return OtelSpans(kit)
