"""Read-only SQL over a SQLite database."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.options import check_counts, check_seconds
from fsm_agent.toolkit.tool import Tool, tool

WORKER = Path(__file__).with_name("_sql_worker.py")
MAX_QUERY_CHARS = 100_000
SCHEMA_CHARS = 6_000
TABLES = r"FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name"
SCHEMA_HELP = (
    "For the current tables: SELECT name FROM sqlite_master WHERE type IN ('table', 'view'). "
    "For the columns of one: SELECT name, type FROM pragma_table_info('its name')."
)


def sql_database(
    path: str | os.PathLike[str],
    *,
    max_rows: int = 100,
    max_cell_chars: int = 2_000,
    max_chars: int = 16_000,
    max_memory: int = 256_000_000,
    timeout: float = 10,
    name: str = "sql",
    description: str = "Run one read-only SQL query on the user's SQLite database.",
) -> Tool[[str], str]:
    """Make a tool that queries a SQLite file and cannot change it.

    Args:
        path: The database.
        max_rows: Rows in one result.
        max_cell_chars: Longer text in a cell is cut.
        max_chars: Characters of all the rows in one result.
        max_memory: Bytes that SQLite may use for one query.
        timeout: Seconds that one query may take.
        name: The tool's name.
        description: Tells the model what the data is about. The schema is added to it.
    """
    check_counts(max_rows=max_rows, max_cell_chars=max_cell_chars, max_chars=max_chars, max_memory=max_memory)
    check_seconds("timeout", timeout)
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise UsageError(f"There is no database {file}. Give the path of a SQLite file.")
    schema_reader = _Reader(f"{file.as_uri()}?mode=ro")
    try:
        schema = _schema(schema_reader)
    except (ToolError, TimeoutError) as error:
        raise UsageError(f"Cannot read the database {file}. {error}") from None
    reader = _Reader(schema_reader.uri, max_rows, max_cell_chars, max_chars, max_memory, timeout)

    def sql(query: str) -> str:
        """Query the database.

        Args:
            query: One SELECT statement in SQLite's dialect.
        """
        if len(query) > MAX_QUERY_CHARS:
            raise ToolError(f"The query is too long: the limit is {MAX_QUERY_CHARS:,} characters.")
        return _written(reader.run(query))

    return tool(sql, name=name, description=f"{description}\n\n{schema}\n\n{SCHEMA_HELP}", idempotent=True)


@frozen
class _Result:
    columns: list[str]
    rows: list[list[Any]]
    more: bool


@frozen
class _Reader:
    """A database and the limits of a query on it. The defaults suit the schema."""

    uri: str
    rows: int = SCHEMA_CHARS
    cell_chars: int = SCHEMA_CHARS
    chars: int = SCHEMA_CHARS
    memory: int = 256_000_000
    timeout: float = 10

    def run(self, query: str) -> _Result:
        request = json.dumps({"query": query, **asdict(self)}).encode()
        try:
            worker = subprocess.run(
                [sys.executable, "-I", "-S", WORKER], input=request, capture_output=True, timeout=self.timeout
            )
        except subprocess.TimeoutExpired:
            # Not a TimeoutError, which would be retried: the same query would be as slow again.
            raise ToolError(f"The query was stopped at the limit of {self.timeout:g} seconds. Narrow it.") from None
        if worker.returncode:
            raise ToolError(f"The query's process ended with status {worker.returncode}.")
        reply = json.loads(worker.stdout)
        if "error" in reply:
            hint = (
                f". {SCHEMA_HELP}"
                if reply["error"].startswith(("SQLite: no such table", "SQLite: no such col"))
                else ""
            )
            raise (TimeoutError if reply.get("busy") else ToolError)(reply["error"] + hint)
        return _Result(**reply)


def _schema(reader: _Reader) -> str:
    definitions = reader.run(f"SELECT sql {TABLES}")
    if not definitions.more:
        return "\n".join(f"{sql};" for (sql,) in definitions.rows) or "It has no tables yet."
    names = reader.run(f"SELECT name {TABLES}")
    listed = ", ".join('"' + name.replace('"', '""') + '"' for (name,) in names.rows)
    return f"Tables: {listed}{', and more' if names.more else ''}."


def _written(result: _Result) -> str:
    if not result.columns:
        raise ToolError("The query has no result. Give one SELECT statement.")
    lines = [json.dumps(row, ensure_ascii=False) for row in (result.columns, *result.rows)]
    if result.more:
        lines.append(f"(Cut after {len(result.rows)} rows; there are more. Aggregate, select less, or use OFFSET.)")
    elif not result.rows:
        lines.append("(No rows.)")
    return "\n".join(lines)
