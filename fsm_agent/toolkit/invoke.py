"""Running a user's function, sync or async, without holding up the event loop."""

import asyncio
import contextvars
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from fsm_agent.errors import OutcomeUnknown

# Searched for in the full names of an error's classes. Each library has its own, and none of them is imported for this.
_UNANSWERED = re.compile(
    r"\.\w*(OutcomeUnknown|Timeout|Disconnected|RemoteProtocol|IncompleteRead|Connection(Reset|Aborted|Closed|Lost))\w*$"
    r"|^http\S*\.ReadError$"
)
_TRANSIENT = re.compile(rf"{_UNANSWERED.pattern}|Connect(ion)?(Error|Failure)$")


class _Raised:
    """Carries an exception past asyncio, which stops the whole loop for some and refuses others."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def invoke(function: Callable[[], Any], timeout: float | None = None) -> Any:
    """Call in a copy of the caller's context. A time-out or a cancel returns at once, even if the function does not."""
    loop = asyncio.get_running_loop()
    outcome = loop.create_future()

    def settle(result: Any) -> None:
        if not outcome.done():
            outcome.set_result(result)

    async def call() -> None:
        settle(await _call(function))

    def expire() -> None:
        settle(_Raised(OutcomeUnknown(f"The call timed out after {timeout:g} seconds.")))

    task = loop.create_task(call())
    timer = loop.call_later(timeout, expire) if timeout else None
    try:
        result = await outcome
    finally:
        task.cancel()
        if timer:
            timer.cancel()
    if isinstance(result, _Raised):
        raise result.error
    return result


async def _call(function: Callable[[], Any]) -> Any:
    try:
        result = function() if inspect.iscoroutinefunction(function) else await _in_thread(function)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError:
        return _Raised(OutcomeUnknown("The call was cancelled from inside."))
    except GeneratorExit:
        raise
    except BaseException as error:
        return _Raised(error)


def _in_thread(function: Callable[[], Any]) -> "asyncio.Future[Any]":
    """A daemon thread for each call: one that hangs neither starves a pool nor keeps the process from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result = function()
            future.set_result(list(result) if isinstance(result, Iterator) else result)
        except SystemExit as error:  # From argparse or click, say. In a thread it cannot mean a signal.
            future.set_result(_Raised(RuntimeError(f"it called exit({error.code!r})")))
        except (StopIteration, asyncio.CancelledError) as error:
            future.set_result(_Raised(RuntimeError(f"it raised {type(error).__name__}")))
        except BaseException as error:
            future.set_result(_Raised(error))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="fsm-agent call", daemon=True).start()
    return asyncio.wrap_future(future)


def outcome_is_unknown(error: BaseException) -> bool:
    """Whether a request may have arrived though no answer came."""
    return _caused_by(error, _UNANSWERED)


def is_transient(error: BaseException) -> bool:
    return _caused_by(error, _TRANSIENT)


def _caused_by(error: BaseException, names: re.Pattern[str]) -> bool:
    errors = [error]
    for each in errors:  # The list grows by what each one wraps.
        if any(names.search(f"{kind.__module__}.{kind.__name__}") for kind in type(each).__mro__):
            return True
        cause = each.__cause__ if each.__suppress_context__ else each.__context__
        wrapped = (cause, *each.args, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        errors += [inner for inner in wrapped if isinstance(inner, BaseException) and inner not in errors]
    return False
