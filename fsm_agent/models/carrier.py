"""The HTTP client that the SDKs are given: it hands their requests straight to aiohttp.

Their own aiohttp client passes each request through cookies, redirects and authentication flows first. That costs a
tenth of a step, would share cookies between servers, and would follow a redirect to another host with the key.
"""

import asyncio
import socket
import ssl
import threading
from collections.abc import AsyncIterator
from functools import cache
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from aiohttp.abc import AbstractStreamWriter

CONNECT_TIMEOUT = 10.0
JOINED_BYTES = 64_000

# The body arrives decoded, so these no longer describe it.
_ABOUT_THE_WIRE = (b"content-encoding", b"content-length", b"transfer-encoding")


class Carrier(httpx2.AsyncClient):
    """It belongs to the event loop that first sends through it."""

    def __init__(self, connections: int) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        self._connections = connections
        self._certificates: ssl.SSLContext | None = None
        self._session: aiohttp.ClientSession | None = None
        self._proxies = getproxies()
        self._proxy_of: dict[tuple[str, bytes], str | None] = {}

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        extensions = {"timeout": parts["timeout"], "content": parts["content"]}
        return httpx2.Request(method, url, headers=parts["headers"], stream=_NO_BODY, extensions=extensions)

    async def send(self, request: httpx2.Request, *, stream: bool = False, **unused: Any) -> httpx2.Response:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=self._connections, socket_factory=_socket)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        if self._certificates is None and request.url.scheme == "https":
            self._certificates = await asyncio.to_thread(_certificates)
        timeout = request.extensions["timeout"]
        answer = await self._session.request(
            request.method,
            str(request.url),
            data=_Content(request.extensions.pop("content")),
            headers=request.headers.multi_items(),
            allow_redirects=False,
            ssl=self._certificates or True,
            proxy=self._proxy(request.url) if self._proxies else None,
            timeout=_timeouts(timeout),
        )
        if answer.status == 200 and not stream:
            return _Whole(await answer.read(), request)
        headers = [header for header in answer.raw_headers if header[0].lower() not in _ABOUT_THE_WIRE]
        response = httpx2.Response(answer.status, headers=headers, stream=_Body(answer), request=request)
        if not stream:
            await response.aread()
        return response

    def _proxy(self, url: httpx2.URL) -> str | None:
        if (server := (url.scheme, url.netloc)) not in self._proxy_of:
            proxy = (
                None if proxy_bypass(url.netloc.decode()) else self._proxies.get(url.scheme, self._proxies.get("all"))
            )
            self._proxy_of[server] = proxy if proxy is None or "://" in proxy else f"http://{proxy}"
        return self._proxy_of[server]

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class _Content(aiohttp.BytesPayload):
    """aiohttp would join a long history to the headers, and that second copy makes each step fault in fresh memory."""

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        if (self.size or 0) > JOINED_BYTES:
            writer.send_headers()
        await super().write_with_length(writer, content_length)


class _Whole(httpx2.Response):
    """A good reply that aiohttp has read. Only its body is of use."""

    def __init__(self, body: bytes, request: httpx2.Request) -> None:
        super().__init__(200, stream=_NO_BODY, request=request)
        self._body, self.is_closed = body, True

    @property
    def content(self) -> bytes:
        return self._body


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._answer = answer

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._answer.content.iter_any()

    async def aclose(self) -> None:
        self._answer.release()


@cache
def _timeouts(silence: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=min(silence, CONNECT_TIMEOUT), sock_read=silence)


_NO_BODY = httpx2.ByteStream(b"")
_load_certificates = cache(httpx2.create_ssl_context)
_loading = threading.Lock()


def _certificates() -> ssl.SSLContext:
    """One context for all: aiohttp keeps connections apart by it."""
    with _loading:
        return _load_certificates()


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A model may think in silence for minutes, and routers drop a connection that is idle for that long."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)):
        made.setsockopt(socket.IPPROTO_TCP, idle, 60)
    return made
