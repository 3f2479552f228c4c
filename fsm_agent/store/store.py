"""The public face of the store. It needs none of an agent's code."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from fsm_agent.errors import NotFound, UsageError, needs_extra
from fsm_agent.machine.facts import Verdict
from fsm_agent.machine.messages import valid_text
from fsm_agent.machine.state import Status
from fsm_agent.machine.tasks import Task, user_message
from fsm_agent.options import check_count
from fsm_agent.store import branches, codec, exports, inbox, records, removing, sqlite
from fsm_agent.store.database import Database, T, Tx
from fsm_agent.store.inbox import Pending
from fsm_agent.store.records import Head
from fsm_agent.store.run import Run, loaded, pending_of
from fsm_agent.toolkit.results import as_json

if TYPE_CHECKING:
    from fsm_agent.drawing import Diagram

DEFAULT_FOLDER = ".fsm_agent"

Location = str | os.PathLike[str]


def is_url(location: str) -> bool:
    """Whether a store's location or label names a server, and no file."""
    return "://" in location


def locate(location: Location | None) -> str:
    """A store's URL or absolute path, the defaults applied."""
    if location is None:
        location = os.environ.get("FSM_AGENT_STORE") or Path(DEFAULT_FOLDER, "runs.db")
    if not (isinstance(location, str | os.PathLike) and (text := os.fspath(location)).strip()):
        raise UsageError(f'A store is a path, a postgresql:// URL, a Store or ":memory:", not {location!r}.')
    scheme = text.partition("://")[0]
    if is_url(text) and scheme not in ("postgresql", "postgres"):
        raise UsageError(f"A store cannot be a {scheme}:// URL. Give a SQLite file's path or a postgresql:// URL.")
    return text if is_url(text) or text == sqlite.MEMORY else os.path.abspath(os.path.expanduser(text))


def _open(location: str, create: bool) -> Database:
    if location == sqlite.MEMORY:
        return sqlite.SQLite(None)
    if is_url(location):
        with needs_extra("postgres", "A PostgreSQL store"):
            from fsm_agent.store import postgres
        return postgres.open_url(location, create)
    path = Path(location)
    database = sqlite.open_file(path, create)
    if create and path.parent.name == DEFAULT_FOLDER and not (ignore := path.with_name(".gitignore")).exists():
        ignore.write_text("*\n")
    return database


