"""A store in one SQLite file, or in memory."""

import atexit
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import cast

from fsm_agent.errors import StoreError
from fsm_agent.store import locks
from fsm_agent.store.database import Database, Tx, finalizing
from fsm_agent.store.schema import FORMAT_VERSION, MIGRATIONS, Builder, refuse_newer

APPLICATION_ID = 0x46534D41  # "FSMA"
BUSY_SECONDS = 60
MEMORY = ":memory:"
COMMITS_PER_CHECKPOINT = 32


class _Connection:
    """A connection that is opened on first use and used by one thread at a time."""

    def __init__(self, target: str, *pragmas: str) -> None:
        self.lock = threading.RLock()
        self.synchronous: bool | None = None
        self._target, self._pragmas = target, ("secure_delete = ON", "fullfsync = ON", *pragmas)
        self._open: sqlite3.Connection | None = None

    def get(self) -> sqlite3.Connection:
        if self._open is None:
            self._open = sqlite3.connect(
                self._target, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self.synchronous = None
            for pragma in self._pragmas:
                self._open.execute(f"PRAGMA {pragma}")
        return self._open

    @contextmanager
    def transaction(self, begin: str, sync: bool | None = None) -> Iterator[sqlite3.Connection]:
        with self.lock:
            connection = self.get()
            if sync is not None and sync != self.synchronous:
                connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
                self.synchronous = sync
            connection.execute(begin)
            with connection:
                yield connection

    def close(self) -> None:
        with self.lock:
            if self._open is not None and self._target != MEMORY:
                self._open.close()
                self._open = None


class SQLite(Database):
    errors = (sqlite3.Error,)

    def __init__(self, path: Path | None) -> None:
        self.label = str(path or MEMORY)
        self._file = path and path.stat()
        self._locks = path and path.with_name(f"{path.name}-owners")
        self._commits = 0
        self._lock: locks.OwnerLock | None = None
        # The writer appends, so it seldom reads a page again.
        self._writer = _Connection(f"{path.as_uri()}?mode=rw" if path else MEMORY, "cache_size = 128")
        self._reader = _Connection(f"{path.as_uri()}?mode=rw") if path else self._writer
        weakref.finalize(self, _finalize, self._reader, self._writer).atexit = False
        super().__init__()
        with self.translated():
            if self._version() < FORMAT_VERSION:
                self._migrate()

    def _version(self) -> int:
        try:
            application, version, objects = self._writer.get().execute(
                "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()  # fmt: skip
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            raise StoreError(f"{self.label} is not an fsm-agent store: it is no SQLite database.") from None
        if application != APPLICATION_ID and (application or version or objects):
            raise StoreError(f"{self.label} is not an fsm-agent store: it holds other data. Name another file.")
        return refuse_newer(version, self.label)

    def _migrate(self) -> None:
        import sqlite_utils

        # A commit writes at least three whole pages, and small ones leave less empty between results.
        self._writer.get().execute("PRAGMA page_size = 1024")
        self._enable_wal()
        with self._writer.transaction("BEGIN IMMEDIATE", sync=True) as connection:
            db = sqlite_utils.Database(connection, execute_plugins=False)
            for migration in MIGRATIONS[self._version() :]:  # Another process may have come first.
                migration(cast(Builder, db))
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _enable_wal(self) -> None:
        """This one statement does not wait for other processes by itself."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._writer.get().execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _reading(self) -> AbstractContextManager[Tx]:
        return self._reader.transaction("BEGIN")

    def _transaction(self, sync: bool) -> AbstractContextManager[Tx]:
        # SQLite would go on writing to a file that was deleted, which nobody can open again.
        if sync and self._file and not os.path.samestat(self._file, os.stat(self.label)):
            raise StoreError(f"The store {self.label} was replaced while it was open. Open it anew.")
        return self._writer.transaction("BEGIN IMMEDIATE", sync)

    def _between_commits(self) -> None:
        """A short log is soon reused, and overwriting a file syncs faster than growing it. After a commit with no
        sync, a run usually waits for its model, so this costs it nothing."""
        self._commits += 1
        if self._commits >= COMMITS_PER_CHECKPOINT and not self._writer.synchronous:
            self._commits = 0
            with suppress(sqlite3.Error), self._writer.lock:  # The next commit will report it.
                self._writer.get().execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def owner(self, tx: Tx) -> str:
        if self._locks is None:
            return MEMORY
        self._lock = self._lock or locks.OwnerLock(self._locks)
        return self._lock.name

    def _holds_lock(self, tx: Tx, owner: str) -> bool | None:
        if self._locks is None or (self._lock and self._lock.name == owner):
            return None
        return locks.is_held(self._locks, owner)

    def _epochs_held(self) -> set[int]:
        with self.translated(), self._writer.transaction("BEGIN") as tx:
            return {epoch for (epoch,) in tx.execute("SELECT epoch FROM runs WHERE owner = ?", (self.owner(tx),))}

    def scrub(self) -> None:
        with self.translated(), self._reader.lock, self._writer.lock:
            deadline = time.monotonic() + BUSY_SECONDS
            while self._writer.get().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise StoreError(f"Deleted, but a long read in another process keeps the text in {self.label}-wal.")
                time.sleep(0.01)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def drop_lock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _before_fork(self) -> None:
        self._reader.lock.acquire()
        self._writer.lock.acquire()
        self.close()

    def _after_fork(self, in_child: bool) -> None:
        self._writer.lock.release()
        self._reader.lock.release()
        if in_child:
            self.drop_lock()
        super()._after_fork(in_child)


def _finalize(*connections: _Connection) -> None:
    with finalizing:
        for connection in connections:
            connection.close()


_by_file: "weakref.WeakValueDictionary[tuple[Path, int], SQLite]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


@atexit.register
def _tidy_up() -> None:
    """The last connection to close folds the log into the file, so that the file alone is the whole store."""
    for database in list(_by_file.values()):
        if not database.leases:
            database.close()
            database.drop_lock()


def open_file(path: Path, create: bool) -> SQLite:
    """One writer and one lock for each file, however many agents of this process use it."""
    path = path.resolve()
    with _opening:
        try:
            if create:
                path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            found = path.stat()
            if path.is_dir():
                raise StoreError(f"{path} is a folder. Name a file, such as {path / 'runs.db'}.")
            if found.st_size == 0:
                path.chmod(0o600)
        except FileNotFoundError:
            raise StoreError(f"There is no store at {path}.") from None
        except OSError as error:
            raise StoreError(f"The store {path} cannot be opened: {error.strerror}.") from error
        database = _by_file[path, found.st_ino] = _by_file.get((path, found.st_ino)) or SQLite(path)
        return database
