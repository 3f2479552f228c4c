"""What only PostgreSQL can do wrong. The rest of the store's tests run on both databases."""

import asyncio
import gc
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from conftest import postgres_database
from crashing import fork
from helpers import by_position, echo, eventually, recorder
from postgres_cluster import Cluster, programs

from fsm_agent import AgentError, RunBusy, Store, StoreError, UsageError
from fsm_agent.store import postgres, records
from fsm_agent.store.copying import copy_store
from fsm_agent.testing import call

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'fsm-agent'"


@pytest.fixture
def url():
    with postgres_database() as url:
        yield url


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def drop_connections(url):
    sql(url, f"SELECT pg_terminate_backend(pid, 10000) {OURS}")


def blocked(url):
    return sql(url, f"SELECT 1 {OURS} AND wait_event_type = 'Lock'")


def other_process(url, name="other"):
    """Another spelling of the URL has connections and an owner of its own."""
    return Store(f"{url}?fallback_application_name=fsm-agent&options=-cfsm.copy%3D{name}")


def test_the_applications_own_tables_are_left_alone(make, url):
    sql(url, "CREATE TABLE runs (mine int); CREATE TABLE steps (mine int); INSERT INTO runs VALUES (1)")
    assert make(["Hi"], store=url).run("100% sure?").answer == "Hi"
    assert [run.title for run in Store(url).runs(search="0% s")] == ["100% sure?"]
    assert sql(url, "SELECT * FROM runs") == [(1,)]
    assert Store(url).database is Store(url).database


def test_a_missing_a_foreign_and_a_newer_store_are_refused(url):
    with pytest.raises(StoreError, match="no store"):
        Store(url, create=False)
    sql(url, "CREATE SCHEMA fsm_agent; CREATE TABLE fsm_agent.mine (x int)")
    with pytest.raises(StoreError, match="other data"):
        Store(url)
    sql(url, "DROP TABLE fsm_agent.mine")
    Store(url)
    sql(url, "UPDATE fsm_agent.store_format SET version = 99")
    with pytest.raises(StoreError, match="newer version"):
        Store(url)


@pytest.mark.parametrize(
    "address",
    [
        "me:SECRET@{server}/absent",
        "{server}/absent?password=SECRET",
        "{server}/absent?sslpassword=SECRET&user=me",
        "me:a@SECRET@{server}/absent",
        "me:1/SECRET@{server}/absent",
        "me:SECRET%zz@{server}/absent",
        "me:SECRET@[::1/absent",
        "{server}/absent?password=a&SECRET",
        "{server}?password=SECRET@127.0.0.1",
        "127.0.0.1:SECRET/absent",
        "me:SECRET\udc80@{server}/absent",
    ],
    ids=ascii,
)
def test_no_error_holds_the_password(url, address):
    with pytest.raises(AgentError) as caught:
        Store("postgresql://" + address.format(server=url.split("/")[2].rpartition("@")[2]))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_no_label_holds_the_password(url):
    store = Store(f"{url}?sslpassword=SECRET")
    assert "SECRET" not in f"{store!r} {store.database.label} {store.database.address}"
    assert postgres.postgres_url.parse("postgres://me:SECRET@[::1]:5/a%20b").label == "postgresql://me@[::1]:5/a%20b"


def test_connections_are_bounded_and_let_go(make, url):
    agent = make(by_position(call("echo", text="a"), "Hi"), echo, store=url)
    with ThreadPoolExecutor(30) as pool:
        assert set(pool.map(lambda _, a=agent: a.store.get(a.run("Go").id).answer, range(90))) == {"Hi"}
    assert len(sql(url, f"SELECT 1 {OURS}")) <= 1 + postgres.READERS
    agent.store.close()
    eventually(lambda: not sql(url, f"SELECT 1 {OURS}"))
    assert agent.run("Go").answer == "Hi"
    del agent, pool
    eventually(lambda: gc.collect() >= 0 and not sql(url, f"SELECT 1 {OURS}"))


@pytest.mark.parametrize("then", ["pay", "ask"])
def test_an_owner_that_loses_its_connection_starts_no_tool_and_appends_nothing(make, url, then):
    pay, effects = recorder()
    ask = make(by_position(call("pay", amount=1), "Paid"), pay).as_tool("ask", "Ask.")
    line, stored = call("pay", amount=1) if then == "pay" else call("ask", task="Pay"), []

    def cut_off(request):
        stored.append(Store(url).get("r").seq)
        drop_connections(url)
        return line

    with pytest.raises(RunBusy, match="lost its hold"):
        make([cut_off], pay, ask, store=url).run("Go", run_id="r")
    run = Store(url).get("r")
    assert (effects, [run.seq], run.active) == ([], stored, False)
    assert make([line, "Done"], pay, ask, store=url).resume("r").answer == "Done"
    assert effects == [1]


