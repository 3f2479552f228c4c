"""What the models behind an HTTP API have in common: the request's assembly and the reply's way back."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from attrs import define, evolve, field

from fsm_agent.errors import UsageError
from fsm_agent.machine.facts import Reply
from fsm_agent.machine.messages import Message, to_json
from fsm_agent.models import transport
from fsm_agent.models.base import Emit, ModelFailure, Request, emit_rest
from fsm_agent.models.clients import Provider
from fsm_agent.models.encoding import Tools, once_for, portable
from fsm_agent.models.endpoint import Endpoint, Route
from fsm_agent.models.failures import ProviderError
from fsm_agent.options import check_seconds

REFUSED = "The model declined to answer."
GO_ON = Message("user", "Go on.")
_RESERVED = ("model", "messages", "input", "system", "instructions", "tools", "stream")
_NEED_TOOLS = ("tool_choice", "parallel_tool_calls")
_BAD_REASONING = re.compile(r"invalid `?signature|(invalid|corrupted) thought.signature|encrypted.content", re.I)
_BAD_IMAGE = re.compile(r"(?<![a-z])image", re.I)
_IMAGE_REFUSED = "\n[An image in this result could not be shown to you.]"


class Assembler(Protocol):
    """Builds from a stream's events the body that the API would have sent whole."""

    def take(self, event: Any) -> bool:
        """Add an event and emit what is new in it. Returns whether it was the last."""
        ...

    def body(self) -> dict[str, Any] | None:
        """None if the stream ended early."""
        ...


@define
class _History:
    """The first `count` messages of a run, encoded."""

    count: int = 0
    encoded: bytearray = field(factory=bytearray)
    opening: tuple[bytes, ...] = ()
    """The parts of the body that come before the messages."""
    opened_with: object = None


class RemoteModel(ABC):
    """A model behind an HTTP API.

    `settings` are fields of the request's body, such as `temperature`; None takes a default field off. `client` is
    a client of the provider's SDK, to use instead of the shared one. `timeout` is the longest silence in
    seconds.
    """

    prefix: ClassVar[str]
    provider: ClassVar[Provider]
    path: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    stream_defaults: ClassVar[Mapping[str, Any]] = {}
    no_calls: ClassVar[object] = "none"
    closing: ClassVar[bytes] = b"]}"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        timeout: float | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise UsageError(f"The model has no name. Write it as '{self.prefix}NAME'.")
        if timeout is not None:
            check_seconds("timeout", timeout)
        self._model = name.strip()
        self._endpoint = Endpoint(
            self.provider, None if base_url is None else str(base_url), api_key, headers or {}, client
        )
        self._settings = {**self.defaults, **_checked(settings or {})}
        self._timeout = timeout

    @property
    def name(self) -> str:
        return self.prefix + self._model

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        route = self._endpoint.route(self.path)
        history = request.memo.get((self, route.host))
        if history is None:
            history = request.memo[self, route.host] = _History()
        content = self._content(request, route, history, emit is not None)
        try:
            return await self._ask(request, route, content, emit)
        except ProviderError as error:
            failure = error.explained(route)
        if not (failure.fact.transient or failure.fact.overflow):
            said = str(failure).removeprefix(route.host)
            rest = _without_refused(request.messages, said)
            if rest and (mended := self._encode(rest, None, route).encode()) != history.encoded:
                history.encoded = bytearray(mended)
                raise ModelFailure(str(failure), transient=True, retry_after=0)
        raise failure

    async def _ask(self, request: Request, route: Route, content: bytes, emit: Emit | None) -> Reply:
        assembler = self._assembler(request, emit) if emit else None
        take = assembler.take if assembler else None
        response = await transport.post(self._endpoint, route, content, self._timeout, emit is not None)
        body = None
        try:
            whole = body = await transport.read(self._endpoint, route, response, take)
            if assembler and whole is None and (body := assembler.body()) is None:
                raise ProviderError("the stream ended before the reply did.")
            reply = self._read(body, request, route)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            seen = repr(error) if body is None else to_json(body)
            raise ProviderError(f"the reply is not one of {self.path}. Is base_url right? {seen}") from None
        if emit and whole is not None:
            emit_rest(emit, reply.reasoning, reply.text, reply.calls)
        return reply

    def _content(self, request: Request, route: Route, history: _History, stream: bool) -> bytes:
        if history.opened_with != (parts := (request.system, request.tools, request.allow_calls, stream)):
            fields = to_json(self._fields(request, stream))[:-1].encode()
            tools = once_for(request.tools, self._tools) if request.tools else b""
            history.opened_with, history.opening = parts, (fields, tools, self._opening(request.system).encode())
        messages, tail = request.messages, request.tail
        if len(messages) > history.count:
            after = messages[history.count - 1].role if history.count else None
            history.encoded += self._encode(messages[history.count :], after, route).encode()
            history.count = len(messages)
        last = messages[-1].role if messages else None
        if (tail[-1].role if tail else last) in ("assistant", None):
            tail = (*tail, GO_ON)  # Several APIs refuse a conversation that does not end on the user's side.
        ending = self._encode(tail, last, route).encode() if tail else b""
        return b"".join((*history.opening, history.encoded, ending, self.closing))

    def _fields(self, request: Request, stream: bool) -> dict[str, Any]:
        streaming = {"stream": True, **self.stream_defaults} if stream else {}
        fields = {"model": self._model, **streaming, **self._settings}
        if not request.tools:
            fields |= dict.fromkeys(_NEED_TOOLS)
        elif not request.allow_calls:
            fields["tool_choice"] = self.no_calls
        return {name: value for name, value in fields.items() if value is not None}

    def _owner(self, route: Route) -> str:
        """Signed reasoning is good only for the model that wrote it, on the server that signed it."""
        return f"{self.name}@{route.provider}"

    @classmethod
    def _tools(cls, tools: Tools) -> bytes:
        return f',"tools":{to_json(cls._declare(tuple(map(portable, tools))))}'.encode()

    @staticmethod
    @abstractmethod
    def _declare(tools: Tools) -> list[dict[str, Any]]:
        """The value of the field `tools`."""

    @abstractmethod
    def _opening(self, system: str) -> str:
        """The JSON from the comma after the other fields up to where the first message goes."""

    @abstractmethod
    def _encode(self, messages: Sequence[Message], after: str | None, route: Route) -> str:
        """The JSON that adds these messages to those before, the last of which had the role `after`."""

    @abstractmethod
    def _read(self, body: Any, request: Request, route: Route) -> Reply:
        """The reply in a response's body."""

    @abstractmethod
    def _assembler(self, request: Request, emit: Emit) -> Assembler: ...


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**settings}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"settings must map the request's fields to JSON values: {error}.") from None
    if taken := [name for name in _RESERVED if name in copy]:
        raise UsageError(f"settings cannot hold {taken[0]!r}: the agent fills that field in.")
    return copy


def _without_refused(messages: Sequence[Message], error: str) -> list[Message]:
    """The messages less the part that the error refuses, or none if the run cannot do without that part.

    Claude's thinking is signed with all that came before it, so a compaction or a new tool voids it. OpenAI's is
    sealed for one account. Either, or a tool's image that the model cannot take, would fail every later request.
    """
    if _BAD_IMAGE.search(error) and any(message.role == "tool" and message.images for message in messages):
        messages = [
            evolve(each, content=each.content + _IMAGE_REFUSED, images=())
            if each.role == "tool" and each.images
            else each
            for each in messages
        ]
    elif not _BAD_REASONING.search(error):
        return []
    return [evolve(message, opaque=None) for message in messages]
