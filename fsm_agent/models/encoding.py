"""The parts of a request that every API needs, each encoded once."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

from attrs import evolve, frozen

from fsm_agent.machine.messages import Message, to_json
from fsm_agent.machine.reading import BadArguments, read_arguments
from fsm_agent.machine.setup import ToolSpec

T = TypeVar("T")
Tools = tuple[ToolSpec, ...]

_BRANCHES = ("anyOf", "oneOf", "allOf")
_DATA = ("const", "default", "enum", "examples")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")


@frozen(eq=False)
class _Same:
    """A cache key that is the tuple itself, as comparing its schemas would cost each step."""

    tools: Tools

    def __hash__(self) -> int:
        return id(self.tools)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.tools is self.tools


@lru_cache(maxsize=64)
def _rendered(render: Callable[[Tools], object], key: _Same) -> object:
    return render(key.tools)


def once_for(tools: Tools, render: Callable[[Tools], T]) -> T:
    """`render(tools)`, kept for all the runs that have this tuple."""
    return cast(T, _rendered(render, _Same(tools)))


def portable(tool: ToolSpec) -> ToolSpec:
    """The tool with a schema that the APIs take. Calls are still checked against the whole one."""
    schema, description = _with_items(tool.parameters), tool.description
    schema.setdefault("properties", {})
    if rules := {key: schema.pop(key) for key in (*_BRANCHES, "enum", "not") if key in schema}:
        description += f"\n\nThe arguments must also fit this schema: {to_json(rules)}"
        for branch in (branch for key in _BRANCHES for branch in rules.get(key, ()) if isinstance(branch, dict)):
            schema["properties"] = branch.get("properties", {}) | schema["properties"]
    return evolve(tool, description=description, parameters=schema)


def _with_items(schema: Any) -> Any:
    """A copy in which every array has `items`, as OpenAI demands. A tuple's schema has none."""
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: _with_items(part) for name, part in value.items()}
        else:
            copy[key] = value if key in _DATA else _with_items(value)
    if (kind := copy.get("type")) == "array" or (isinstance(kind, list) and "array" in kind):
        copy.setdefault("items", {})
    return copy


def arguments_object(arguments: str) -> dict[str, Any]:
    """A past call's arguments as the object that APIs demand, even if the model wrote something else."""
    try:
        return read_arguments(arguments)
    except BadArguments:
        return {"invalid_arguments": arguments}


def arguments_json(arguments: str) -> str:
    """The same as text. Valid text stays as it was written, so that a server's prompt cache still matches."""
    value = arguments_object(arguments)
    try:
        return arguments if json.loads(arguments) == value else to_json(value)
    except (ValueError, RecursionError):
        return to_json(value)


def arguments_text(arguments: object) -> str:
    """A new call's arguments, which servers send as text, as an object or not at all."""
    if arguments is None or arguments == "":
        return "{}"
    return arguments if isinstance(arguments, str) else to_json(arguments)


def fitting_id(call_id: str, allowed: re.Pattern[str]) -> str:
    """The id, or a stand-in if it came from a provider with other rules. Nine letters and digits suit them all."""
    if allowed.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def kept_for(owner: str, message: Message) -> Any:
    """The opaque data of a message, if `owner` made it."""
    return message.opaque.data if message.opaque and message.opaque.owner == owner else None


def refilled(layout: Sequence[dict[str, Any]], message: Message) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Put a message's text and calls back among the items that a provider wants returned in order.

    In a layout, `{"text": N}` stands for N characters of the text and `{"call": true}` for the next call.
    `"item"` holds an item that is kept whole, or the other fields of one that is not. Yields the kind, the fields and
    the content.
    """
    text, calls = message.content, iter(message.calls)
    texts_left = sum("text" in slot for slot in layout)
    if not texts_left:
        first_call = next((place for place, slot in enumerate(layout) if "call" in slot), len(layout))
        layout, texts_left = [*layout[:first_call], {"text": 0}, *layout[first_call:]], 1
    for slot in layout:
        item = slot.get("item", {})
        if "text" in slot:
            texts_left -= 1
            size = slot["text"] if texts_left else len(text)
            piece, text = text[:size], text[size:]
            if piece.strip():
                yield "text", item, piece
        elif "call" not in slot:
            yield "kept", item, None
        elif call := next(calls, None):
            yield "call", item, call
    for call in calls:
        yield "call", {}, call
