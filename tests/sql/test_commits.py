"""However a function commits, a conflict afterwards does not run it again."""

import sqlite3

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

import seawall
from seawall._sql.statements import Effect, effect_of
from seawall._util.text import describe_error
from tests.sql.conftest import DRIVERS, in_transaction, on, result_of, run_on_driver

PAY = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"


@pytest.mark.parametrize(
    ("dialect", "sql", "commits"),
    [
        ("postgresql", "commit", True),
        ("postgresql", "/* a /* nested */ one */ -- and a line\n END", True),
        ("postgresql", "UPDATE t SET a = 'x'; COMMIT AND CHAIN;", True),
        ("postgresql", r"SELECT 'a\'; COMMIT", True),
        ("postgresql", "PREPARE TRANSACTION 'x'", True),
        ("postgresql", r"SELECT E'a\'; COMMIT'", False),
        ("postgresql", "SELECT '; COMMIT', \"; COMMIT\" /* ; COMMIT */", False),
        ("postgresql", "DO $body$ BEGIN PERFORM $$;$$; END $body$", False),
        ("postgresql", "SELECT CASE WHEN a THEN 1 END FROM commits", False),
        ("postgresql", "CREATE TABLE t (a int)", False),
        ("mysql", "# why\nCREATE TABLE t (a int)", True),
        ("mysql", "/*!50000 COMMIT */", True),
        ("mysql", "SET @@session.autocommit = 1", True),
        ("mysql", "START TRANSACTION", True),
        ("mysql", "CALL pay()", True),
        ("mysql", "CREATE TEMPORARY TABLE t (a int)", False),
        ("mysql", r"SELECT 'a\'; COMMIT'", False),
        ("sqlite", "END TRANSACTION", True),
        ("sqlite", "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END;", False),
        ("sqlite", "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END; COMMIT", True),
    ],
)
def test_a_commit_is_found_in_sql_and_only_there(dialect, sql, commits):
    assert bool(effect_of(sql, dialect) & Effect.ANY_COMMIT) is commits


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("SELECT transfer(1, 2)", True),
        ('select id, total from billing."Close_Month" (%s)', True),
        ("SELECT pg_notify('paid', '')", True),
        ("SELECT pg_catalog.version()", False),
        ("SELECT * FROM generate_series(1, 3)", False),
        ("SELECT id, settle(id) FROM orders", True),
        ("SELECT count(*) FROM orders WHERE id IN (SELECT generate_invoice (id) FROM due)", True),
        ("WITH due AS (SELECT 1) SELECT * FROM due, LATERAL billing.settle(1)", True),
        ("SET search_path = shop; VALUES (settle(1))", True),
        ("SELECT sum(cents) FILTER (WHERE paid), rank() OVER (ORDER BY (a)) FROM a JOIN b ON (a.id = b.id)", False),
        ("WITH n(i) AS (VALUES (%(a)s)) SELECT i::money_type(2) FROM n, unnest(%s) AS t(j) WHERE NOT (i = j)", False),
        ("SELECT id FROM orders WHERE id IN (1, 2)", False),
        ("SELECT * FROM (SELECT 1) AS one", False),
        ("BEGIN; SELECT settle(1); COMMIT", True),
        ('SELECT "settle-all"(1)', True),
        ("SELECT settle$(1)", True),
        ("SELECT settle /* a /* nested */ comment */ (1)", True),
        ("SELECT -- known as\n settle(1)", True),
        ("SELECT 'a' LIKE 'b' ESCAPE'\\', settle(1)", True),
        ("SELECT billing.json_import(1)", True),
        ("SELECT id FROM users -- the active ones (see below)", False),
        ("""SELECT cents AS "total (net)" FROM orders WHERE kind IN ('Other (misc)', $$a(b)$$, E'\\' c(d)')""", False),
        ("SELECT l2_distance(a, b), public.ST_Distance(c, d), sha512(e) FROM items TABLESAMPLE SYSTEM (1)", False),
        ("SELECT * FROM unnest(%s) WITH ORDINALITY t(id, place)", False),
    ],
)
def test_a_query_that_calls_a_stored_function_is_taken_for_a_write(sql, writes):
    assert (Effect.WRITE in effect_of(sql, "postgresql")) is writes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["'", ";", "commit", "--", "/*", "*/", "\n", " ", '"', "$$"])).map("".join))
