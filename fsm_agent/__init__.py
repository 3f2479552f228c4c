"""A ReAct agent whose loop is an explicit state machine, with every transition stored."""

import importlib
from typing import TYPE_CHECKING

from fsm_agent.agent import Agent, AnyTool
from fsm_agent.errors import (
    AgentChanged,
    AgentError,
    AlreadyDecided,
    Diverged,
    InvalidMachine,
    MissingExtra,
    ModelError,
    NoOutput,
    NotFound,
    OutcomeUnknown,
    RunBusy,
    RunHalted,
    StateError,
    StoreError,
    ToolError,
    UsageError,
)
from fsm_agent.machine.facts import Step
from fsm_agent.machine.messages import Image, Message, Usage
from fsm_agent.machine.setup import Limits
from fsm_agent.machine.state import RunState
from fsm_agent.machine.table import Machine
from fsm_agent.models.base import CallDelta, ReasoningDelta, Retracted, TextDelta
from fsm_agent.runner.prompts import Prompts
from fsm_agent.runner.streams import AsyncStream, Stream
from fsm_agent.store.inbox import Pending
from fsm_agent.store.run import Run, Snapshot
from fsm_agent.store.store import Store
from fsm_agent.toolkit.context import AskModel, AskUser, Context, Tell
from fsm_agent.toolkit.tool import Tool, tool

__all__ = [
    "MCP", "Agent", "AgentChanged", "AgentError", "AlreadyDecided", "AnyTool", "AskModel", "AskUser", "AsyncStream",
    "CallDelta", "Context", "Diagram", "Diverged", "Image", "InvalidMachine", "Limits", "Machine", "Message",
    "MissingExtra", "ModelError", "NoOutput", "NotFound", "OutcomeUnknown", "Pending", "Prompts", "ReasoningDelta",
    "Retracted", "Run", "RunBusy", "RunHalted", "RunState", "Snapshot", "StateError", "Step", "Store", "StoreError",
    "Stream", "Tell", "TextDelta", "Tool", "ToolError", "Usage", "UsageError", "tool",
]  # fmt: skip

if TYPE_CHECKING:
    from fsm_agent.drawing import Diagram
    from fsm_agent.toolkit.mcp import MCP
else:

    def __getattr__(name: str) -> object:
        """These two load on first use."""
        if module := {"Diagram": "drawing", "MCP": "toolkit.mcp"}.get(name):
            return getattr(importlib.import_module(f"fsm_agent.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
