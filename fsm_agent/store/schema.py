"""The tables, and the numbered migrations that make them. docs/store.md describes each column."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from fsm_agent.errors import StoreError


class Index(NamedTuple):
    table: str
    columns: tuple[str, ...]
    where: str = ""
    unique: bool = False

    @property
    def sql(self) -> str:
        name = f"{self.table}_by_{'_'.join(self.columns)}"
        where = f" WHERE {self.where}" if self.where else ""
        return f"CREATE {'UNIQUE ' * self.unique}INDEX {name} ON {self.table} ({', '.join(self.columns)}){where}"


class Builder(Protocol):
    """The part of `sqlite_utils.Database` that migrations use, so that one migration serves both databases."""

    def create_table(self, name: str, columns: dict[str, type], *, pk: str | tuple[str, ...]) -> object:
        """A primary key that is one integer column counts up by itself."""

    def execute(self, sql: str) -> object: ...


def _001_runs_steps_and_inbox(db: Builder) -> None:
    def columns(names: str, **other: type) -> dict[str, type]:
        return {name: other.get(name, str) for name in names.split()}

    tokens = dict.fromkeys(("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"), int)
    runs = columns(
        "number id uid agent title status state stop_reason error seq created_at updated_at "
        "owner epoch parent root forked_from forked_at recipe",
        number=int, seq=int, created_at=float, updated_at=float, epoch=int, forked_at=int,
    )  # fmt: skip
    steps = columns("run_id seq source dest guard kind fact at setup inherited", seq=int, at=float)
    inbox = columns(
        "number id run_id root seq kind tool arguments reason created_at verdict value decided_at",
        number=int, seq=int, created_at=float, decided_at=float,
    )  # fmt: skip
    db.create_table("runs", runs | tokens, pk="number")
    db.create_table("steps", steps, pk=("run_id", "seq"))
    db.create_table("setups", columns("id body"), pk="id")
    db.create_table("inbox", inbox, pk="number")
    for index in (
        Index("runs", ("id",), unique=True),
        Index("runs", ("status", "number")),
        Index("runs", ("owner",), "owner IS NOT NULL"),
        Index("runs", ("parent",), "parent IS NOT NULL"),
        Index("runs", ("forked_from",), "forked_from IS NOT NULL"),
        Index("steps", ("setup",), "setup IS NOT NULL"),
        Index("inbox", ("id",), unique=True),
        Index("inbox", ("run_id", "seq")),
        Index("inbox", ("root",), "verdict IS NULL"),
    ):
        db.execute(index.sql)


MIGRATIONS: tuple[Callable[[Builder], None], ...] = (_001_runs_steps_and_inbox,)
"""Number N takes a store from format N - 1 to N. Never edit one that has been released."""

FORMAT_VERSION = len(MIGRATIONS)


def refuse_newer(version: int, label: str) -> int:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{label} has format {version}, from a newer version of fsm-agent; this one reads up to {FORMAT_VERSION}. "
            "Upgrade fsm-agent. Nothing was changed."
        )
    return version