def test_quoted_text_neither_hides_a_commit_nor_passes_for_one(text):
    select = "SELECT '" + text.replace("'", "''") + "'"
    for dialect in ("postgresql", "mysql", "sqlite"):
        assert effect_of(select, dialect) is Effect.READ
        assert Effect.COMMIT in effect_of(select + "; COMMIT", dialect)


def conflict():
    error = sqlite3.OperationalError("database is locked")
    error.sqlite_errorname = "SQLITE_BUSY_SNAPSHOT"
    raise sa.exc.OperationalError(None, None, error) from error


def runs_after(rig, engine, work):
    runs = []

    def function(connection):
        runs.append(1)
        work(connection)
        if len(runs) == 1:
            conflict()

    try:
        result_of(in_transaction(rig, engine, function)())
    except sa.exc.OperationalError as error:
        assert "has committed" in error.__notes__[0]
    return len(runs)


@on(DRIVERS)
def test_no_way_to_commit_lets_a_function_run_again(rig):
    engine = rig.public_engine(seawall.Dependency("db", timeout=20, retry=seawall.Retry(base=0.001), breaker=None))
    other = rig.engine(seawall.Dependency("other", timeout=20))

    def in_sql(connection):
        connection.exec_driver_sql(PAY)
        connection.exec_driver_sql("/* done */ COMMIT")

    def on_the_pools_proxy(connection):
        connection.connection.cursor().execute(PAY)
        connection.connection.commit()

    def on_the_driver(connection):
        raw = connection.connection.dbapi_connection
        raw.cursor().execute(PAY)
        raw.commit()

    def and_goes_on(connection):
        on_the_driver(connection)
        connection.connection.cursor().execute("SELECT 1")

    def in_sql_on_the_drivers_cursor(connection):
        cursor = connection.connection.cursor()
        for sql in (PAY, "COMMIT", "BEGIN"):
            cursor.execute(sql)

    def on_the_drivers_own_object(connection):
        connection.exec_driver_sql("SELECT 1").all()
        driver = connection.connection.driver_connection
        for sql in (PAY, "COMMIT", "BEGIN"):
            run_on_driver(rig, driver, sql)

    def in_autocommit(connection):
        with connection.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as second:
            second.exec_driver_sql(PAY)

    def under_another_dependency(connection):
        with other.begin() as second:
            second.exec_driver_sql(PAY)

    def implicitly(connection):
        connection.exec_driver_sql(PAY)
        connection.exec_driver_sql("DROP TABLE IF EXISTS items")

    ways = [in_sql, on_the_pools_proxy, on_the_driver, in_autocommit, under_another_dependency]
    ways += [and_goes_on, in_sql_on_the_drivers_cursor, on_the_drivers_own_object]
    ways += [implicitly] * (rig.kind == "mariadb")
    for paid, way in enumerate(ways, 1):
        assert (way.__name__, runs_after(rig, engine, way), rig.balances()[0]) == (way.__name__, 1, 100 - paid)

    def without_a_commit(connection):
        connection.exec_driver_sql("SELECT 1").all()
        connection.exec_driver_sql(PAY)
        with connection.begin_nested():
            connection.exec_driver_sql("SELECT '; COMMIT'").all()

    assert (runs_after(rig, engine, without_a_commit), rig.balances()[0]) == (2, 99 - len(ways))


@on(DRIVERS)
def test_no_parameter_or_row_is_in_the_description_of_an_error(rig):
    engine, secret = rig.engine(), '4111\'s "card"'
    statements = [
        "INSERT INTO accounts VALUES (CAST(:card AS integer) / 0, :card, :card)",
        "INSERT INTO accounts VALUES (41119, 1), (41119, 1)",
        "INSERT INTO accounts VALUES (:card, 1)",
        "SELECT 1 :card :card",
    ]
    if rig.kind == "postgresql":
        statements.append("DO $$ BEGIN RAISE unique_violation USING MESSAGE = 'card 4111 is taken'; END $$")
    for statement in statements:
        with pytest.raises(sa.exc.DBAPIError) as caught, engine.begin() as connection:
            connection.execute(sa.text(statement), {"card": secret})
        wrapper = RuntimeError(f"could not save: {caught.value}")
        wrapper.__cause__ = caught.value
        for error in (wrapper, caught.value, caught.value.orig):
            assert "4111" not in describe_error(error)
    with pytest.raises(sa.exc.DBAPIError) as caught, engine.begin() as connection:
        connection.exec_driver_sql("SELECT * FROM no_such_table")
    assert "no_such_table" in describe_error(caught.value)
