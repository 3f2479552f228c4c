"""Building `deps` from a factory, for the worker and the command line."""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fsm_agent.errors import UsageError
from fsm_agent.toolkit.invoke import invoke

DepsFactory = Callable[[], Any] | Callable[[str], Any]


def builder(factory: DepsFactory | None) -> Callable[[str], Coroutine[Any, Any, Any]]:
    """The factory as an async function of the run's id. It may be sync or async, and take that id or nothing."""
    bind = _binder(factory) if factory is not None else None

    async def build(run_id: str) -> Any:
        return await invoke(bind(run_id)) if bind else None

    return build


def _binder(factory: Any) -> Callable[[str], Callable[[], Any]]:
    if not callable(factory):
        raise UsageError(f"The deps must come from a function that builds them, not a {type(factory).__name__}.")
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # A built-in, such as dict.
        return lambda run_id: factory
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    match [each for each in named if each.default is each.empty or each.name == "run_id"]:
        case []:
            return lambda run_id: factory
        case [only] if only.kind is only.POSITIONAL_ONLY:
            return lambda run_id: partial(factory, run_id)
        case [only]:
            return lambda run_id: partial(factory, **{only.name: run_id})
    raise UsageError("A deps factory takes the run's id or nothing.")
