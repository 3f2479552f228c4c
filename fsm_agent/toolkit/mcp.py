"""An MCP server's tools, as tools of an agent."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from fsm_agent.errors import AgentError, UsageError
from fsm_agent.machine.messages import Image
from fsm_agent.options import check_seconds
from fsm_agent.toolkit.mcp_results import read_result
from fsm_agent.toolkit.mcp_session import NotSent, Session
from fsm_agent.toolkit.mcp_transports import Address, Command
from fsm_agent.toolkit.tool import Approval, Tool, tool

if TYPE_CHECKING:
    import mcp_types

Predicate = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]
Names = bool | frozenset[str]
"""All the tools, none, or those named."""


class MCP:
    """The tools of an MCP server. Put it in an agent's `tools`; it connects when a run first needs it.

    Tools are named in the options as the server names them, without `prefix`.

    Args:
        command_or_url: A command as a list of words, or the URL of a streamable HTTP server.
        env: Variables for the command, which inherits only a few such as PATH and HOME.
        cwd: The folder in which the command runs.
        headers: Sent with each HTTP request.
        timeout: Seconds that one call may take.
        connect_timeout: Seconds that the server may take to start and list its tools.
        prefix: Put before each tool's name, to keep two servers apart.
        only: The tools to offer. Default: all.
        approval: True, names, or a predicate of the tool's name and arguments: a person decides before the call.
        idempotent: True or names: the tools that are safe to repeat.
        trust_annotations: Also believe the server when it says that a tool is read-only or idempotent.
        label: The server's name in diagrams and errors. Default: the program, or the URL's host.
    """

    def __init__(
        self,
        command_or_url: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 300,
        connect_timeout: float = 60,
        prefix: str = "",
        only: Collection[str] | None = None,
        approval: bool | Collection[str] | Predicate = False,
        idempotent: bool | Collection[str] = False,
        trust_annotations: bool = False,
        label: str | None = None,
    ) -> None:
        server = (
            Address(command_or_url, headers) if isinstance(command_or_url, str) else Command(command_or_url, env, cwd)
        )
        if (env or cwd) if isinstance(server, Address) else headers:
            raise UsageError("env and cwd go with an MCP command, and headers with a URL.")
        check_seconds("connect_timeout", connect_timeout)
        if timeout is not None:
            check_seconds("timeout", timeout)
        self._label = label or server.label
        self._connection = _Connection(partial(Session, server, self._label, connect_timeout))
        self._timeout = timeout
        self._prefix = prefix
        self._only = _names("only", True if only is None else only)
        self._predicate = approval if callable(approval) else None
        self._approval = False if callable(approval) else _names("approval", approval)
        self._idempotent = _names("idempotent", idempotent)
        self._trust_annotations = trust_annotations
        self._lock = threading.Lock()
        self._listed: list[mcp_types.Tool] | None = None
        self._tools: tuple[Tool, ...] = ()

    @property
    def label(self) -> str:
        return self._label

    async def load_tools(self) -> Sequence[Tool]:
        """Connect, unless connected, and return the server's tools."""
        listed = (await self._connection.session()).tools
        with self._lock:
            if listed != self._listed:
                self._check_names({each.name for each in listed})
                self._tools = tuple(self._tool(each) for each in listed if _among(each.name, self._only))
                self._listed = listed
            return self._tools

    def close(self) -> None:
        """End the connection and the server's processes. A later run connects again."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<MCP {self.label}>"

    def _check_names(self, offered: set[str]) -> None:
        """A misspelt name in `approval` would let the tool run unasked."""
        for option, names in {"only": self._only, "approval": self._approval, "idempotent": self._idempotent}.items():
            if not isinstance(names, bool) and names - offered:
                raise UsageError(
                    f"{option} names {', '.join(sorted(names - offered))}, which the MCP server {self.label!r} "
                    f"does not have. It has: {', '.join(sorted(offered))}."
                )

    def _tool(self, listed: "mcp_types.Tool") -> Tool:
        # The function holds the connection and not this object: a cycle would put off closing it.
        connection, name, hints = self._connection, listed.name, listed.annotations

        async def call(**arguments: Any) -> str | list[str | Image]:
            return read_result(await connection.call(name, arguments))

        claimed = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        approval: Approval = partial(self._predicate, name) if self._predicate else _among(name, self._approval)
        try:
            return tool(
                call,
                name=self._prefix + name,
                description=listed.description or listed.title or "",
                parameters=listed.input_schema,
                idempotent=_among(name, self._idempotent) or (self._trust_annotations and claimed),
                timeout=self._timeout,
                approval=approval,
            )
        except UsageError as error:
            raise UsageError(
                f"The MCP server {self.label!r} has a tool that cannot be used; leave it out with only=. {error}"
            ) from None


class _Connection:
    """The current session, replaced when it has ended, and stopped when no tool or server object refers to it."""

    def __init__(self, connect: Callable[[], Session]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._session: Session | None = None

    async def session(self) -> Session:
        with self._lock:
            if self._session is None or not self._session.usable:
                if self._session:
                    self._finalizer.detach()
                self._session = self._connect()
                self._finalizer: weakref.finalize[[], _Connection] = weakref.finalize(self, self._session.stop)
            session = self._session
        await session.connected()
        return session

    async def call(self, name: str, arguments: dict[str, Any]) -> "mcp_types.CallToolResult":
        try:
            return await self._attempt(name, arguments)
        except NotSent:
            return await self._attempt(name, arguments)

    async def _attempt(self, name: str, arguments: dict[str, Any]) -> "mcp_types.CallToolResult":
        try:
            session = await self.session()
        except AgentError as error:
            raise ConnectionError(f"The call was not made. {error}") from None
        return await session.call(name, arguments)

    def close(self) -> None:
        if self._session:
            self._session.close()


def _names(option: str, value: bool | Collection[str]) -> Names:
    if isinstance(value, bool):
        return value
    if not (isinstance(value, Collection) and all(isinstance(name, str) for name in value)):
        raise UsageError(f"{option} of an MCP server must be a list of tool names, not {value!r}.")
    return frozenset([value] if isinstance(value, str) else value)


def _among(name: str, names: Names) -> bool:
    return names if isinstance(names, bool) else name in names
