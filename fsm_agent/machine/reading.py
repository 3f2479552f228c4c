"""Reading what a model wrote: a call's arguments and a reply's answer."""

import json
import math
import re
from typing import Any

from fsm_agent.machine.messages import to_json

MAX_NESTING = 100
READ_TOOL = "read_stored_result"

_FENCE = re.compile(r"```[\w-]*+(.*)```", re.DOTALL)
_CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_FINAL_LINE = re.compile(r"^[ \t>#*_]{0,12}final[ _]answer[*_ ]{0,4}:(?:[*_]{1,3}(?=\s|$))?", re.I | re.MULTILINE)
_FINAL_INLINE = re.compile(r"(?<![\"'`“‘])\*{0,3}FINAL ANSWER\*{0,3}:(?:\*{1,3}(?=\s|$))?")
_ANSWER_LINE = re.compile(r"^[ \t#*_]{0,12}answer[*_]{0,3}:(?:[*_]{1,3}(?=\s|$))?", re.I | re.MULTILINE)
_THOUGHT = re.compile(r"[#*_ ]{0,12}thought(?: \d+)?[*_]{0,3}:(?:[*_]{1,3}(?=\s|$))?", re.I)


class BadArguments(ValueError):
    """A call cannot run as written. The message is for the model."""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


# Not strict: models put real line breaks inside strings, and that has one reading.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)


def read_json(text: str) -> Any:
    """Parse one JSON value, with or without a code fence. Nothing is repaired; raises `ValueError`."""
    text = text.strip()
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1]
    try:
        value = _DECODER.decode(text)
        shallow = text.count("[") + text.count("{") <= MAX_NESTING or _depth(value) <= MAX_NESTING
    except RecursionError:
        shallow = False
    if not shallow:
        raise ValueError(f"nested deeper than {MAX_NESTING} levels")
    return value


def read_typed(answer: str) -> Any:
    """The JSON of a typed answer, which may stand in the one code block among other words."""
    parts = answer.split("```")
    return read_json(f"```{parts[1]}```" if len(parts) == 3 and answer[:1] not in '{["' else answer)


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def read_arguments(text: str) -> dict[str, Any]:
    """The JSON object in a call's arguments, whatever it is wrapped in. Raises `BadArguments`."""
    value: Any = text
    try:
        while isinstance(value, str):
            value = read_json(value) if value.strip() else None
    except ValueError as error:
        raise BadArguments(f"the arguments are not one valid JSON object ({error})") from None
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise BadArguments(f"the arguments must be a JSON object, not a {type(value).__name__}")
    return value


def signature(tool: str, arguments: Any) -> str:
    """Equal for two calls that mean the same: key order, spacing and 5 against 5.0 do not count."""
    return f"{tool} {to_json(_whole_numbers(arguments), sort_keys=True)}"


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def split_answer(text: str) -> tuple[str, str]:
    """Part a reply's text into its thought and its answer. Either may be empty."""
    text = text.strip()
    if text[:1] in ("{", "[") and text[-1:] in ("}", "]") and not _FINAL_LINE.search(text):
        return "", text  # A label inside JSON is data.
    label = _THOUGHT.match(text)
    start = label.end() if label else 0
    prose = _CODE_BLOCK.sub(lambda block: "`" * len(block[0]), text)
    marker = _FINAL_LINE.search(prose) or _FINAL_INLINE.search(prose) or (label and _ANSWER_LINE.search(prose))
    if marker:
        return text[start : marker.start()].strip(), text[marker.end() :].strip()
    return (text[start:].strip(), "") if label else ("", text)


def as_thought(text: str) -> str:
    """All of a reply's text, less a leading "Thought:"."""
    text = text.strip()
    label = _THOUGHT.match(text)
    return text[label.end() :].strip() if label else text


def excerpt(text: str, limit: int, result_id: int = 0) -> str:
    """The start and the end of a text of more than `limit` characters, with the gap marked."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    head = limit - tail
    way = f" Call {READ_TOOL} with result_id={result_id} and offset={head} to read them." if result_id else ""
    gap = f"\n[Excerpt: {len(text) - limit} of {len(text)} characters are omitted here.{way}]\n"
    return text[:head] + gap + text[len(text) - tail :]