def test_an_owner_that_loses_its_connection_stops_waiting_for_its_tool(make, url):
    async def hang() -> None:
        drop_connections(url)
        await asyncio.Event().wait()

    agent = make([call("hang")], hang, store=url)
    with pytest.raises(RunBusy):
        agent.run("Go", run_id="r")
    assert agent.resume("r").pending[0].kind == "interrupted"


@pytest.mark.skipif(not programs(), reason="PostgreSQL: install the server")
@pytest.mark.usefixtures("url")
def test_a_crash_of_the_server_forgets_no_started_call(make):
    with Cluster() as cluster:
        agent = make(by_position(call("crash"), "Done"), cluster.crash, store=cluster.url)
        with pytest.raises((StoreError, RunBusy)):
            agent.run("Go", run_id="r")
        eventually(lambda: not os.path.exists(f"{cluster.data}/postmaster.pid"))
        with pytest.raises(StoreError):
            agent.store.runs()
        cluster.start()
        [item] = agent.resume("r").pending
        assert item.kind == "interrupted"
        agent.store.resolve(item.id, "crashed")
        assert agent.resume("r").answer == "Done"


def test_probes_do_not_take_each_other_for_the_owner(make, url):
    def die(request):
        os.kill(os.getpid(), signal.SIGKILL)

    store = Store(url)
    fork(lambda: make(die, store=url).run("Go", run_id="r")).join()
    eventually(lambda: not store.get("r").active)

    def probe_while_probing(tx):
        head = records.get(tx, "r")
        return store.database.is_driving(tx, head.owner, head.epoch), other_process(url).get("r").active

    assert store.database.read(probe_while_probing) == (False, False)


def test_a_forked_child_neither_ends_nor_prolongs_its_parents_hold(make, url):
    store, (wait, release) = Store(url), os.pipe()

    def fork_twice() -> None:
        child = fork(lambda: Store(url).close())
        child.join()
        assert child.exitcode == 0
        fork(os.read, wait, 1)

    def die(request):
        os.kill(os.getpid(), signal.SIGKILL)

    if (pid := os.fork()) == 0:
        try:
            make([call("fork_twice"), die], fork_twice, store=url).run("Go", run_id="r")
        finally:
            os._exit(0)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        eventually(lambda: not store.get("r").active)
        assert not store.get("r").messages[-1].failed
    finally:
        os.write(release, b"x")


def test_a_deadlock_is_retried(make, url):
    for run_id in "ab":
        make([], store=url).submit("Go", run_id=run_id)
    holding = {"a": threading.Event(), "b": threading.Event()}

    def cross(first, second):
        def work(tx):
            records.get(tx, first, " FOR UPDATE")
            holding[first].set()
            holding[second].wait()
            return records.get(tx, second, " FOR UPDATE").id

        return other_process(url, first).database.write(work)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(cross, "ab", "ba")) == ["b", "a"]


def test_a_delete_spares_the_setup_of_a_run_that_is_being_stored(make, url):
    old = make(["Hi"], store=url).run("Go", run_id="old")
    head, append = records.new_head("new", old.steps[0].fact), records.prepare(old.steps, old._folded)
    with ThreadPoolExecutor() as pool:

        def store_slowly(tx):
            records.insert(tx, head, append)
            deleting = pool.submit(other_process(url).delete, "old")
            eventually(lambda: deleting.done() or blocked(url))
            return deleting

        Store(url).database.write(store_slowly).result()
    assert Store(url).get("new").answer == "Hi"


def test_a_copy_is_whole_and_goes_on_where_the_original_stood(make, url):
    pay, effects = recorder(approval=True)
    ask = make(by_position([call("pay", amount=1), call("pay", amount=2)], "Paid"), pay).as_tool("ask", "Ask.")
    agent = make(by_position(call("ask", task="Pay"), "Done"), ask)
    source, target = agent.store, Store(url)
    make(["Here first"], store=target).run("Go", run_id="native")
    source.reject(agent.run("Go \0 \udc80", run_id="z").pending[0].id, "no")
    agent.fork("z", at=2, new_id="a")
    agent.submit("Later", run_id="m")
    assert copy_store(source, target) == 4

    def contents(store):
        return [(run._head._replace(owner=None), store.export(run.id)) for run in store.runs(limit=4)], store.pending()

    assert contents(target) == contents(source)
    agent.store = target
    target.approve(source.pending()[0].id)
    assert (agent.resume("z").answer, effects) == ("Done", [2])
    newest = make(["Hi"], store=target).run("Go")
    assert target.runs()[0].id == newest.id


def test_a_copy_refuses_a_clash_and_a_run_that_is_being_driven(make, url):
    agent, target = make(lambda request: "Hi"), Store(url)

    def copy_now(request):
        with pytest.raises(RunBusy, match="'busy'"):
            copy_store(agent.store, target)
        return "Refused"

    assert make(copy_now).run("Go", run_id="busy").answer == "Refused"
    agent.run("Go", run_id="both")
    make(["Hi"], store=target).run("Go", run_id="both")
    with pytest.raises(UsageError, match="already has the run 'both'"):
        copy_store(agent.store, target)
    assert [run.id for run in target.runs()] == ["both"]
