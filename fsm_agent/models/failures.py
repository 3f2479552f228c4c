"""What a provider's error means for the run: try again, compact, or stop."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fsm_agent.machine.messages import to_json, valid_text
from fsm_agent.models.base import ModelFailure
from fsm_agent.models.endpoint import Route

MAX_ERROR_CHARS = 1_000

_OVERFLOW = re.compile(
    r"context[_ ](length|window|size)[_ ](has been )?exceeded|maximum (context|prompt) length"
    r"|exceed\w*[_ ][\w' ]{0,30}context|(prompt|input)[_ ](is )?too[_ ]long|reduce the length of the messages"
    r"|input token count.{0,30} exceeds|too large for model|longer than the (maximum )?model"
    r"|context (window|length) (exceeds|of only)|greater than the context|exceeded model token limit"
    r"|prompt exceeds max|`max_new_tokens` must be <=|too many (input )?tokens:",
    re.I,
)
_LASTING = re.compile(
    r"invalid|authentication|permission|not_found|billing|policy|content_filter|image|residency", re.I
)
_SPENT = re.compile(r"insufficient_quota|spend_limit_reached")
_MARKUP = re.compile(r"<(script|style)\b.*?(</\1>|\Z)|<[^<>]*>", re.I | re.DOTALL)


class ProviderError(Exception):
    """The server sent an error, or something that is no reply. `body` is its text or its parsed JSON."""

    def __init__(self, body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        self.body, self.status, self.headers = body, status, headers or {}

    def explained(self, route: Route) -> ModelFailure:
        error = _error_in(self.body)
        said = error.get("message") or error.get("detail") or error or "no message"
        message = said if isinstance(said, str) else to_json(said)
        if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
            message += f": {metadata['raw']}"  # OpenRouter keeps the words of the provider behind it here.
        kind = " ".join(str(error.get(name)) for name in ("type", "code", "details"))
        status = self.status if self.status >= 300 else _status_in(error)
        overflow = status == 413 or (status != 429 and bool(_OVERFLOW.search(f"{kind} {message}")))
        transient = not overflow and self._transient(status, kind)
        if status == 401 and not route.trusted and not any(route.secrets):
            message += (
                " (No key was sent: pass api_key, or for the command set $FSM_AGENT_API_KEY."
                " A provider's key in the environment is not sent to a base_url.)"
            )
        elif status == 404 and not route.trusted:
            message += f" (The request went to {urlsplit(route.url).path}.)"
        heading = f"answered {self.status}" if self.status >= 300 else "failed"
        return ModelFailure(
            worded(route, f"{heading}: {message}"),
            transient=transient,
            overflow=overflow,
            retry_after=_retry_after(self.headers) if transient else None,
        )

    def _transient(self, status: int | None, kind: str) -> bool:
        if (advice := self.headers.get("x-should-retry")) in ("true", "false"):
            return advice == "true"
        if _SPENT.search(kind):
            return False
        if "tool_use_failed" in kind:  # Groq refused the model's own call, and the next may be right.
            return True
        if status is None:
            return not _LASTING.search(kind)
        return status in (408, 409, 429) or status >= 500


def raise_if_error(body: Any) -> None:
    """Any reply or event can hold an error, whatever the status was."""
    if body.get("error") or "error" in (body.get("type"), body.get("object")):
        raise ProviderError(body)


def worded(route: Route, what: str) -> str:
    """One line, with no secret in it."""
    return valid_text(" ".join(route.redact(f"{route.host} {what}").split())[:MAX_ERROR_CHARS])


def without_markup(text: str) -> str:
    import html

    return html.unescape(_MARKUP.sub(" ", text)) if text.lstrip().startswith("<") else text


def _error_in(body: Any) -> dict[str, Any]:
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if isinstance(body, dict):
        return body
    return {"message": without_markup(str(body)).strip()} if body else {}


def _status_in(error: dict[str, Any]) -> int | None:
    codes = (str(error.get(name)) for name in ("status_code", "status", "code"))
    return next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    from email.utils import mktime_tz, parsedate_tz  # Slow to import, and seldom needed.

    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return None
