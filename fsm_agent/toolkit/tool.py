"""Declaring a tool."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypedDict, Unpack, cast, overload, runtime_checkable

from attrs import evolve, field, frozen
from typing_extensions import ParamSpec, TypeVar

from fsm_agent.errors import UsageError
from fsm_agent.machine.setup import ToolSpec
from fsm_agent.options import check_count, check_seconds, takes

if TYPE_CHECKING:
    from fsm_agent.toolkit.parameters import Parameters

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Approval = bool | Callable[[dict[str, Any]], bool | Awaitable[bool]]

DEFAULT_RETRIES = 2


@frozen(eq=False, repr=False, slots=False)
class Tool(Generic[P, R]):
    """A function that the model may call. Calling it yourself calls the function, with no checks."""

    function: Callable[P, R]
    spec: ToolSpec
    parameters: "Parameters"
    approval: Approval = False
    retries: int = 0
    timeout: float | None = None
    agent: Callable[[], Any] | None = field(default=None, kw_only=True)
    """If this came from `Agent.as_tool`: gives the sub-agent's parts as they are now."""

    @property
    def name(self) -> str:
        return self.spec.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """Let `@tool` decorate a method or a class method."""
        if self.parameters.unbound and next(iter(inspect.signature(self.function).parameters)) == "cls":
            instance = owner or instance
        if instance is None or not self.parameters.unbound:
            return self
        bound = partial(cast(Any, self.function), instance)
        return evolve(self, function=bound, parameters=evolve(self.parameters, unbound=False))

    def __repr__(self) -> str:
        return f"<Tool {self.name}({', '.join(self.spec.parameters.get('properties', {}))})>"


@runtime_checkable
class ToolSource(Protocol):
    """Tools that are known only after connecting, as those of an MCP server are."""

    @property
    def label(self) -> str:
        """A name for diagrams and errors, with no secret in it."""
        ...

    async def load_tools(self) -> Sequence[Tool]:
        """Called whenever a run starts or resumes, on any event loop. Return the same objects if nothing changed."""
        ...


class Options(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: dict[str, Any] | None
    idempotent: bool
    retries: int | None
    timeout: float | None
    approval: Approval
    polling: bool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a function, sync or async.

    Args:
        function: Its name, docstring and type hints describe the tool to the model.
        name: Replaces the function's name.
        description: Replaces the docstring.
        parameters: A JSON Schema of type `object`. It replaces the type hints and alone decides what is valid.
        idempotent: Running it twice does no harm, so it is retried, and rerun after a crash.
        retries: Further attempts after a connection error or, if idempotent, a time-out.
        timeout: Seconds that one attempt may take.
        approval: True, or a predicate on the checked arguments: a person decides before the call runs.
        polling: Calling it again and again with the same arguments is no sign of being stuck.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        raise UsageError(f"A tool has no option {min(unknown)}. Its options are {', '.join(Options.__annotations__)}.")
    return partial(_build, **options) if function is None else _build(function, **options)


def _build(
    function: Any,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    idempotent: bool = False,
    retries: int | None = None,
    timeout: float | None = None,
    approval: Approval = False,
    polling: bool = False,
) -> Tool:
    from fsm_agent.toolkit.describing import describe

    function = function.__func__ if isinstance(function, classmethod | staticmethod) else function
    if isinstance(inner := inspect.unwrap(function.func if isinstance(function, partial) else function), Tool):
        raise UsageError(f"{inner.name} is a tool already. Put @tool outermost, or start from its .function.")
    for option, value in {"idempotent": idempotent, "polling": polling}.items():
        if not isinstance(value, bool):
            raise UsageError(f"{option} must be True or False, not {value!r}.")
    if not isinstance(description, str | None):
        raise UsageError(f"description must be text, not {description!r:.80}.")
    if not callable(function):
        raise UsageError(
            f"A tool must be a function, not {function!r}. "
            "Import ready-made ones from fsm_agent.tools; to name one, write @tool(name=...)."
        )
    name = _name_of(function) if name is None else name
    if not (isinstance(name, str) and name.strip()):
        raise UsageError(f"The tool {function!r} needs a name: tool(function, name=...).")
    if not (isinstance(approval, bool) or takes(approval, 1)):
        raise UsageError(f"approval of {name} must be True, False or a predicate of one dict, the arguments.")
    if timeout is not None:
        check_seconds(f"timeout of {name}", timeout)
    if retries is None:
        retries = DEFAULT_RETRIES if idempotent else 0
    check_count(f"retries of {name}", retries, least=0)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator. Return its result instead of yielding it.")
    summary, checker = describe(function, name, parameters)
    when = "sometimes" if callable(approval) else "always" if approval else "never"
    spec = ToolSpec(name, summary if description is None else description, checker.schema, idempotent, when, polling)  # type: ignore[arg-type]
    return Tool(function, spec, checker, approval, retries, timeout)


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    name: str = (
        getattr(function, "__name__", None) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(function).__name__).lower()
    )
    return "" if name == "<lambda>" else name
