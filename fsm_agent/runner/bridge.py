"""Lets the sync methods drive the async core, from any thread and from inside a running loop.

They share one loop on a background thread, so connections to the model outlive a call.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_SECONDS = 5
SIGNAL_SECONDS = 0.2


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[Future[Any], asyncio.Task[None]] = {}
        self._closed = False
        self._blocked = False
        """One of its tasks is making a sync call."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="fsm-agent loop", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def _serve(self) -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # From a task of some tool. Other runs go on.
                self._loop.run_forever()

    @property
    def can_wait(self) -> bool:
        return threading.current_thread() is not self._thread and not self._closed and self._pid == os.getpid()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work`, which sees the caller's context variables. Ctrl-C cancels it and lets it clean up."""
        outcome: Future[T] = Future()
        ended = threading.Event()

        async def guarded() -> None:
            try:
                outcome.set_result(await work)
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                del self._tasks[outcome]
                ended.set()

        def start() -> None:
            self._tasks[outcome] = self._loop.create_task(guarded())

        def cancel() -> None:
            if task := self._tasks.get(outcome):
                self._loop.call_soon(task.cancel)  # After its first step, so that `guarded` sees it.

        own = _own_loop()
        try:
            if own:
                own._blocked = True
            self._loop.call_soon_threadsafe(start)
            while not ended.wait(SIGNAL_SECONDS):  # On Windows, Ctrl-C does not end a wait.
                pass
        except BaseException:
            self._loop.call_soon_threadsafe(cancel)
            ended.wait(CLEAN_UP_SECONDS)
            raise
        finally:
            if own:
                own._blocked = False
        return outcome.result()

    def _close(self) -> None:
        if self.can_wait:
            self._closed = True
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._loop.shutdown_asyncgens(), self._loop).result(CLEAN_UP_SECONDS)


_loops: list[Loop] = []
_starting = threading.Lock()


def _own_loop() -> Loop | None:
    return next((each for each in _loops if each._thread is threading.current_thread()), None)


def loop() -> Loop:
    """The shared loop. An async tool that makes a sync call blocks its own, so for that time a later one serves."""
    with _starting:
        own = _own_loop()
        free = next((each for each in _loops[_loops.index(own) + 1 if own else 0 :] if not each._blocked), None)
        if free is None:
            _loops.append(free := Loop())
        return free


def call(work: Coroutine[Any, Any, T]) -> T:
    return loop().call(work)


def _forget_loops() -> None:
    global _starting
    _starting = threading.Lock()
    _loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loops)
