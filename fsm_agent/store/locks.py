"""Proof that the owner of a run in a SQLite store is alive.

A process that drives runs holds one exclusive lock, on an empty SQLite file of its own. The operating system frees
it when the process dies, and child processes do not inherit it. SQLite's locks work on every platform.
"""

import os
import re
import secrets
import sqlite3
import weakref
from contextlib import closing, suppress
from pathlib import Path

from fsm_agent.store.database import finalizing


class OwnerLock:
    """Make it inside a write transaction of the store, so that no sweep meets a file that is not yet locked."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        for stale in folder.iterdir():
            if not is_held(folder, stale.name):
                with suppress(OSError):
                    stale.unlink()
        self.name = f"{os.getpid()}-{secrets.token_hex(6)}"
        path = folder / self.name
        path.touch(mode=0o600)
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
        self._held = connection, path, os.getpid()
        self._finalizer = weakref.finalize(self, _release, *self._held)
        self._finalizer.atexit = False  # Runs may still be driven while the interpreter shuts down.

    def release(self) -> None:
        if self._finalizer.detach():
            _release(*self._held)


def _release(connection: sqlite3.Connection, path: Path, pid: int) -> None:
    with finalizing:
        connection.close()
    if pid == os.getpid():
        with suppress(OSError):
            path.unlink()


def is_held(folder: Path, name: str) -> bool:
    if not re.fullmatch(r"\d+-[0-9a-f]+", name):
        return False
    try:
        with closing(sqlite3.connect(f"{(folder / name).as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return True
        if (folder / name).exists():
            raise  # Out of file handles, say. Not knowing is no proof of death.
    return False
