"""What an agent was when it drove a run, as plain data: enough to fold, draw and compare with none of its code."""

import hashlib
import re
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from attrs import field, frozen

from fsm_agent.errors import UsageError
from fsm_agent.machine.messages import count_tokens, to_json
from fsm_agent.options import check_count

OBSERVE = "Observe"
THINK = "Think"
ACT = "Act"
CHECK_STOP = "CheckStop"
RECOVER = "Recover"
NUDGE = "Nudge"
COMPACT = "Compact"
FORCE_ANSWER = "ForceAnswer"
PAUSED = "Paused"
DONE = "Done"
BUILT_IN = (OBSERVE, THINK, ACT, CHECK_STOP, RECOVER, NUDGE, COMPACT, FORCE_ANSWER, PAUSED, DONE)
ANY = "*"
"""As a row's source: every state but Done."""


@frozen
class Limits:
    """The numbers that the guards read. Iterations and tokens are counted for each turn."""

    max_iterations: int = 10
    token_budget: int | None = None
    context_tokens: int = 100_000
    repeat_window: int = 3
    tool_result_chars: int = 20_000
    backoff: float = 0.5
    """Seconds before the first retry of a model or a tool. Each further wait is twice as long."""

    def __attrs_post_init__(self) -> None:
        for name in ("max_iterations", "context_tokens", "tool_result_chars"):
            check_count(f"Limits.{name}", getattr(self, name))
        check_count("Limits.repeat_window", self.repeat_window, least=2)
        if self.token_budget is not None:
            check_count("Limits.token_budget", self.token_budget)
        if not (isinstance(self.backoff, int | float) and self.backoff >= 0):
            raise UsageError(f"Limits.backoff must be a number of seconds, not {self.backoff!r}.")


@frozen
class ToolSpec:
    """A tool as the model and the journal know it."""

    name: str
    description: str
    parameters: dict[str, Any] = field(hash=False)
    idempotent: bool = False
    approval: Literal["never", "sometimes", "always"] = "never"
    polling: bool = False


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """A tool's name in the form that every API allows: at most 64 letters, digits, `_` and `-`."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if 0 < len(safe) <= 64 and name.isascii():
        return safe
    return f"{safe[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


@frozen
class Edge:
    """A row of the table without its code. No `guard` means "otherwise"."""

    source: str
    dest: str
    guard: str | None = None
    meaning: str = ""
    """The first line of the guard's docstring."""
    implied: bool = False
    """A row that each user's state gets for pauses and model calls. A diagram may leave it out."""
    custom: bool = False
    """The guard is the user's own, even if it has a built-in guard's name."""


@frozen
class StateSpec:
    """A user's state without its code."""

    name: str
    meaning: str = ""
    idempotent: bool = False
    max_visits: int | None = None


@frozen(slots=False, cache_hash=True)
class Setup:
    """Stored once, however many runs share it."""

    system: str = field(default="", repr=False)
    models: tuple[str, ...] = ()
    tools: tuple[ToolSpec, ...] = field(default=(), repr=False)
    states: tuple[StateSpec, ...] = ()
    edges: tuple[Edge, ...] = field(default=(), repr=False)
    limits: Limits = Limits()
    typed: bool = False
    """The answer is JSON of an `output` type."""
    text_protocol: str = field(default="", repr=False)
    """How the first model is told to write its calls, if it has no tool API."""

    @cached_property
    def tools_by_name(self) -> dict[str, ToolSpec]:
        return {tool.name: tool for tool in self.tools}

    def meaning(self, source: str, guard: str | None) -> str:
        """What the guard of that row says of itself."""
        return next((edge.meaning for edge in self.edges if edge.guard == guard and edge.source in (source, ANY)), "")

    @cached_property
    def tokens(self) -> int:
        """An estimate of the room that the instructions and the tools take in every request."""
        tools = sum(count_tokens(tool.name + tool.description + to_json(tool.parameters)) for tool in self.tools)
        return count_tokens(self.system) + tools


class Architecture(NamedTuple):
    """What an agent is made of, for its diagram. It holds no secret."""

    name: str
    models: tuple[str, ...]
    tools: tuple[ToolSpec, ...]
    servers: tuple[str, ...]
    """MCP servers, by label."""
    agents: tuple[tuple[ToolSpec, "Architecture"], ...]
    """Sub-agents, each with the tool that calls it."""
    store: str
