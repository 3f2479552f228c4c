"""The parts of one agent, ready to drive a run."""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from attrs import define, field

from fsm_agent.machine.messages import to_json
from fsm_agent.machine.setup import Architecture, Limits, Setup
from fsm_agent.machine.table import Machine
from fsm_agent.models.base import Model
from fsm_agent.runner.prompts import Prompts, fill
from fsm_agent.toolkit.tool import Tool, ToolSource
from fsm_agent.toolkit.toolbox import Toolbox

if TYPE_CHECKING:
    from fsm_agent.toolkit.output import Output

Compaction = Literal["trim", "summarize"]


class Loaded(NamedTuple):
    """A kit's tools, those of its MCP servers among them, and the setup that describes it with these."""

    toolbox: Toolbox
    setup: Setup


@define(slots=False, eq=False, kw_only=True)
class Kit:
    given_name: str | None
    models: tuple[Model, ...]
    instructions: str
    toolbox: Toolbox
    sources: tuple[ToolSource, ...]
    output: "Output | None"
    machine: Machine
    limits: Limits
    prompts: Prompts
    compaction: Compaction
    trace_content: bool
    _last: tuple[Sequence[Tool], Loaded] | None = field(default=None, init=False)

    @cached_property
    def name(self) -> str:
        """Unnamed agents that share a store must not take each other's runs, so the default comes from their parts."""
        parts: list[object] = [
            self.instructions,
            sorted(tool.name for tool in self.toolbox.tools),
            [s.label for s in self.sources],
        ]
        parts += ([state.spec.name for state in self.machine.states], self.output and self.output.schema)
        return self.given_name or f"agent-{hashlib.sha256(to_json(parts).encode()).hexdigest()[:8]}"

    @cached_property
    def unconnected(self) -> Loaded:
        """Without the tools that need a server."""
        return self._with(self.toolbox)

    async def load(self) -> Loaded:
        if not self.sources:
            return self.unconnected
        found = [tool for tools in await asyncio.gather(*(s.load_tools() for s in self.sources)) for tool in tools]
        if self._last is None or self._last[0] != found:
            self._last = found, self._with(Toolbox([*self.toolbox.tools, *found]))
        return self._last[1]

    def _with(self, toolbox: Toolbox) -> Loaded:
        from fsm_agent.models.text import TextProtocol

        typed = self.output and fill(self.prompts.output, schema=to_json(self.output.schema))
        setup = Setup(
            system="\n\n".join(part for part in (self.prompts.system, self.instructions, typed) if part),
            models=tuple(model.name for model in self.models),
            tools=toolbox.specs,
            states=tuple(state.spec for state in self.machine.states),
            edges=self.machine.edges,
            limits=self.limits,
            typed=self.output is not None,
            text_protocol=first.prompt if isinstance(first := self.models[0], TextProtocol) else "",
        )
        return Loaded(toolbox, setup)

    def architecture(self, store: str, within: tuple["Kit", ...] = ()) -> Architecture:
        tools = self.toolbox.tools
        children = [(tool.spec, tool.agent()) for tool in tools if tool.agent and self not in within]
        return Architecture(
            name=self.given_name or "Agent",
            models=tuple(model.name for model in self.models),
            tools=tuple(tool.spec for tool in tools if not tool.agent),
            servers=tuple(source.label for source in self.sources),
            agents=tuple((spec, kit.architecture(store, (*within, self))) for spec, kit in children),
            store=store,
        )
