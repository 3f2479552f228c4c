"""One HTTP exchange through a provider's SDK, with raw JSON both ways."""

import asyncio
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsm_agent.models.base import ModelFailure
from fsm_agent.models.clients import shared_client
from fsm_agent.models.endpoint import Endpoint, Route
from fsm_agent.models.failures import ProviderError, raise_if_error, without_markup, worded

if TYPE_CHECKING:
    import httpx2

DEFAULT_TIMEOUT = 600.0
CONNECT_TIMEOUT = 10.0
LINGER = 0.25
"""Seconds to wait for a finished stream's last bytes, without which its connection cannot be used again."""
DONE = {"type": "[DONE]"}
"""The event that stands for the line `data: [DONE]`."""


async def post(endpoint: Endpoint, route: Route, body: bytes, timeout: float | None, stream: bool) -> "httpx2.Response":
    client, headers, payload = endpoint.client, route.headers, dict[str, Any](content=body)
    if client is None:
        shared = await shared_client(endpoint.provider)
        client, timeout = shared.client, timeout or DEFAULT_TIMEOUT
        headers = (shared.no_key if route.trusted else shared.no_environment) | headers
    elif type(client).__name__ != endpoint.provider.client_class:
        payload = {"body": json.loads(body)}  # The clients for Azure, Bedrock and Vertex find their URL in the body.
    import httpx2

    # The SDKs make a deep copy of each default that is left to them.
    options: dict[str, Any] = {"headers": headers, "max_retries": 0, "params": {}, **endpoint.provider.options}
    if timeout:
        options["timeout"] = httpx2.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT), pool=None)
    try:
        response: httpx2.Response = await client.post(
            route.url, cast_to=httpx2.Response, options=options, stream=stream, **payload
        )
    except Exception as error:
        if (refused := getattr(error, "response", None)) is not None:
            raise ProviderError(refused.text, refused.status_code, refused.headers) from None
        raise _broken(route, "could not be reached", error) from None
    return response


def is_stream(response: "httpx2.Response") -> bool:
    """False if the server ignored the wish for a stream, or a proxy answered for it."""
    kind = response.headers.get("content-type", "")
    return "json" not in kind and "html" not in kind


async def read_body(route: Route, response: "httpx2.Response") -> Any:
    try:
        content = await response.aread()
    except Exception as error:
        raise _broken(route, "broke its reply off", error) from None
    try:
        body = json.loads(content)
    except ValueError:
        raise ProviderError(f"the reply is not JSON. Is base_url right? {without_markup(response.text)}") from None
    raise_if_error(body)
    return body


async def read_events(route: Route, response: "httpx2.Response", take: Callable[[Any], bool]) -> None:
    """Give each event to `take`, which returns whether it was the last."""
    import httpx2

    response.headers["content-type"] = "text/event-stream"  # Not every server says so, and the parser insists.
    events, finished = aiter(httpx2.EventSource(response, max_event_size=None)), False
    while not finished:
        try:
            event = await anext(events, None)
        except Exception as error:
            raise _broken(route, "broke its reply off", error) from None
        if event is None:
            return
        if event.event == "error":
            raise ProviderError(event.data)
        if data := event.data.strip():
            body = DONE if data == "[DONE]" else json.loads(data)
            raise_if_error(body)
            finished = take(body)
    try:
        async with asyncio.timeout(LINGER):
            async for _ in events:
                pass
    except Exception:
        return  # The reply is whole, and only the connection is lost.


def _broken(route: Route, what: str, error: BaseException) -> ModelFailure:
    cause = error.__cause__ or error
    if any(isinstance(each, TimeoutError) for each in (cause, cause.__cause__)):
        return ModelFailure(worded(route, "timed out."), transient=True)
    # A request that could not even be built, as with a bad header, will fail the same way again.
    lasting = isinstance(error, TypeError | ValueError)
    return ModelFailure(worded(route, f"{what}: {str(cause) or type(cause).__name__}"), transient=not lasting)
