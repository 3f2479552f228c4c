"""The tools of one agent."""

from collections.abc import Iterable

from fsm_agent.errors import UsageError
from fsm_agent.machine.reading import READ_TOOL
from fsm_agent.machine.setup import wire_name
from fsm_agent.toolkit.tool import Tool


class Toolbox:
    """Finds a tool by its own name or by the name that the API was given."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = tuple(tools)
        self.specs = tuple(tool.spec for tool in self.tools)
        self._by_name: dict[str, Tool] = {}
        for tool in self.tools:
            sent = wire_name(tool.name)
            if sent == READ_TOOL:
                raise UsageError(f"The name {READ_TOOL} is taken by a built-in tool. Use tool(function, name=...).")
            if other := self._by_name.get(sent):
                raise UsageError(
                    f"Two tools, {other.name!r} and {tool.name!r}, would both be called {sent!r}. "
                    "Rename one with tool(function, name=...) or MCP(..., prefix=...)."
                )
            if tool.parameters.unbound:
                raise UsageError(f"The tool {tool.name} is a method. Take it from an instance, not from the class.")
            self._by_name[sent] = self._by_name[tool.name] = tool

    def get(self, name: str) -> Tool | None:
        return self._by_name.get(name)
