"""A primary that moves is found again, and one caller's own doing never opens the breaker for the others."""

import contextlib
import socket

import pytest
import sqlalchemy as sa

import seawall
import seawall.events
from tests.sql.conftest import POSTGRESQL, SERVERS, ask, in_transaction, on, result_of

PAY = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"


def quick(timeout=20):
    return seawall.Dependency("db", timeout=timeout, total_timeout=60, retry=seawall.Retry(base=0.001))


@on(POSTGRESQL)
def test_a_transaction_leaves_a_pool_of_connections_to_a_demoted_primary(rig):
    source = rig.public_engine(quick())
    with contextlib.ExitStack() as stack:
        for connection in [stack.enter_context(rig.engines[0].connect()) for _ in range(5)]:
            connection.exec_driver_sql("SET default_transaction_read_only = on")
            connection.commit()
    result_of(in_transaction(rig, source, lambda connection: connection.exec_driver_sql(PAY).rowcount)())
    assert (rig.balances(), rig.db.stats().retries, rig.db.stats().failures) == ([99, 100], 1, 0)


@on(["pymysql", "aiomysql"])
def test_mysqls_read_only_error_drops_the_connection(rig):
    refusal = "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1290, MESSAGE_TEXT = 'running with the --{} option'"
    for option, is_dropped in (("secure-file-priv", False), ("read-only", True)):
        with pytest.raises(sa.exc.DBAPIError) as caught, rig.engine().connect() as connection:
            connection.exec_driver_sql(refusal.format(option))
        assert caught.value.connection_invalidated is is_dropped


@on(POSTGRESQL)
def test_a_callers_own_read_only_transaction_keeps_its_connection(rig):
    with pytest.raises(sa.exc.DBAPIError) as caught, rig.engine().begin() as connection:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        connection.exec_driver_sql(PAY)
    assert not caught.value.connection_invalidated


@on(POSTGRESQL)
def test_a_silent_first_host_does_not_hide_the_second(rig):
    def give_the_second_more_time(event):
        if isinstance(event, seawall.events.Retrying):
            object.__setattr__(db.settings, "timeout", 10)
            db._state.longest_attempt = 10

    db = quick(0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, contextlib.ExitStack() as stack:
        stack.callback(seawall.events.subscribe(give_the_second_more_time))
        hosts = [f"127.0.0.1:{silent.getsockname()[1]}", f"{rig.url.host}:{rig.url.port}"]
        url = rig.url._replace(host=None, port=None).update_query_dict({"host": hosts})
        with rig.engine(db, url).connect() as connection:
            assert ask(connection, "SELECT 1") == 1


@on(SERVERS)
def test_a_callers_own_limits_and_mistakes_are_not_failures(rig):
    engine, own_doing = rig.engine(), [["SELECT * FROM accounts WHERE id = 1 FOR UPDATE NOWAIT"]]
    if rig.kind == "postgresql":
        own_doing += [["SET LOCAL lock_timeout = 1", PAY], ["SET LOCAL statement_timeout = 20", rig.slow]]
    else:
        own_doing += [[f"SET STATEMENT max_statement_time = 0.01 FOR {PAY}"]]
    with rig.locked():
        for statements in own_doing:
            with pytest.raises(sa.exc.DBAPIError), engine.begin() as connection:
                for statement in statements:
                    connection.exec_driver_sql(statement)
    if rig.driver == "psycopg":
        with pytest.raises(sa.exc.DBAPIError, match="number of parameters"), engine.begin() as connection:
            connection.exec_driver_sql(f"SELECT 1 IN ({','.join(['%s'] * 70_000)})", (1,) * 70_000)
    assert rig.db.stats().failures == 0
