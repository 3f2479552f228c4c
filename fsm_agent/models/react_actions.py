"""The labels of the text protocol, and the many ways in which models write an action after one."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from fsm_agent.machine.messages import to_json
from fsm_agent.machine.reading import BadArguments, read_arguments, read_json
from fsm_agent.machine.setup import ToolSpec, wire_name
from fsm_agent.models.encoding import Tools

_NAMES = r"thought|action[ _]?input|action|observation|final[ _]answer"
_DRESS = r"(?:[^\w\n\"'{]|_){0,12}(?:\d{1,2}[.)] [*_]{0,3})?"
_NUMBER = r"(?: ?#?\d{1,4})?"
_COLON = r"[\]*_` ]{0,4}[:：](?:[*_`]{1,3}(?=\s|$))?"
# A model that writes its whole step on one line still capitalises the labels.
LABEL = re.compile(
    rf"^{_DRESS}(?i:({_NAMES})){_NUMBER}{_COLON}"
    rf"|(?<=[ \t])\*{{0,2}}(Action Input|Action|Observation|Final Answer|FINAL ANSWER){_NUMBER}{_COLON}",
    re.MULTILINE,
)
_TOOL = re.compile(r"[\s\[*`'\"]*([^\s\[\]({*`'\",]+)[\]*`'\"]*[ \t]*")
_INPUT = re.compile(rf"\s*\n{_DRESS}(?:(?:tool )?input|arguments|args|parameters){_COLON}", re.I)
_FENCE = re.compile(r"\s*(?:```[\w-]*\s*|`)?")
_FENCED = re.compile(r"\s*(?:```[\w-]*\r?\n(.*?)```|`+([^`]+)`+)(?=[ \t\r]*$)", re.DOTALL | re.MULTILINE)
_SEQUEL = re.compile(
    r"\n[ \t*]*(?:(?:Answer|Result|Tool (?:Result|Output))\**:|PAUSE\b|(?i:<observation>|observation\** [-=]))"
)
_KEYWORD = re.compile(r"""(\w+) ?= ?("(?:[^"\\]|\\.)*"|'[^']*'|\[[^\]]*\]|[^,=]*)(?:\s*,\s*|$)""")
_NO_TOOL = {"none", "n/a", "null", "no", "nothing"}
FINISH = {"finish", "final_answer", "finalanswer", "final answer"}
_DECODER = json.JSONDecoder(strict=False)


class ToolFinder(NamedTuple):
    """The tools as the prompt lists them, and by every name that a model may call them."""

    listing: str
    by_name: dict[str, ToolSpec]

    @classmethod
    def of(cls, tools: Tools) -> "ToolFinder":
        lines = (f"{tool.name}: {tool.description}\n  Input schema: {to_json(tool.parameters)}" for tool in tools)
        loose = {name.casefold(): tool for tool in tools for name in (wire_name(tool.name), tool.name)}
        return cls("\n".join(lines) or "(none)", loose | {tool.name: tool for tool in tools})

    def find(self, name: str) -> ToolSpec | None:
        return self.by_name.get(name) or self.by_name.get(name.casefold())


class Action(NamedTuple):
    """An action as written, up to `end`. It is not `closed` if its bracket was left open."""

    name: str
    value: str
    end: int
    closed: bool = True


def kind_of(label: re.Match[str]) -> str:
    return re.sub("[ _]", "", (label[1] or label[2]).lower())


