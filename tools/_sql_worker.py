"""Runs one query: a request as JSON on standard input, the reply as JSON on standard output.

It is a process of its own because SQLite's memory limit holds for a whole process, and because one call of a
function such as `instr` can run for minutes with no way to interrupt it. It imports only the standard library.
"""

import faulthandler
import json
import sqlite3
import sys
from contextlib import closing, suppress
from typing import Any

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
READING_PRAGMAS = {
    "data_version",
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "table_info",
    "table_list",
    "table_xinfo",
}
READ_ONLY = "The database is read-only. Only SELECT, and pragmas that describe tables, are allowed."


def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    allowed = (
        action in READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in UNSAFE_FUNCTIONS)
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in READING_PRAGMAS)
        # SQLite asks this when it sets up a function such as json_each. It refuses a real update by itself.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def restrict(db: sqlite3.Connection, memory: int) -> None:
    db.text_factory = lambda data: data.decode(errors="replace")
    # Sorting in memory puts it under the limit; on disk it would have none.
    db.executescript(f"PRAGMA hard_heap_limit = {memory}; PRAGMA temp_store = MEMORY; PRAGMA query_only = ON")
    # An R*Tree table prepares its writes when first opened, which the authorizer would refuse.
    for (name,) in db.execute("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'").fetchall():
        with suppress(sqlite3.OperationalError):
            db.execute("SELECT 1 FROM pragma_table_info(?)", (name,)).fetchall()
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.set_authorizer(authorize)


def shortened(cell: object, limit: int) -> object:
    if isinstance(cell, bytes):
        return f"x'{cell.hex()}'" if len(cell) <= 32 else f"[{len(cell):,} bytes]"
    if isinstance(cell, str) and len(cell) > limit:
        return f"{cell[:limit]}[cut: {len(cell):,} characters in all]"
    return cell


def read(cursor: sqlite3.Cursor, rows: int, cell_chars: int, chars: int) -> dict[str, Any]:
    columns = [shortened(column[0], cell_chars) for column in cursor.description or ()]
    kept: list[list[object]] = []
    chars -= len(json.dumps(columns, ensure_ascii=False))
    if chars < 0:
        return {"error": "The result has too many columns to show. Select fewer."}
    for row in cursor:
        cells = [shortened(cell, cell_chars) for cell in row]
        if not kept and len(json.dumps(cells, ensure_ascii=False)) >= chars:  # Short cells say more than no row.
            cells = [shortened(cell, chars // len(row) // 2) for cell in row]
        chars -= len(json.dumps(cells, ensure_ascii=False)) + 1
        if len(kept) == rows or chars < 0:
            return {"columns": columns, "rows": kept, "more": True}
        kept.append(cells)
    return {"columns": columns, "rows": kept, "more": False}


def answer(uri: str, query: str, timeout: float, memory: int, **size: int) -> dict[str, Any]:
    # The caller enforces the time limit. This is for when the caller has been killed.
    faulthandler.dump_traceback_later(timeout + 1, exit=True)
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=timeout / 2, isolation_level=None)) as db:
            restrict(db, memory)
            return read(db.execute(query), **size)
    except MemoryError:
        return {"error": f"The query needs more than the limit of {memory:,} bytes of memory. Narrow it."}
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        message = READ_ONLY if code == sqlite3.SQLITE_AUTH else f"SQLite: {str(error)[:500]}"
        return {"error": message, "busy": code == sqlite3.SQLITE_BUSY}


if __name__ == "__main__":
    json.dump(answer(**json.load(sys.stdin)), sys.stdout)
