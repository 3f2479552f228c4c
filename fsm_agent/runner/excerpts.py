"""The built-in tool that reads the rest of a result which reached the model as an excerpt."""

from functools import cache
from weakref import WeakKeyDictionary

from fsm_agent.errors import ToolError
from fsm_agent.machine.reading import READ_TOOL
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.machine.state import RunState
from fsm_agent.toolkit.context import Context
from fsm_agent.toolkit.tool import Tool, tool
from fsm_agent.toolkit.toolbox import Toolbox

HEADER_CHARS = 100
_offered: WeakKeyDictionary[Toolbox, tuple[ToolSpec, ...]] = WeakKeyDictionary()


def _read(ctx: Context[RunState], result_id: int, offset: int = 0, find: str = "") -> str:
    """Read more of a tool result that was shown as an excerpt.

    Args:
        result_id: The number that the excerpt gives.
        offset: The character to start at.
        find: Skip ahead to where this exact text next occurs.
    """
    if (text := ctx.deps.results.get(result_id)) is None:
        raise ToolError(f"There is no stored result {result_id}.")
    limit = ctx.deps.setup.limits.tool_result_chars
    length = max(limit - HEADER_CHARS, limit // 2, 1)
    start = min(max(offset, 0), len(text))
    if find:
        if (found := text.find(find, start)) < 0:
            return f"That text does not occur from character {start} on."
        start = max(found - length // 10, start)
    end = min(start + length, len(text))
    return f"[Characters {start} to {end} of {len(text)}]\n{text[start:end]}"


@cache
def reader() -> Tool:
    return tool(_read, name=READ_TOOL, idempotent=True)


def with_reader(toolbox: Toolbox) -> tuple[ToolSpec, ...]:
    """The same tuple each time, which lets a model keep its encoding."""
    if toolbox not in _offered:
        _offered[toolbox] = (*toolbox.specs, reader().spec)
    return _offered[toolbox]
