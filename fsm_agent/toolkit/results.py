"""Turning whatever a tool returned or raised into text."""

import json
from contextlib import suppress
from typing import Any

import attrs

from fsm_agent.errors import ToolError
from fsm_agent.machine.messages import Image, valid_text
from fsm_agent.machine.reading import excerpt

MAX_RESULT_CHARS = 50_000_000


def render(value: Any) -> tuple[str, tuple[Image, ...]]:
    """A result's text and images. It never raises: the call has finished, whatever it returned."""
    parts = value if isinstance(value, list | tuple) and any(isinstance(part, Image) for part in value) else [value]
    text = "\n".join(_text(part) for part in parts if not isinstance(part, Image))
    images = tuple(part for part in parts if isinstance(part, Image))
    return valid_text(excerpt(text, MAX_RESULT_CHARS)), images


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    if value is None:
        return "None"
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    from pydantic_core import to_jsonable_python

    with suppress(Exception):
        plain = to_jsonable_python(_named(value), fallback=_stand_in)
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return _printed(value)


def _stand_in(value: Any) -> Any:
    if attrs.has(type(value)):
        # A field kept out of the repr is often a secret.
        return attrs.asdict(value, recurse=False, filter=lambda field, _: bool(field.repr))
    return dict(value) if hasattr(value, "keys") else _printed(value)


def _named(value: Any) -> Any:
    """JSON would make a bare list of a named tuple."""
    if type(value) is list:
        return [_named(each) for each in value]
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value


def _printed(value: Any) -> str:
    with suppress(Exception):
        return str(value)
    return f"<{type(value).__name__} that cannot be shown>"


def explain(error: BaseException) -> str:
    """An exception in words for the model."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(explain, error.exceptions))
    message = _printed(error)
    if not (isinstance(error, ToolError) and message):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return valid_text(excerpt(message, MAX_RESULT_CHARS))
