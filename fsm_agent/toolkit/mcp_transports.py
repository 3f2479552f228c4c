"""The two ways to reach an MCP server, and what of each is secret."""

import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, TextIO
from urllib.parse import unquote

from fsm_agent.errors import UsageError
from fsm_agent.options import http_url

if TYPE_CHECKING:
    from httpx2 import Response
    from mcp.client._transport import TransportStreams

GUARD = Path(__file__).with_name("mcp_guard.py")
MAX_EVENT_BYTES = 64_000_000
MIN_SECRET_CHARS = 4

http_statuses: ContextVar[list[int]] = ContextVar("http_statuses")
"""The statuses of the responses to the current task's requests. The SDK's errors leave them out."""


class Command:
    """A server that is started here and speaks on its standard input and output."""

    def __init__(
        self,
        words: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        if not (isinstance(words, Sequence) and words and all(isinstance(word, str | os.PathLike) for word in words)):
            raise UsageError('MCP takes an http(s) URL, or a command as a list of words: MCP(["python", "server.py"]).')
        self._words = [os.fspath(word) for word in words]
        if re.search(r"[\s=]|://", self._words[0]) and not shutil.which(self._words[0]):
            raise UsageError("The first word of the MCP command is no program. Give each word as an item of its own.")
        self._env = _strings("env", env)
        self._cwd = None if cwd is None else Path(cwd).expanduser().resolve()
        if self._cwd and not self._cwd.is_dir():
            raise UsageError(f"cwd of the MCP server is not a folder: {self._cwd}")
        self.label = Path(self._words[0]).name
        self.secrets = [*self._words[1:], *self._env.values()]

    @asynccontextmanager
    async def open(self, log: TextIO) -> AsyncIterator["TransportStreams"]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        # On Windows the SDK's job object does the guard's work.
        guard = [sys.executable, "-I", "-S", str(GUARD), str(os.getpid())] if os.name == "posix" else []
        program, *args = guard + self._words
        server = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
        async with stdio_client(server, errlog=log) as streams:
            yield streams


class Address:
    """A server that speaks streamable HTTP."""

    def __init__(self, url: str, headers: Mapping[str, str] | None) -> None:
        if not (parts := http_url(url)):
            raise UsageError(
                'A string for MCP must be an http(s) URL. A command is a list of words: MCP(["python", "server.py"]).'
            )
        self._url = url
        self._headers = _strings("headers", headers)
        if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?|", text) for pair in self._headers.items() for text in pair):
            raise UsageError("headers of the MCP server must be ASCII, with no line break and no space at either end.")
        # The path is left out too: some services put the key there.
        self.label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        hidden = [parts.username or "", parts.password or "", *parts.path.split("/"), *parts.query.split("&")]
        self.secrets = [*hidden, *map(unquote, hidden), *self._headers.values()]

    @asynccontextmanager
    async def open(self, log: TextIO) -> AsyncIterator["TransportStreams"]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        # No read limit: the call's own time-out governs, however long it is.
        timeout = httpx2.Timeout(30, read=None)
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=timeout, event_hooks={"response": [_note]}) as http,
            streamable_http_client(
                self._url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


async def _note(response: "Response") -> None:
    http_statuses.get([]).append(response.status_code)


def _strings(option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            raise UsageError(f"{option}[{name!r}] of the MCP server must be a string, not {type(value).__name__}.")
    return dict(values or {})


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, and the value alone of one such as `--token=value` or `Bearer value`."""
    forms = {form for secret in secrets for form in (secret, secret.partition("=")[2], secret.partition(" ")[2])}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= MIN_SECRET_CHARS:
            text = text.replace(form, "***")
    return text
