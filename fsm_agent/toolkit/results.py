"""Turning whatever a tool returned or raised into text."""

import dataclasses
import json
from contextlib import suppress
from typing import Any

import attrs

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.machine.messages import Image, to_json, valid_text
from fsm_agent.machine.reading import excerpt, read_json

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
    from pydantic_core import to_jsonable_python

    with suppress(Exception):
        plain = to_jsonable_python(_opened(value), fallback=_stand_in)
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return _printed(value)


def _stand_in(value: Any) -> Any:
    if attrs.has(type(value)):
        return _opened(value)
    return dict(value) if hasattr(value, "keys") else _printed(value)


def _opened(value: Any) -> Any:
    """pydantic would drop a named tuple's names, refuse bytes that are no text, and show a field that is kept out of
    the repr, which is often a secret."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    elif attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False, filter=lambda field, _: bool(field.repr))
    if isinstance(value, dict):
        return {key: _opened(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_opened(each) for each in value]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else value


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


def as_json(value: Any, what: str) -> Any:
    from pydantic_core import to_jsonable_python

    try:
        return valid_text(value) if isinstance(value, str) else read_json(to_json(to_jsonable_python(value)))
    except ValueError as error:
        raise UsageError(f"{what} cannot be stored as JSON: {error}") from error
