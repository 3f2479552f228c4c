"""What SQLite and PostgreSQL have in common: one writer thread that commits the jobs of all runs together."""

import asyncio
import itertools
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from fsm_agent.errors import StoreError

T = TypeVar("T")

WATCH_SECONDS = 0.1
MAX_BATCH = 256
WAKES_PER_TURN = 16
MAX_ATTEMPTS = 8


class Tx(Protocol):
    """A transaction. The SQL is what both databases accept, with `?` for parameters."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Any: ...


class Job(NamedTuple):
    """`work` may be run again after a rollback, so it must change nothing but the database."""

    work: Callable[[Tx], Any]
    sync: bool
    done: Callable[[Any, BaseException | None], None]


class Database(ABC):
    label: str
    """The path or the URL, with no password."""
    errors: tuple[type[Exception], ...]
    """What the driver raises."""
    lock_rows = ""
    """Appended to a SELECT in a write, it keeps other writers off the rows until the commit."""

    def __init__(self) -> None:
        self._start_afresh()
        _open.add(self)

    def _start_afresh(self) -> None:
        self.epochs = itertools.count(1)
        self.leases: dict[int, Callable[[], None] | None] = {}
        """The epochs of the runs that this process drives, each with what to call if the run is taken away."""
        self.leaving: dict[str, Future[None]] = {}
        """Runs whose driver here has been told to stop, and will soon let go."""
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._starting = threading.Lock()
        self._writing = False

    @abstractmethod
    def _reading(self) -> AbstractContextManager[Tx]:
        """A transaction that sees one state of the database, on any thread."""

    @abstractmethod
    def _transaction(self, sync: bool) -> AbstractContextManager[Tx]:
        """A transaction of the writer thread. With `sync`, its commit returns once it is on disk."""

    @abstractmethod
    def owner(self, tx: Tx) -> str:
        """In a write: the name of the lock that this process holds until it dies. Taken on first use."""

    @abstractmethod
    def _holds_lock(self, tx: Tx, owner: str) -> bool | None:
        """Whether that owner lives. None if it is this process."""

    @abstractmethod
    def scrub(self) -> None:
        """After a delete, clear the deleted text out of the files as far as the database allows."""

    @abstractmethod
    def close(self) -> None:
        """Let go of idle connections. The next use opens them again."""

    def lock_table(self, tx: Tx, table: str) -> None:  # noqa: B027
        """In a write: wait for all who have written to the table, and keep others out until the commit."""

    def wake(self, tx: Tx, run_id: str) -> None:  # noqa: B027
        """In a write that has locked the run's row: tell its workers, if it has any and can now go on."""

    def _between_commits(self) -> None:  # noqa: B027
        """On the writer thread, once the runs have heard of a commit: upkeep that none of them need wait for."""

    def _is_passing(self, error: BaseException | None) -> bool:
        """Whether this error of the driver undid a transaction through no fault of its jobs."""
        return False

    def is_driving(self, tx: Tx, owner: str | None, epoch: int) -> bool:
        lives = owner is not None and self._holds_lock(tx, owner)
        return epoch in self.leases if lives is None else lives

    @contextmanager
    def translated(self) -> Iterator[None]:
        caught: tuple[type[Exception], ...] = (*self.errors, OSError)
        try:
            yield
        except caught as error:
            raise StoreError(f"The store {self.label} failed: {str(error).strip()}") from error

    def read(self, work: Callable[[Tx], T]) -> T:
        with self.translated(), self._reading() as tx:
            return work(tx)

    def write(self, work: Callable[[Tx], T]) -> T:
        """Commit and sync, blocking the caller."""
        future: Future[T] = Future()
        self.submit(Job(work, True, lambda result, error: _settle(future, result, error)))
        return future.result()

    def awrite(self, work: Callable[[Tx], T], sync: bool) -> "asyncio.Future[T]":
        """The job is queued at once, and is carried out even if the wait for it is cancelled."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        outbox = _outboxes.get(loop) or _outboxes.setdefault(loop, _Outbox())
        self.submit(Job(work, sync, partial(outbox.post, future)))
        return future

    def submit(self, job: Job) -> None:
        """Jobs are carried out in the order that they were submitted."""
        with self._starting:
            self._jobs.put(job)
            if not self._writing:
                threading.Thread(target=self._serve, name="fsm-agent store", daemon=True).start()
                self._writing = True

    def _serve(self) -> None:
        """The thread ends when idle, so that a store nobody holds can be collected."""
        watched = time.monotonic()
        while True:
            try:
                batch = [self._jobs.get(timeout=WATCH_SECONDS)]
            except Empty:
                with self._starting:
                    if self._jobs.empty() and not self.leases:
                        self._writing = False
                        return
            else:
                batch += (self._jobs.get() for _ in range(min(self._jobs.qsize(), MAX_BATCH)))
                self._commit(batch)
                self._between_commits()
                del batch
            if time.monotonic() - watched >= WATCH_SECONDS:
                self._watch()
                watched = time.monotonic()

    def _commit(self, batch: list[Job], attempt: int = 1) -> None:
        results: list[Any] = []
        begun = False
        try:
            with self.translated(), self._transaction(any(job.sync for job in batch)) as tx:
                begun = True
                for job in batch:
                    results.append(job.work(tx))
        except Exception as error:
            if not begun or len(results) == len(batch):
                for job in batch:
                    job.done(None, error)
                return
            if attempt < MAX_ATTEMPTS and self._is_passing(error.__cause__):
                for job in batch:  # Alone, a job holds too few locks to meet the same deadlock again.
                    self._commit([job], attempt + 1)
                return
            # One job's error is no reason for the others to fail.
            at = len(results)
            batch[at].done(None, error)
            for rest in (batch[:at], batch[at + 1 :]):
                if rest:
                    self._commit(rest)
        else:
            for job, result in zip(batch, results, strict=True):
                job.done(result, None)

    def _watch(self) -> None:
        """Tell the drivers of runs that were cancelled, from whichever process."""
        watching = {epoch: tell for epoch, tell in self.leases.copy().items() if tell}
        if not watching:
            return
        with suppress(StoreError):  # The run's next append will report it.
            for epoch in watching.keys() - self._epochs_held():
                watching[epoch]()

    @abstractmethod
    def _epochs_held(self) -> set[int]:
        """The epochs of the runs that name this process as their owner. Raises `StoreError`."""

    def _before_fork(self) -> None:  # noqa: B027
        """Connections must not be shared with a child process."""

    def _after_fork(self, in_child: bool) -> None:
        if in_child:
            self._start_afresh()


class _Outbox:
    """Hands outcomes to one event loop a few at a time. A commit for hundreds of runs would otherwise wake them all
    in one turn of the loop, and hold up everything else on it."""

    def __init__(self) -> None:
        self._outcomes: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._lock = threading.Lock()

    def post(self, future: "asyncio.Future[T]", result: T, error: BaseException | None) -> None:
        loop = future.get_loop()
        with self._lock:
            self._outcomes.append((future, result, error))
            is_first = len(self._outcomes) == 1
        try:
            if is_first:
                loop.call_soon_threadsafe(self._deliver, loop)
        except RuntimeError:  # The loop has closed.
            self._outcomes.clear()

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            for _ in range(min(len(self._outcomes), WAKES_PER_TURN)):
                _settle(*self._outcomes.popleft())
            if self._outcomes:
                loop.call_soon(self._deliver, loop)


_outboxes: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Outbox]" = weakref.WeakKeyDictionary()


def _settle(future: "Future[T] | asyncio.Future[T]", result: T, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking: list[Database] = []
_fork_lock = threading.Lock()
finalizing = threading.RLock()
"""Held while a store that nobody uses is closed. A fork at that moment would leave SQLite locked in the child."""


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking.extend(_open)
    for database in _forking:
        database._before_fork()
    finalizing.acquire()


def _after_fork(in_child: bool) -> None:
    finalizing.release()
    while _forking:
        _forking.pop()._after_fork(in_child)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