def read_action(text: str, start: int, finder: ToolFinder) -> Action | None:
    """The action after a label: `name[value]`, `name(value)`, a name with its `Action Input:`, or a JSON object."""
    if blob := _json_at(text, start):
        value, end = blob
        if isinstance(value, dict) and (name := value.get("action") or value.get("name") or value.get("tool")):
            given: Any = next(
                (value[key] for key in ("action_input", "arguments", "args", "input") if key in value), {}
            )
            return Action(str(name), to_json(given), end)
    if not (word := _TOOL.match(text, start)) or LABEL.match(text, word.start(1)):
        return None
    name, at = word[1].rstrip(".:"), word.end()
    if name.casefold() in _NO_TOOL and not finder.find(name):
        return None
    if plain := _INPUT.match(text, at):
        return _input(name, text, plain.end())
    following = LABEL.search(text, at)
    stop = following.start() if following else len(text)
    if following and kind_of(following) == "actioninput" and text[at : at + 1] != "[":
        line = text[word.start(1) : stop].strip().strip("]*`'\"")
        whole_line = finder.find(line) or line.casefold() in FINISH
        return _input(line if whole_line else name, text, following.end())
    if text[at : at + 1] in ("[", "("):
        return read_bracketed(name, text, at)
    if text[at : at + 1] == "{":
        return _input(name, text, at)
    rest = text[at:stop].partition("\n")[0]
    if finder.find(name) or name.casefold() in FINISH:
        return _input(name, text, at) if rest.strip() or _json_at(text, at) else Action(name, "", at)
    return None if rest.strip() else Action(name, "", at)


def _json_at(text: str, start: int) -> tuple[Any, int] | None:
    fence = _FENCE.match(text, start)
    if fence and text.startswith("{", fence.end()):
        with suppress(ValueError, RecursionError):
            return _DECODER.raw_decode(text, fence.end())
    return None


def _input(name: str, text: str, start: int) -> Action:
    if (blob := _json_at(text, start)) and not text[blob[1] :].lstrip(" ,").startswith("{"):
        return Action(name, text[text.index("{", start) : blob[1]], blob[1])
    if fenced := _FENCED.match(text, start):
        return Action(name, fenced[1] or fenced[2] or "", fenced.end())
    end = next((label.start() for label in LABEL.finditer(text, start) if label[2] != "Action"), len(text))
    if name.casefold() not in FINISH and (sequel := _SEQUEL.search(text, start, end)):
        end = sequel.start()  # A made-up result, under a label of the model's own.
    return Action(name, text[start:end].strip().removesuffix("\n```"), end)


def read_bracketed(name: str, text: str, start: int) -> Action:
    opening, closing = ("[", "]") if text[start] == "[" else ("(", ")")
    if (blob := _json_at(text, start + 1)) and text.startswith(closing, blob[1]):
        return Action(name, text[start + 1 : blob[1]], blob[1] + 1)
    stop = next((label.start() for label in LABEL.finditer(text, start) if label[1]), len(text))
    depth = 0
    for at in range(start, stop):
        depth += (text[at] == opening) - (text[at] == closing)
        if not depth:
            return Action(name, text[start + 1 : at], at + 1)
    if (last := text.rfind(closing, start, stop)) > 0 and not text[last + 1 : stop].strip():
        return Action(name, text[start + 1 : last], last + 1)
    return Action(name, text[start:stop].strip(), stop, closed=False)


def arguments_for(value: str, tool: ToolSpec | None) -> str:
    """JSON for the tool. A bare value goes to its first required parameter, or to its first."""
    value = value.strip()
    properties = tool.parameters.get("properties") or {} if tool else {}
    name = next(iter((tool and tool.parameters.get("required")) or properties), None)
    if not value or (name is None and value.casefold() in _NO_TOOL):
        return "{}"
    if name is None or re.match(r"""\{\s*["'}]""", value):
        return value
    with suppress(BadArguments):
        if arguments := read_arguments(value):
            return to_json(arguments)
    if value.partition("=")[0].strip() in properties and "=" in value and not _KEYWORD.sub("", value):
        return to_json({key: typed(text, properties.get(key)) for key, text in _KEYWORD.findall(value)})
    return to_json({name: typed(value, properties.get(name))})


def typed(value: str, schema: Any) -> Any:
    if re.fullmatch(r"'[^']*'", value):
        return value[1:-1]
    try:
        parsed = read_json(value)
    except ValueError:
        return value == "True" if value in ("True", "False") and not takes_text(schema) else value
    return parsed if isinstance(parsed, str) or not takes_text(schema) else value


def takes_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return True
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(takes_text, options))
    if "enum" in schema:
        return any(isinstance(option, str) for option in schema["enum"])
    return "string" in schema.get("type", () if "$ref" in schema else "string")
