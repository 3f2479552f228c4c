"""Where a model's requests go, and with which credentials."""

import base64
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from attrs import define, field, frozen

from fsm_agent.errors import UsageError
from fsm_agent.models.base import ModelFailure
from fsm_agent.models.clients import Provider
from fsm_agent.options import http_url

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|passw|sig", re.I)
_LONG_SECRET = 8


@frozen
class Route:
    """An endpoint, with what it left open filled in from the environment."""

    url: str = field(repr=False)
    host: str
    provider: str
    """The provider's name on its own host, else `host`."""
    headers: dict[str, str] = field(repr=False)
    trusted: bool
    """The provider's environment variables may go here."""
    secrets: tuple[str, ...] = field(repr=False)

    def redact(self, text: str) -> str:
        for secret in sorted(filter(None, self.secrets), key=len, reverse=True):
            # A placeholder key such as "x" must not eat the letters of other words.
            pattern = re.escape(secret) if len(secret) >= _LONG_SECRET else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "[redacted]", text)
        return text


@define(repr=False, eq=False)
class Endpoint:
    """What the user said about the server."""

    provider: Provider
    base_url: str | None
    api_key: str | None
    headers: Mapping[str, str]
    client: Any
    _last: tuple[object, Route] | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if self.base_url is not None:
            _split(self.base_url, "base_url")
        if not isinstance(self.api_key, str | None):
            raise UsageError(f"api_key must be a string, not {type(self.api_key).__name__}.")
        pairs = self.headers.items() if isinstance(self.headers, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and isinstance(value, str) for name, value in pairs):
            raise UsageError("headers must map names to strings.")
        if self.client is None:
            return
        if not (hasattr(self.client, "post") and made_by(self.client, self.provider)):
            wanted = f"{self.provider.name}.{self.provider.client_class}"
            raise UsageError(f"client must be a client such as {wanted}, not {type(self.client).__name__}.")
        if self.base_url is not None or self.api_key is not None:
            raise UsageError("A client has its own base_url and api_key. Set them there, or pass no client.")

    @property
    def blocking(self) -> bool:
        return self.client is not None and not inspect.iscoroutinefunction(self.client.post)

    def route(self, path: str) -> Route:
        """Read the environment now, so that a key which is set or mended later counts."""
        if self.client:
            return self._route(path)
        variables = (self.provider.url_variable, *self.provider.key_variables)
        situation = (path, *map(os.environ.get, variables))
        if (last := self._last) is None or last[0] != situation:
            last = self._last = situation, self._route(path)
        return last[1]

    def _route(self, path: str) -> Route:
        provider = self.provider
        given = str(self.client.base_url) if self.client else self.base_url
        parts = _split(given or os.environ.get(provider.url_variable) or provider.url, provider.url_variable)
        host, home = parts.hostname or "", urlsplit(provider.url).hostname
        at_home = parts.scheme == "https" and f".{host}".endswith(f".{home}")
        label, trusted = provider.name if at_home else host, at_home or given is None

        named = (*self.headers.items(), *(parse_qsl(parts.query) if parts.query else ()))
        secrets = [value.rpartition(" ")[2] for name, value in named if _SECRET_NAME.search(name)]
        secrets += [parts.password or "", unquote(parts.password or "")]
        if self.client:
            secrets += [getattr(self.client, name, None) or "" for name in ("api_key", "auth_token")]
            return Route(path, host, label, dict(self.headers), trusted, tuple(secrets))

        scheme, key = "Bearer", self.api_key
        if not key and parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            scheme, key = "Basic", base64.b64encode(login.encode()).decode()
        elif key is None and trusted:
            key = next(filter(None, map(os.environ.get, provider.key_variables)), None)
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ModelFailure("The API key has a character that no key has. Copy it again.")
        if at_home and not key and not any(map(_SECRET_NAME.search, self.headers)):
            raise ModelFailure(f"There is no API key. Set {provider.key_variables[0]}, or pass api_key.")
        # The SDKs merge headers by name, so each name must have one spelling.
        headers = {"authorization": f"{scheme} {key}"} if key else {}
        headers |= {name.lower(): value for name, value in self.headers.items()}
        # People write one base_url for all the APIs, with its /v1, or paste the whole address.
        root = parts.path.rstrip("/").removesuffix(path).removesuffix("/v1" if path.startswith("/v1/") else "")
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{root}{path}"
        return Route(f"{url}?{parts.query}" if parts.query else url, host, label, headers, trusted, (key, *secrets))


def made_by(client: object, provider: Provider) -> bool:
    return any(kind.__module__.partition(".")[0] == provider.name for kind in type(client).__mro__)


def _split(url: object, source: str) -> SplitResult:
    if parts := http_url(str(url).strip()):
        return parts
    # The URL is not quoted, as it may hold a password.
    raise UsageError(f"{source} must be an http:// or https:// URL, such as http://localhost:11434/v1.")
