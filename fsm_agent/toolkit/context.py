"""What a tool or a user's state is given, and the special things that it may return."""

from typing import Any, Generic

from attrs import field, frozen
from typing_extensions import TypeVar

Deps = TypeVar("Deps", default=Any)


@frozen
class Context(Generic[Deps]):
    """Annotate a tool's parameter with this to receive it. The model never sees it."""

    deps: Deps = field(repr=False)
    """What the caller passed to `run`, `send` or `resume`. It is never stored."""
    run_id: str
    call_key: str
    """The same on every attempt of one call, and on no other call: an idempotency key."""


@frozen
class AskUser:
    """Return this to pause for a person. The answer becomes the tool's result, or the state's note."""

    question: str


@frozen
class AskModel:
    """Return this from a state to put a question to the model. Its reply becomes the state's note."""

    prompt: str
    share: bool = False
    """Also add the reply to the conversation, as for a plan that the model should follow."""


@frozen
class Tell:
    """Return this from a state to add a message for the model."""

    message: str
    note: Any = None
