"""One connection to an MCP server, from its start to its end, on a thread of its own.

The SDK's client must be opened and closed by one task, while runs come and go on any event loop.
"""

import asyncio
import atexit
import math
import os
import tempfile
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

from fsm_agent.errors import AgentError, MissingExtra, OutcomeUnknown, ToolError, needs_extra
from fsm_agent.toolkit.mcp_transports import Address, Command, http_statuses, redacted

if TYPE_CHECKING:
    import mcp_types
    from mcp import Client
    from mcp.client._transport import TransportStreams

CLOSE_SECONDS = 15
MAX_TOOLS = 10_000
LOG_BYTES = 20_000
LOG_CHARS = 400

_running: set["Session"] = set()


class NotSent(ConnectionError):
    """The server never took the call, so it is safe to send on a new connection."""


class Session:
    """Starts connecting when it is made. Every method may be used from any thread."""

    def __init__(self, server: Command | Address, label: str, connect_timeout: float) -> None:
        self.tools: list[mcp_types.Tool] = []
        self._server = server
        self._name = f"The MCP server {label!r}"
        self._connect_timeout = connect_timeout
        self._ready: Future[tuple[Client, asyncio.AbstractEventLoop]] = Future()
        # Once running it cannot be cancelled, so a caller that gives up does not fail the others.
        self._ready.set_running_or_notify_cancel()
        self._stop: Future[None] = Future()
        self._submitting = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="fsm-agent-mcp", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def usable(self) -> bool:
        return self._thread.is_alive() and not self._stop.done()

    async def connected(self) -> None:
        await asyncio.wrap_future(self._ready)

    async def call(self, name: str, arguments: dict[str, Any]) -> "mcp_types.CallToolResult":
        client, loop = await asyncio.wrap_future(self._ready)
        with self._submitting:
            if not self.usable:
                raise NotSent(f"{self._name} has closed the connection. The call was not made.")
            call = asyncio.run_coroutine_threadsafe(self._call(client, name, arguments), loop)
        return await asyncio.wrap_future(call)

    def stop(self) -> None:
        """Begin to close. It does not wait, so the garbage collector may call it on any thread."""
        self._stop.cancel()

    def close(self) -> None:
        self.stop()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        statuses: list[int] = []
        http_statuses.set(statuses)
        failure: Exception = AgentError(f"{self._name} was closed while it was starting.")
        log = None
        try:
            with needs_extra("mcp", "MCP"):
                import mcp  # noqa: F401
            log = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
            asyncio.run(self._own(log))
        except MissingExtra as error:
            failure = error
        except Exception as error:
            failure = AgentError(f"{self._name} could not start: {self._reason(error, statuses)}{self._tail(log)}")
        finally:
            self.stop()
            if log:
                log.close()
            _running.discard(self)
            if not self._ready.done():
                self._ready.set_exception(failure)

    async def _own(self, log: TextIO) -> None:
        import anyio
        from mcp import Client

        try:
            with anyio.move_on_after(self._connect_timeout) as scope:
                asyncio.wrap_future(self._stop).add_done_callback(lambda _: scope.cancel())
                # A result is not checked against its schema: a call that finished must not be reported as failed.
                async with Client(self._watched(log), cache=None, validate_tool_results=False) as client:
                    self.tools = await _list_tools(client)
                    scope.deadline = math.inf
                    self._ready.set_result((client, asyncio.get_running_loop()))
                    await anyio.sleep_forever()
            if not self._stop.done():
                raise TimeoutError(f"no answer within connect_timeout, {self._connect_timeout:g} seconds")
        finally:
            with self._submitting:
                self.stop()
            # A call that was submitted at the last moment becomes a task on the next pass, and fails on the one after.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    @asynccontextmanager
    async def _watched(self, log: TextIO) -> AsyncIterator["TransportStreams"]:
        """The SDK reports a server's death only to the next call, which then cannot tell whether it was made."""
        import anyio

        async with self._server.open(log) as (incoming, outgoing), anyio.create_task_group() as group:
            sender, receiver = anyio.create_memory_object_stream[Any]()

            async def relay() -> None:
                with sender, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    async for message in incoming:
                        await sender.send(message)
                if self._ready.done():
                    self.stop()

            group.start_soon(relay)
            with receiver:
                yield receiver, outgoing
            group.cancel_scope.cancel()

    async def _call(self, client: "Client", name: str, arguments: dict[str, Any]) -> "mcp_types.CallToolResult":
        statuses: list[int] = []
        http_statuses.set(statuses)
        try:
            return await client.call_tool(name, arguments)
        except asyncio.CancelledError:
            if self.usable:
                raise
            raise OutcomeUnknown(f"{self._name} was closed during the call.") from None
        except Exception as error:
            raise self._failure(error, statuses) from None

    def _failure(self, error: Exception, statuses: list[int]) -> Exception:
        """Tell a call that was never made from one that was refused, and both from one that may have run."""
        import httpx2
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
        from mcp_types import CONNECTION_CLOSED, PARSE_ERROR

        reason = self._reason(error, statuses)
        unreachable = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout) and not statuses
        if unreachable or isinstance(error, SessionNotFoundError):
            self.stop()
            return NotSent(f"{self._name} did not take the call: {reason}")
        lost = isinstance(error, ConnectionClosedError) or any(status >= 500 or status == 202 for status in statuses)
        if isinstance(error, MCPError) and error.code not in (CONNECTION_CLOSED, PARSE_ERROR) and not lost:
            return ToolError(f"{self._name} answered with an error: {reason}")
        return OutcomeUnknown(f"{self._name} gave no result for the call: {reason}")

    def _reason(self, error: BaseException, statuses: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 300 else ""
        return f"{redacted(str(error) or type(error).__name__, self._server.secrets).rstrip('.')}{status}."

    def _tail(self, log: TextIO | None) -> str:
        if log is None:
            return ""
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        words = " ".join(redacted(log.read(), self._server.secrets).split())
        return words and f" Its last output: {words[-LOG_CHARS:]}"


async def _list_tools(client: "Client") -> list["mcp_types.Tool"]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"it lists more than {MAX_TOOLS:,} tools")
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


@atexit.register
def _close_all() -> None:
    sessions = list(_running)
    for session in sessions:
        session.stop()
    for session in sessions:
        session.close()
