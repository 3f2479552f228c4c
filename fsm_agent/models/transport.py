"""One HTTP exchange through a provider's SDK, with raw JSON both ways."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from fsm_agent.models.base import ModelFailure
from fsm_agent.models.clients import shared_client
from fsm_agent.models.endpoint import Endpoint, Route
from fsm_agent.models.failures import ProviderError, raise_if_error, without_markup, worded

if TYPE_CHECKING:
    import httpx2

DEFAULT_TIMEOUT = 600.0
LINGER = 0.25
"""Seconds to wait for a finished stream's last bytes, without which its connection cannot be used again."""
DONE = {"type": "[DONE]"}
"""The event that stands for the line `data: [DONE]`."""

# The SDKs make a deep copy of each default that is left to them, and a key that they do not send.
_OPTIONS = {"max_retries": 0, "params": {}, "post_parser": lambda response: response, "idempotency_key": ""}

Take = Callable[[Any], bool]


async def post(endpoint: Endpoint, route: Route, body: bytes, timeout: float | None, stream: bool) -> "httpx2.Response":
    client, headers, payload = endpoint.client, route.headers, dict[str, Any](content=body)
    if client is None:
        shared = await shared_client(endpoint.provider)
        client, timeout = shared.client, timeout or DEFAULT_TIMEOUT
        headers = (shared.no_key if route.trusted else shared.no_environment) | headers
    elif type(client).__name__ != endpoint.provider.client_class:
        payload = {"body": json.loads(body)}  # The clients for Azure, Bedrock and Vertex find their URL in the body.
    import httpx2

    options: dict[str, Any] = {"headers": headers, **_OPTIONS, **endpoint.provider.options}
    if timeout:
        options["timeout"] = timeout
    send: Any = partial(asyncio.to_thread, client.post) if endpoint.blocking else client.post
    try:
        response: httpx2.Response = await send(
            route.url, cast_to=httpx2.Response, options=options, stream=stream, **payload
        )
    except Exception as error:
        if (refused := getattr(error, "response", None)) is not None:
            raise ProviderError(refused.text, refused.status_code, refused.headers) from None
        raise _broken(route, "could not be reached", error) from None
    return response


async def read(endpoint: Endpoint, route: Route, response: "httpx2.Response", take: Take | None) -> Any:
    """The response's JSON, or None if it came as events. Each goes to `take`, which returns whether it was the last."""
    if take is None:
        return _parsed(response.content)
    try:
        return await _read_stream(route, response, endpoint.blocking, take)
    finally:
        if endpoint.blocking:
            response.close()
        else:
            await response.aclose()


def _parsed(content: bytes) -> Any:
    try:
        body = json.loads(content)
    except ValueError:
        text = without_markup(content.decode(errors="replace"))
        raise ProviderError(f"the reply is not JSON. Is base_url right? {text}") from None
    raise_if_error(body)
    return body


async def _read_stream(route: Route, response: "httpx2.Response", blocking: bool, take: Take) -> Any:
    """The content type is not to be trusted, so a response is a stream if it holds an event."""
    import httpx2

    whole, streaming = bytearray(), False

    async def chunks() -> AsyncIterator[bytes]:
        try:
            async for chunk in _in_thread(response) if blocking else response.aiter_bytes():
                if not streaming:
                    whole.extend(chunk)
                yield chunk
        except Exception as error:
            raise _broken(route, "broke its reply off", error) from None
        yield b"\n\n"  # Not every server ends its last event.

    headers = {"content-type": "text/event-stream"}
    labelled = httpx2.Response(200, headers=headers, content=chunks(), request=response.request)
    events = aiter(httpx2.EventSource(labelled, max_event_size=None))
    async for event in events:
        if event.event == "error":
            raise ProviderError(event.data)
        if data := event.data.strip():
            streaming = True
            if take(_event(data)):
                break
    with suppress(TimeoutError, ModelFailure):  # The reply is whole, and only the connection is lost.
        async with asyncio.timeout(LINGER):
            async for _ in events:
                pass
    return _parsed(bytes(whole)) if not streaming and whole.strip() else None


def _event(data: str) -> Any:
    try:
        body = DONE if data == "[DONE]" else json.loads(data)
    except ValueError:
        raise ProviderError(f"the stream broke off, or sent something that is not JSON: {data}") from None
    raise_if_error(body)
    return body


async def _in_thread(response: "httpx2.Response") -> AsyncIterator[bytes]:
    chunks = response.iter_bytes()
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk


def _broken(route: Route, what: str, error: BaseException) -> ModelFailure:
    cause = error.__cause__ or error
    if any(isinstance(each, TimeoutError) for each in (cause, cause.__cause__)):
        return ModelFailure(worded(route, "timed out."), transient=True)
    # A request that could not even be built, as with a bad header, will fail the same way again.
    lasting = isinstance(error, TypeError | ValueError)
    return ModelFailure(worded(route, f"{what}: {str(cause) or type(cause).__name__}"), transient=not lasting)
