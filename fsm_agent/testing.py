"""Testing an agent with no model: scripted replies, and stored runs as regression tests."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from attrs import evolve

from fsm_agent.agent import Agent
from fsm_agent.errors import Diverged, UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import ToolCall, to_json
from fsm_agent.models.base import Emit, ModelFailure, Request, TextDelta, emit_rest
from fsm_agent.runner import bridge, verifying
from fsm_agent.store import exports
from fsm_agent.toolkit.tool import Tool

__all__ = ["Line", "Request", "ScriptedModel", "assert_replays", "call"]

Line = str | ToolCall | Reply | BaseException | list[str | ToolCall]
Author = Callable[[Request], Line | Awaitable[Line]]


def call(tool: str | Callable[..., Any], /, **arguments: Any) -> ToolCall:
    """A tool call, for a script."""
    name = tool if isinstance(tool, str) else tool.name if isinstance(tool, Tool) else tool.__name__
    return ToolCall("", name, to_json(arguments))


class ScriptedModel:
    """A model that says what it is told to.

    A line of the script is an answer, a `call(...)`, a list of a thought and calls, a `Reply`, an exception to raise,
    or a function of the request that gives one of these. One such function can also be the whole script.
    """

    def __init__(self, script: Iterable[Line | Author] | Author, *, name: str = "scripted") -> None:
        self.name = name
        self.requests: list[Request] = []
        """All that it was asked."""
        self._script = script if callable(script) else iter([script] if isinstance(script, str) else script)

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        request = evolve(request, messages=[*request.messages, *request.tail], tail=(), memo={})
        self.requests.append(request)
        line: Any = self._script if callable(self._script) else next(self._script, None)
        if line is None:
            raise ModelFailure(f"The script has no line for request {len(self.requests)}.")
        line = line(request) if callable(line) else line
        line = await line if inspect.isawaitable(line) else line
        if isinstance(line, BaseException):
            raise line
        reply = line if isinstance(line, Reply) else self._reply(line if isinstance(line, list) else [line])
        if emit:
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                emit(TextDelta(word))
            emit_rest(emit, "", "", reply.calls)
        return reply

    def _reply(self, parts: list[str | ToolCall]) -> Reply:
        if wrong := [part for part in parts if not isinstance(part, str | ToolCall)]:
            raise UsageError(
                f"A script says text or makes a call(...), not {wrong[0]!r:.80}. Give a typed answer as JSON."
            )
        text = "\n".join(part for part in parts if isinstance(part, str))
        return Reply(text, tuple(part for part in parts if isinstance(part, ToolCall)), model=self.name)

    def __repr__(self) -> str:
        return f"<ScriptedModel {self.name!r} after {len(self.requests)} requests>"


def assert_replays(agent: Agent[Any], exported: exports.Source) -> None:
    """Play an exported run, given as its file or its data, against today's agent.

    Raises `Diverged` at the first difference in the path, a prompt, a tool's schema or the need for approval. The
    stored replies, results and notes stand in for the model, the tools and the user's states; no store is opened.
    """
    runs = exports.read(exported)
    try:
        bridge.call(verifying.compare(agent._kit, runs, runs[0].head.id))
    except Diverged as error:
        __tracebackhide__ = True  # pytest then shows the test and the difference, and no frame of ours.
        raise Diverged(str(error), error.seq) from None
