"""Running a user's function, sync or async, without holding up the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from fsm_agent.errors import OutcomeUnknown


class TimedOut(OutcomeUnknown):
    pass


class _Raised:
    """Carries an exception past asyncio, which stops the whole loop for some and refuses others."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def invoke(function: Callable[[], Any], timeout: float | None = None) -> Any:
    """Call in a copy of the caller's context. A time-out or a cancel returns at once, even if the function does not."""
    task = asyncio.ensure_future(_call(function))
    try:
        async with asyncio.timeout(timeout):
            result = await asyncio.shield(task)
    except TimeoutError:
        raise TimedOut(f"The call timed out after {timeout:g} seconds.") from None
    finally:
        task.cancel()
    if isinstance(result, _Raised):
        raise result.error
    return result


async def _call(function: Callable[[], Any]) -> Any:
    try:
        result = function() if _is_async(function) else await _in_thread(function)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError:
        return _Raised(OutcomeUnknown("The call was cancelled from inside."))
    except GeneratorExit:
        raise
    except BaseException as error:
        return _Raised(error)


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function)


def _in_thread(function: Callable[[], Any]) -> "asyncio.Future[Any]":
    """A daemon thread for each call: one that hangs neither starves a pool nor keeps the process from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except SystemExit as error:  # From argparse or click, say. In a thread it cannot mean a signal.
            future.set_result(_Raised(RuntimeError(f"it called exit({error.code!r})")))
        except (StopIteration, asyncio.CancelledError) as error:
            future.set_result(_Raised(RuntimeError(f"it raised {type(error).__name__}")))
        except BaseException as error:
            future.set_result(_Raised(error))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="fsm-agent call", daemon=True).start()
    return asyncio.wrap_future(future)


def is_timeout(error: BaseException) -> bool:
    """Whether the side effect may have happened. HTTP and database libraries each have their own class for it."""
    return (
        isinstance(error, OutcomeUnknown) or _named(error, "Timeout") or _named(getattr(error, "reason", 0), "Timeout")
    )


def is_transient(error: BaseException) -> bool:
    return is_timeout(error) or _named(error, "Connect") or _named(getattr(error, "reason", 0), "Connect")


def _named(error: object, word: str) -> bool:
    return any(word in kind.__name__ for kind in type(error).__mro__)
