"""Listing, exporting and deleting runs, and stores that are not what they should be."""

import gc
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from helpers import echo, eventually, recorder, said
from loopback import Loopback, Raw

from fsm_agent import Agent, ModelError, NotFound, Store, StoreError, UsageError
from fsm_agent.store import sqlite
from fsm_agent.testing import ScriptedModel, call

FIXTURES = Path(__file__).parent / "fixtures"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture
def store(make, location):
    """One run of each status, named for it."""
    pay, _ = recorder(approval=True)
    agent = make(
        [call("echo", text="100% é"), "Fine", call("pay", amount=1), call("pay", amount=2)], echo, pay, store=location
    )
    for run_id in ("done", "paused", "cancelled"):
        agent.run(f"The {run_id} task, 100%" if run_id == "done" else f"Task {run_id}", run_id=run_id)
    agent.store.cancel("cancelled")
    agent.fork("done", at=2, new_id="running")
    return Store(location)


def ids(runs):
    return [run.id for run in runs]


def test_runs_are_listed_newest_first_and_filtered(store):
    assert ids(store.runs()) == [run.status for run in store.runs()] == ["running", "cancelled", "paused", "done"]
    assert ids(store.runs(limit=2, offset=1)) == ["cancelled", "paused"]
    assert ids(store.runs(search="%")) == ["running", "done"] and ids(store.runs(search="TASK P")) == ["paused"]
    assert ids(store.runs(forked_from="done")) == ["running"]
    [listed] = store.runs(status="done")
    assert (listed.answer, listed.steps, listed.usage) == ("Fine", store.get("done").steps, store.get("done").usage)
    for missing in ("nothing", "' OR 1=1 --", "a\0b", None):
        with pytest.raises(NotFound):
            store.get(missing)


def test_an_export_imports_whole(store, tmp_path, make):
    other = Store(tmp_path / "other.db")
    for run in store.runs():
        store.export(run.id, tmp_path / "run.json")
        copy = other.import_run(tmp_path / "run.json")
        assert (copy.steps, copy.trace, copy.status, copy.usage) == (run.steps, run.trace, run.status, run.usage)
        assert other.export(run.id) == store.export(run.id)
    with pytest.raises(UsageError, match="already"):
        other.import_run(store.export("done"))
    pay, effects = recorder(approval=True)
    other.approve(other.pending()[0].id)
    assert (make(["Paid"], pay, store=other).resume("paused").answer, effects) == ("Paid", [1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_that_windows_saved_imports(make, tmp_path, encoding):
    agent = make(["Café"])
    document = agent.store.export(agent.run("Go").id)
    (tmp_path / "run.json").write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert Store(":memory:").import_run(tmp_path / "run.json").answer == "Café"


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda document: document.pop("fsm_agent_format"), "not an exported run"),
        (lambda document: document.update(fsm_agent_format=99), "newer"),
        (lambda document: document["steps"].pop(2), "step 3 is missing"),
        (lambda document: document["steps"][2].update(kind="os.system"), "damaged"),
        (lambda document: document["steps"][3]["fact"].update(index=7), "damaged"),
        (lambda document: document.update(steps=[]), "damaged"),
    ],
)
def test_a_spoiled_export_is_refused(make, spoil, error):
    agent, target = make([call("echo", text="a"), "Fine"], echo), Store(":memory:")
    spoil(document := agent.store.export(agent.run("Go").id))
    with pytest.raises((UsageError, StoreError), match=error):
        target.import_run(document)
    assert target.runs() == []


def test_an_import_brings_no_approval(make):
    pay, effects = recorder(approval=True)
    agent = make([call("pay", amount=1), "Paid"], pay)
    agent.store.approve(agent.run("Go", run_id="r").pending[0].id)
    agent.resume("r")
    document = agent.store.export("r")
    del document["steps"][5:]
    other = make([], pay, store=":memory:")
    assert document["steps"][-1]["kind"] == "Resumed"
    assert other.resume(other.store.import_run(document).id).status == "paused" and effects == [1]


def test_pruning_spares_paused_and_running_runs(store):
    assert store.prune(timedelta(days=1)) == []
    assert sorted(store.prune(timedelta(), dry_run=True)) == ["cancelled", "done"]
    assert (store.prune(status="cancelled"), store.prune(timedelta())) == (["cancelled"], ["done"])
    assert ids(store.runs()) == ["running", "paused"] and store.get("running").steps[0].setup.tools
    for mistake in ({}, {"status": "paused"}, {"older_than": 30}):
        with pytest.raises(UsageError):
            store.prune(**mistake)


def test_deleting_removes_the_text_from_the_files(make, tmp_path):
    make(["Kept"]).run("Another run")
    agent = make([call("pay", text="SECRET " * 3000), "SECRET"], recorder()[0], instructions="SECRET")
    agent.store.delete(agent.run("SECRET").id)
    # Read in another process: closing a handle on the database would drop this one's locks.
    grep = "import sys; sys.exit(any(b'SECRET' in open(f'runs.db{end}', 'rb').read() for end in ('', '-wal')))"
    assert subprocess.run([sys.executable, "-c", grep], cwd=tmp_path).returncode == 0
    assert [run.answer for run in agent.store.runs()] == ["Kept"]


