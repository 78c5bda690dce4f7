"""However a request writes to a protected engine, its deadline does not refuse the writes that follow."""

import contextlib

import pytest
import sqlalchemy as sa

import seawall
from seawall._calls.deadline_only import DeadlineOnlyDependency
from seawall._server.admission import Admission
from tests.sql.conftest import DRIVERS, POSTGRESQL, SERVERS, ask, on, run_on_driver

DEBIT = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"
CREDIT = "UPDATE accounts SET balance = balance + 1 WHERE id = 2"


def credits_after(engine, first):
    """Whether a request whose time runs out after `first(connection)` can still write."""
    request = Admission(timeout=20).arrive("POST", "/", lambda raw: None)
    assert request.admit() is None
    with request:
        with engine.connect() as connection:
            first(connection)
        assert request.trail.has_written is request.is_writing
        if not request.is_writing:
            request._deadline.ends_at = request.arrived
        with contextlib.suppress(seawall.DeadlineExceeded), engine.connect() as connection:
            connection.exec_driver_sql(CREDIT)
            return True
    return False


@on(DRIVERS)
def test_a_write_on_the_drivers_own_cursor_is_an_effect(rig):
    engine = rig.engine(isolation_level="AUTOCOMMIT")

    def on_a_raw_connection(connection):
        with contextlib.closing(engine.raw_connection()) as raw:
            raw.cursor().execute(DEBIT)

    assert not credits_after(engine, lambda connection: ask(connection, "SELECT count(*) FROM accounts"))
    assert credits_after(engine, on_a_raw_connection)
    assert credits_after(engine, lambda connection: connection.connection.dbapi_connection.cursor().execute(DEBIT))
    assert credits_after(engine, lambda connection: run_on_driver(rig, connection.connection.driver_connection, DEBIT))
    assert rig.balances() == [97, 103]


@on(SERVERS)
def test_a_function_deep_in_a_query_is_an_effect(rig):
    body = f"LANGUAGE sql AS '{DEBIT}; SELECT 1'" if rig.kind == "postgresql" else f"BEGIN {DEBIT}; RETURN 1; END"
    with rig.plain.begin() as connection:
        connection.exec_driver_sql(f"CREATE OR REPLACE FUNCTION debit() RETURNS int {body}")
    deep = "SELECT n, 1 + debit() FROM (SELECT 1 AS n) AS one"
    assert credits_after(rig.engine(isolation_level="AUTOCOMMIT"), lambda connection: ask(connection, deep))
    assert rig.balances() == [99, 101]


@on(DRIVERS)
def test_a_write_with_no_deadline_of_its_own_is_an_effect(rig):
    """As under `seawall run`, where the engine has no timeout."""
    engine = rig.engine(DeadlineOnlyDependency("db", observe_only=False), isolation_level="AUTOCOMMIT")

    def in_autocommit(connection):
        with seawall.detached():
            connection.exec_driver_sql(DEBIT)

    def in_a_transaction(connection):
        with seawall.detached():
            connection.execution_options(isolation_level="SERIALIZABLE").exec_driver_sql(DEBIT)
            connection.commit()

    assert credits_after(engine, in_autocommit) and credits_after(engine, in_a_transaction)
    assert rig.balances() == [98, 102]


@on(POSTGRESQL)
def test_a_write_in_autocommit_whose_answer_is_lost_is_an_effect(rig):
    def failing(sql):
        def first(connection):
            with pytest.raises(sa.exc.DBAPIError):
                connection.exec_driver_sql(sql)

        return first

    engine = rig.engine(isolation_level="AUTOCOMMIT")
    assert not credits_after(engine, failing("INSERT INTO accounts VALUES (1, 1)"))
    dies = "PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(20)"
    assert credits_after(engine, failing(f"DO $$ BEGIN {DEBIT}; COMMIT; {dies}; END $$"))
    assert rig.balances() == [99, 101]


@on(["pymysql", "aiomysql"])
def test_a_two_phase_commit_is_an_effect(rig):
    """PostgreSQL has prepared transactions turned off by default."""

    def ending_in(end):
        def first(connection):
            transaction = connection.begin_twophase()
            connection.exec_driver_sql(DEBIT)
            transaction.prepare()
            getattr(transaction, end)()

        return first

    engine = rig.engine()
    assert not credits_after(engine, ending_in("rollback"))
    assert credits_after(engine, ending_in("commit"))
    assert rig.balances() == [99, 100]  # The credit was made, and never committed.
