"""The SDK clients that all models share: one for each SDK on each event loop."""

import asyncio
import atexit
import gc
import importlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from attrs import define, field, frozen

from fsm_agent.errors import needs_extra

MAX_CONNECTIONS = 1_000


@frozen
class Provider:
    """A company whose SDK carries the requests. `name` is the SDK's package too."""

    name: str
    client_class: str
    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    options: dict[str, Any] = field(factory=dict)
    """What each request tells the SDK."""


OPENAI = Provider(
    "openai",
    "AsyncOpenAI",
    "https://api.openai.com/v1",
    "OPENAI_BASE_URL",
    ("OPENAI_API_KEY",),
    {"security": {"bearer_auth": True}},
)
ANTHROPIC = Provider(
    "anthropic",
    "AsyncAnthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)


class Shared(NamedTuple):
    """A client that belongs to no endpoint: each request brings its URL and its key."""

    client: Any
    no_key: dict[str, Any]
    """Request headers that take the client's placeholder key off."""
    no_environment: dict[str, Any]
    """Those that also take off whatever the SDK found in the environment."""


@define
class _Pool:
    clients: dict[str, Shared] = field(factory=dict)
    building: asyncio.Lock = field(factory=asyncio.Lock)
    keeper: AsyncIterator[None] | None = None

    async def close(self) -> None:
        while self.clients:
            await self.clients.popitem()[1].client.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def shared_client(provider: Provider) -> Shared:
    loop = asyncio.get_running_loop()
    if (pool := _pools.get(loop)) is None:
        pool = _pools[loop] = _Pool()
        pool.keeper = _close_with_loop(loop, pool)
        await anext(pool.keeper)
        await _close_orphans()
    if provider.name not in pool.clients:
        async with pool.building:
            if provider.name not in pool.clients:
                pool.clients[provider.name] = await asyncio.to_thread(_build, provider)
    return pool.clients[provider.name]


async def _close_with_loop(loop: asyncio.AbstractEventLoop, pool: _Pool) -> AsyncIterator[None]:
    """A loop has no hook for its end, but it does close the async generators that it started."""
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await pool.close()


async def _close_orphans() -> None:
    """Close the clients of loops that were closed without `shutdown_asyncgens`."""
    for loop in list(_pools):
        if loop.is_closed() and (pool := _pools.pop(loop, None)):
            await pool.close()


def _build(provider: Provider) -> Shared:
    loaded = provider.name in sys.modules
    with needs_extra(provider.name, f"A model of {provider.name}"):
        sdk = importlib.import_module(provider.name)
    from fsm_agent.models.carrier import Carrier

    if not loaded:
        gc.collect()  # So large an import leaves a full collection due, which would stall all runs at some later step.
    # A quarter of the open files leaves room for the other SDK, the store and the tools.
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    client = getattr(sdk, provider.client_class)(
        api_key="unused",  # Any key stops the SDK from looking for credentials of its own.
        base_url=provider.url,
        max_retries=0,
        http_client=Carrier(min(files // 4, MAX_CONNECTIONS) if files > 0 else MAX_CONNECTIONS),
    )
    no_key = {"authorization": sdk.omit}
    found = [name.lower() for name in client.default_headers if name != "anthropic-version"]
    bare = dict.fromkeys([*found, "x-stainless-retry-count", "x-stainless-read-timeout"], sdk.omit)
    plain = {"accept": "application/json", "content-type": "application/json", "user-agent": client.user_agent}
    return Shared(client, no_key, {**bare, **plain, **no_key})


def _abandon() -> None:
    """Leave open sockets to the operating system.

    Their finalisers must never run: they would print warnings, and in a forked child they would take the parent's
    sockets off the selector that both share.
    """
    if _pools:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(_pools)))
        _pools.clear()


atexit.register(_abandon)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