class Store:
    """Runs and their inbox. Any number of threads and processes may use one store at once."""

    def __init__(self, location: Location | None = None, *, create: bool = True) -> None:
        self.database = _open(locate(location), create)

    def get(self, run_id: str) -> Run[Any]:
        db = self.database

        def load(tx: Tx) -> Any:
            head = records.get(tx, run_id)
            pending = pending_of(tx, head) if head.status == "paused" else []
            return head, records.step_rows(tx, head), pending, db.is_driving(tx, head.owner, head.epoch)

        head, rows, pending, active = db.read(load)
        return loaded(db, head, records.decode(head, *rows), pending, active=active)

    def runs(
        self,
        *,
        status: Status | None = None,
        search: str | None = None,
        parent: str | None = None,
        forked_from: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Run[Any]]:
        """The newest first. `search` looks in the id and the start of the task."""
        _check_selection(status, limit, offset)
        equal = {"status = ?": status, "parent = ?": parent, "forked_from = ?": forked_from}
        tests = {test: valid_text(value) for test, value in equal.items() if value is not None}
        if search:
            escaped = valid_text(search).replace("!", "!!").replace("%", "!%").replace("_", "!_")
            tests["lower(id || ' ' || title) LIKE lower(?) ESCAPE '!'"] = f"%{escaped}%"
        where = " AND ".join(tests) or "TRUE"
        page = (2**62 if limit is None else min(limit, 2**62), min(offset, 2**62))
        return self._select(f"{where} ORDER BY number DESC LIMIT ? OFFSET ?", (*tests.values(), *page))

    def resumable(self, agent: str, run_id: str | None = None) -> list[Run[Any]]:
        """That agent's runs whose process died or whose decisions are all in, the oldest first. Or just that one."""
        where = f"{records.RESUMABLE} AND agent = ?{' AND id = ?' * bool(run_id)} ORDER BY number"
        return [run for run in self._select(where, (agent, *filter(None, [run_id]))) if not run.active]

    def _select(self, where: str, parameters: Sequence[Any]) -> list[Run[Any]]:
        db = self.database

        def load(tx: Tx) -> list[Run[Any]]:
            rows = tx.execute(f"SELECT {records.HEAD_COLUMNS} FROM runs WHERE {where}", parameters).fetchall()
            return [Run(db, head, db.is_driving(tx, head.owner, head.epoch)) for head in map(Head._make, rows)]

        return db.read(load)

    def pending(self) -> list[Pending]:
        """The inbox: every open decision of every run, the oldest first."""
        return self.database.read(inbox.waiting)

    def approve(self, item_id: str, arguments: dict[str, Any] | None = None) -> Pending:
        """Let the call run once: as shown, or with `arguments` in place of those."""
        item = self.database.read(lambda tx: inbox.open_item(tx, item_id))
        if item.kind == "question":
            raise UsageError(f"The item {item_id} is a question. Answer it with resolve, or decline it with reject.")
        return self._decide(item_id, "approve", None if arguments is None else self._checked(item, arguments))

    def reject(self, item_id: str, reason: str = "") -> Pending:
        """Do not run the call. The model is told the reason."""
        return self._decide(item_id, "reject", valid_text(str(reason or "")))

    def resolve(self, item_id: str, result: Any) -> Pending:
        """Supply the result of an interrupted call, or the answer to a question."""
        return self._decide(item_id, "resolve", as_json(result, "The result"))

    def _decide(self, item_id: str, verdict: Verdict, value: Any) -> Pending:
        lock = self.database.lock_rows
        return self._unblock(
            lambda tx: inbox.open_item(tx, item_id).run_id, lambda tx: inbox.decide(tx, item_id, verdict, value, lock)
        )

    def _unblock(self, find_root: Callable[[Tx], str], change: Callable[[Tx], T]) -> T:
        """Make a change after which the outermost run may go on. Its lock lets the last of two such see the first."""
        db = self.database

        def work(tx: Tx) -> T:
            root = records.get(tx, find_root(tx), db.lock_rows)
            result = change(tx)
            db.wake(tx, root.id)
            return result

        return db.write(work)

    def _checked(self, item: Pending, arguments: Any) -> Any:
        """A slip in an edit is refused here, before it uses up the decision."""
        from fsm_agent.toolkit.schemas import validator

        if not isinstance(arguments, dict):
            raise UsageError(f"The arguments must be a dict, not {arguments!r:.80}.")
        arguments = as_json(arguments, "The arguments")
        if (tool := self.get(item.origin)._folded.setup.tools_by_name.get(item.tool)) is None:
            raise UsageError(f"{item.tool} takes no arguments.")
        faults = validator(tool.parameters).iter_errors(arguments)
        kept = {name for name, value in arguments.items() if (name, value) in item.arguments.items()}
        if fault := next((fault for fault in faults if not (fault.path and fault.path[0] in kept)), None):
            place = "".join(f"{part}: " for part in fault.path)
            raise UsageError(f"These cannot replace the arguments of {item.tool}: {place}{fault.message:.300}")
        return arguments

    def cancel(self, run_id: str) -> None:
        """End the run's turn and those of its sub-agents, whoever drives them. A finished run is left as it is."""
        lock = self.database.lock_rows
        self._unblock(lambda tx: records.get(tx, run_id).root, lambda tx: branches.cancel(tx, run_id, lock))

    def fork(self, run_id: str, *, at: int, message: Task | None = None, new_id: str | None = None) -> Run[Any]:
        """A new run with a copy of the steps up to `at`, and `message` as its next turn if that is given."""
        opening = None if message is None else user_message(message)
        head, append, steps, state = self.database.read(lambda tx: branches.fork(tx, run_id, at, opening, new_id))
        self._add([(head, append)])
        pending = self.database.read(lambda tx: inbox.waiting(tx, head.id))
        return loaded(self.database, append.summarised(head), steps, pending, state)

    def export(self, run_id: str, path: Location | None = None) -> exports.Document:
        """The run as JSON-ready data, also written to `path` if that is given."""
        document = self.database.read(lambda tx: exports.export(tx, run_id))
        if path is not None:
            exports.write(Path(path), exports.as_text(document))
        return document

    def import_run(self, source: exports.Source) -> Run[Any]:
        """Store an exported run, given as data or as its file."""
        return self._import(exports.read(source))

    def _import(self, runs: Sequence[exports.Exported]) -> Run[Any]:
        self._add([(run.head, records.prepare(run.steps, run.state)) for run in runs])
        return self.get(runs[0].head.id)

    def _add(self, runs: Sequence[tuple[Head, records.Append]]) -> None:
        def work(tx: Tx) -> None:
            for head, append in runs:
                if not records.insert(tx, head, append):
                    raise UsageError(f"This store already has a run {head.id!r}.")

        self.database.write(work)

    def delete(self, run_id: str) -> None:
        """Remove the run, its sub-agents' runs and their text. Forks have their own copy."""
        removing.delete(self.database, run_id)

    def prune(
        self, older_than: timedelta | None = None, *, status: Status | None = None, dry_run: bool = False
    ) -> list[str]:
        """Delete finished runs whose last step is older than that, and return their ids. Others are spared."""
        return removing.prune(self.database, older_than, status, dry_run)

    def diagram(self, *, status: Status | None = None, limit: int | None = 1_000) -> "Diagram":
        """How often each edge was taken in the newest runs."""
        from fsm_agent.drawing import traffic_diagram

        _check_selection(status, limit)
        chosen = f"SELECT id FROM runs {'WHERE status = ?' * bool(status)} ORDER BY number DESC LIMIT ?"
        parameters = (*filter(None, [status]), 2**62 if limit is None else limit)

        def load(tx: Tx) -> Any:
            of_chosen = f"FROM steps WHERE run_id IN ({chosen})"
            edges = f"SELECT source, dest, guard, count(*) {of_chosen} GROUP BY source, dest, guard"
            setups = f"SELECT body FROM setups WHERE id IN (SELECT setup {of_chosen}) ORDER BY id"
            runs = f"SELECT count(*) FROM ({chosen}) AS chosen"
            return [tx.execute(sql, parameters).fetchall() for sql in (edges, setups, runs)]

        edges, setups, [(runs,)] = self.database.read(load)
        if not runs:
            raise NotFound(f"The store {self.database.label} has no such runs to draw.")
        counts = {(source, dest, guard): count for source, dest, guard, count in edges}
        return traffic_diagram([codec.decode_setup(body) for (body,) in setups], counts, runs)

    def peek(self, run_id: str) -> Run[Any]:
        """Like `get`, but it reads the steps only when they are needed, so it is cheap to poll."""
        db = self.database

        def load(tx: Tx) -> Run[Any]:
            head = records.get(tx, run_id)
            return Run(db, head, db.is_driving(tx, head.owner, head.epoch))

        return db.read(load)

    def close(self) -> None:
        """Close idle connections. That also happens when the store is collected."""
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({self.database.label!r})"


def _check_selection(status: Status | None, limit: int | None, offset: int = 0) -> None:
    if status not in (None, *get_args(Status)):
        raise UsageError(f"A status is one of {', '.join(get_args(Status))}, not {status!r}.")
    check_count("limit", limit or 0, least=0)
    check_count("offset", offset, least=0)
