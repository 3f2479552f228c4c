"""Models: one class for each API, the text protocol, and a model that runs in this process."""

import importlib
from typing import TYPE_CHECKING

from fsm_agent.models.base import Model, ModelFailure, Request

__all__ = [
    "AnthropicModel", "ChatModel", "LocalModel", "Model", "ModelFailure", "Request", "ResponsesModel", "TextProtocol",
    "resolve",
]  # fmt: skip

if TYPE_CHECKING:
    from fsm_agent.models.chat import ChatModel
    from fsm_agent.models.claude import AnthropicModel
    from fsm_agent.models.local import LocalModel
    from fsm_agent.models.naming import resolve
    from fsm_agent.models.responses import ResponsesModel
    from fsm_agent.models.text import TextProtocol
else:

    def __getattr__(name: str) -> object:
        """The adapters load on first use: a program that only reads the store needs none."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("fsm_agent.models.naming"), name)