def test_an_export_does_not_replace_the_store(make, tmp_path):
    agent = make(["Done"], store=tmp_path / "runs.db")
    run = agent.run("Go")
    with pytest.raises(UsageError, match="replaces only"):
        agent.store.export(run.id, tmp_path / "runs.db")
    assert agent.store.get(run.id).answer == "Done"


def test_the_key_is_in_no_error_and_no_export(tmp_path):
    with Loopback(Raw({"error": {"message": "Bad key sk-very-secret-key"}}, 401)) as server:
        agent = Agent("any", base_url=server.url, api_key="sk-very-secret-key", store=tmp_path / "runs.db")
        with pytest.raises(ModelError) as caught:
            agent.run("Go", run_id="r")
    assert "very-secret" not in f"{caught.value} {agent!r} {agent.store.export('r')} {agent.architecture().dot}"


@posix
def test_the_default_store_is_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = Agent(ScriptedModel(["Fine"]))
    assert "Think" in agent.diagram().dot and os.listdir() == []
    agent.run("Go")
    assert Path(".fsm_agent/.gitignore").read_text() == "*\n"
    files = [path for path in Path(".fsm_agent").rglob("*") if path.name != ".gitignore"]
    assert len(files) >= 4 and not any(path.stat().st_mode & 0o077 for path in files)


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.db").write_text("Dear diary. " * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("CREATE TABLE runs (distance)")
    shutil.copy(FIXTURES / "format-1.db", tmp_path / "newer.db")
    with closing(sqlite3.connect(tmp_path / "newer.db")) as db:
        db.execute("PRAGMA user_version = 99")
    for name, complaint in (("notes.db", "not an fsm-agent"), ("shop.db", "other data"), ("newer.db", "newer version")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=complaint):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(StoreError, match="folder"):
        Store(tmp_path)


def test_a_full_disk_is_a_clear_error_and_no_tool_runs_unrecorded(make):
    pay, effects = recorder()
    agent = make([["x" * 200_000, call("pay", amount=1)], call("pay", amount=1), "Paid"], pay)

    def room(pages):
        agent.store.database.write(lambda tx: tx.execute(f"PRAGMA max_page_count = {pages}").fetchall())

    room(25)
    with pytest.raises(StoreError, match="full"):
        agent.run("Go", run_id="r")
    assert effects == []
    room(100_000)
    assert (agent.resume("r").answer, effects) == ("Paid", [1])


def test_a_start_is_synced_before_its_side_effect(make, monkeypatch):
    commits, transaction = [], sqlite.SQLite._transaction
    monkeypatch.setattr(sqlite.SQLite, "_transaction", lambda db, sync: commits.append(sync) or transaction(db, sync))

    def pay() -> bool:
        return commits[-1]

    assert said(make([call("pay"), "Done"], pay).run("Go"), "observation") == ["true"] and commits[-1]


def test_a_store_that_nobody_holds_lets_go_of_its_thread_and_files(tmp_path):
    Agent(ScriptedModel(["Fine"]), store=tmp_path / "runs.db").run("Go")
    eventually(lambda: not any(thread.name == "fsm-agent store" for thread in threading.enumerate()))
    gc.collect()
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["runs.db"]


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-*.db")), ids=lambda path: path.name)
def test_a_store_of_each_released_format_opens_whole_and_resumes(fixture, tmp_path, make):
    store = Store(shutil.copy(fixture, tmp_path / "old.db"))
    expected = json.loads(fixture.with_suffix(".json").read_text())
    for run in store.runs():
        found = {"status": run.status, "answer": run.answer, "trace": run.trace, "pending": ids(run.pending)}
        found |= {"messages": [message.content for message in run.messages], "tokens": run.usage.total_tokens}
        assert found == expected.pop(run.id)
        assert len(run.replay()) == run.seq and run.diagram().dot
    assert expected == {}
    pay, effects = recorder(approval=True)
    store.approve(store.get("paused").pending[0].id)
    assert (make(["Paid"], pay, store=store).resume("paused").answer, effects) == ("Paid", [1])


def test_after_a_process_has_ended_the_file_alone_is_the_store(tmp_path):
    code = """if True:
        from fsm_agent import Agent, testing
        agent = Agent(testing.ScriptedModel(["Fine"]), store="runs.db")
        agent.run("Go")
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["runs.db"]


def test_a_store_that_was_deleted_takes_no_side_effect(make, tmp_path):
    pay, effects = recorder()
    agent = make(["Hi", call("pay", amount=1), "Done"], pay, store=tmp_path / "gone" / "runs.db")
    agent.run("Go")
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(StoreError, match="No such file"):
        agent.run("Go")
    assert effects == []
