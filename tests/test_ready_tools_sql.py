import sqlite3
from contextlib import closing

import pytest

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.tools import sql_database

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def change(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.fixture
def shop(tmp_path):
    path = tmp_path / "my shop?mode=rw#1 %20 é.db"
    change(
        path,
        '''CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, total REAL);
        INSERT INTO orders VALUES (1, 'thé', 2.5), (2, NULL, 4);
        CREATE TABLE "odd ""name""" ("a b");
        CREATE VIRTUAL TABLE notes USING fts5(body);
        INSERT INTO notes VALUES ('late parcel');
        CREATE VIRTUAL TABLE places USING rtree(id, west, east);''',
    )
    return path


def test_the_description_has_the_schema_and_a_query_gives_rows(shop):
    sql = sql_database(shop)
    assert (sql.name, sql.spec.idempotent) == ("sql", True)
    assert "orders (id INTEGER PRIMARY KEY, item TEXT, total REAL)" in sql.spec.description
    assert sql("SELECT * FROM orders;") == '["id", "item", "total"]\n[1, "thé", 2.5]\n[2, null, 4.0]'
    assert sql('SELECT * FROM "odd ""name"""') == '["a b"]\n(No rows.)'


@pytest.mark.parametrize(
    ("query", "part"),
    {
        "SELECT * FROM notes WHERE notes MATCH 'late'": "late parcel",
        "SELECT * FROM places": "west",
        "SELECT value FROM json_each('[7]')": "[7]",
        "PRAGMA TABLE_INFO(orders)": "total",
        "SELECT name, type FROM pragma_table_info('orders')": '["total", "REAL"]',
        "SELECT x'00ff', zeroblob(5000), CAST(x'ff' AS TEXT)": '["x\'00ff\'", "[5,000 bytes]", "\ufffd"]',
    }.items(),
)
def test_every_way_of_reading_works(shop, query, part):
    assert part in sql_database(shop)(query)


def test_nothing_can_be_written(shop):
    sql, before, other = sql_database(shop), shop.read_bytes(), shop.with_name("other.db")
    for query in [
        "DELETE FROM orders RETURNING id",
        "WITH x AS (SELECT 1) UPDATE orders SET total = 0",
        "INSERT INTO notes VALUES ('x')",
        "UPDATE sqlite_master SET sql = ''",
        "DROP TABLE orders",
        "CREATE TEMP TABLE t (a)",
        f"ATTACH '{other}' AS other",
        f"VACUUM INTO '{other}'",
        "PRAGMA query_only = OFF",
        "PRAGMA journal_mode = WAL",
        "BEGIN EXCLUSIVE",
        "SELECT load_extension('none')",
        "SELECT 1; DELETE FROM orders",
    ]:
        with pytest.raises(ToolError, match=r"read-only|not authorized|one statement|not be modified|no such function"):
            sql(query)
    assert shop.read_bytes() == before
    assert list(shop.parent.iterdir()) == [shop]


def test_rows_cells_and_the_whole_result_are_capped(shop):
    sql = sql_database(shop, max_rows=3, max_cell_chars=50, max_chars=150)
    assert sql(f"{FOREVER} SELECT i FROM n").startswith('["i"]\n[1]\n[2]\n[3]\n(Cut after 3 rows')
    assert "Cut" not in sql(f"{FOREVER} SELECT i FROM n LIMIT 3")
    wide = sql(f"{FOREVER} SELECT hex(zeroblob(500)) AS h FROM n")
    assert "[cut: 1,000 characters in all]" in wide
    assert "Cut after 1 rows" in wide


@pytest.mark.parametrize(
    "query",
    [f"{FOREVER} SELECT count(*) FROM n", "SELECT instr(hex(zeroblob(9000000)), hex(zeroblob(4000000)) || 'x')"],
)
def test_a_slow_query_is_stopped(shop, query):
    with pytest.raises(ToolError, match=r"limit of 0\.3 seconds"):
        sql_database(shop, timeout=0.3)(query)


def test_memory_is_capped(shop):
    with pytest.raises(ToolError, match="bytes of memory"):
        sql_database(shop, max_memory=10_000_000)(f"{FOREVER} SELECT randomblob(99999) FROM n ORDER BY 1")


def test_a_wal_database_is_read_while_another_connection_writes(shop):
    change(shop, "PRAGMA journal_mode = WAL")
    sql = sql_database(shop)
    with closing(sqlite3.connect(shop)) as writer:
        writer.executescript("CREATE TABLE new (a); INSERT INTO new VALUES (1); BEGIN; INSERT INTO new VALUES (2)")
        assert sql("SELECT a FROM new") == '["a"]\n[1]'


def test_a_locked_database_is_a_time_out(shop):
    sql = sql_database(shop, timeout=2)
    with closing(sqlite3.connect(shop)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TimeoutError, match="locked"):
            sql("SELECT * FROM orders")


def test_a_large_schema_is_listed_by_name_with_the_way_to_the_rest(shop):
    columns = ", ".join(f"column_{number} TEXT" for number in range(60))
    change(shop, "".join(f"CREATE TABLE t{number} ({columns});" for number in range(10)))
    description = sql_database(shop).spec.description
    assert '"odd ""name""", "orders"' in description
    assert "pragma_table_info" in description
    assert "column_1" not in description


@pytest.mark.parametrize(
    ("query", "cause"),
    {
        "SELECT x FROM orders": "no such column.*pragma_table_info",
        "SELEC 1": "syntax",
        "": "no result",
        "\0": "null",
    }.items(),
)
def test_a_wrong_query_is_explained(shop, query, cause):
    with pytest.raises(ToolError, match=cause):
        sql_database(shop)(query)


def test_wrong_set_up_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="no database"):
        sql_database(tmp_path / "data.csv")
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UsageError, match="not a database"):
        sql_database(tmp_path / "data.csv")


def test_one_wide_row_is_shown_with_shorter_cells(tmp_path):
    with closing(sqlite3.connect(tmp_path / "wide.db")) as db:
        db.execute("CREATE TABLE t AS SELECT printf('%.2500c', 'x') AS a")
    result = sql_database(tmp_path / "wide.db")("SELECT a, a, a, a, a, a, a, a, 'last' , a FROM t")
    assert result.count("2,500 characters in all") == 9 and "last" in result and len(result) < 16_000
