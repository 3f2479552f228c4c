"""A connection to PostgreSQL that opens on first use, and again after the server has dropped it."""

import itertools
import os
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import psycopg

from fsm_agent.store.postgres_url import Address

SCHEMA = "fsm_agent"

# A plan is kept, and one that scans a table while it is small would go on doing so after a burst has filled it.
PLANNING = f"SET search_path = {SCHEMA}; SET enable_seqscan = off; SET jit = off"

# The server frees the locks of a machine that has been silent for 25 s, and the rows of a process that froze in a
# transaction. A stricter synchronous_commit than "on" is the administrator's to keep.
_SETTINGS = f"""{PLANNING};
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000; SET idle_in_transaction_session_timeout = '60s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""


@lru_cache(maxsize=512)
def _numbered(sql: str) -> bytes:
    """The server's own placeholders, with which a % needs no escaping."""
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], sql).encode()


class Connection:
    """Used by one thread at a time, which holds `lock`."""

    def __init__(self, address: Address) -> None:
        self.lock = threading.RLock()
        self.connecting = threading.Lock()
        self.owner: str | None = None
        """The name of the advisory lock that this session holds. The next session takes another."""
        self.probed: dict[str, bool] = {}
        """Which other owners were found alive in this transaction."""
        self._address = address
        self._open: psycopg.Connection[Any] | None = None

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        if self._open is None:
            raise psycopg.OperationalError("the connection is closed")
        return self._open.execute(_numbered(sql), parameters) if parameters else self._open.execute(sql.encode())

    def own(self) -> str:
        while self.owner is None:
            key = secrets.randbits(63)
            if self.execute("SELECT pg_try_advisory_lock(?)", (key,)).fetchone()[0]:
                self.owner = str(key)
        return self.owner

    @property
    def lost(self) -> bool:
        return self._open is None or self._open.closed

    @contextmanager
    def transaction(self, begin: str) -> Iterator["Connection"]:
        with self.lock:
            try:
                self._begin(begin)
                yield self
                self.execute("COMMIT")
            except BaseException:
                self._roll_back()
                raise
            finally:
                self.probed.clear()

    def _begin(self, begin: str) -> None:
        try:
            self.execute(begin)
        except psycopg.Error:
            if not self.lost:
                raise
            self.close()
            with self.connecting:
                self._open = psycopg.connect(
                    **self._address.parameters, autocommit=True, cursor_factory=psycopg.RawCursor
                )
            try:
                self.execute(_SETTINGS)
            except BaseException:
                self.close()
                raise
            self.execute(begin)

    def _roll_back(self) -> None:
        try:
            self.execute("ROLLBACK")
        except psycopg.Error:
            self.close()

    def close(self) -> None:
        with self.lock:
            connection, self._open, self.owner = self._open, None, None
            if connection is not None:
                connection.close()

    def disown(self) -> None:
        """In a forked child. Saying goodbye would end the parent's session, and keeping the socket would outlive it."""
        connection, self._open, self.owner = self._open, None, None
        if connection is not None:
            with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), connection.fileno())
            connection.close()
