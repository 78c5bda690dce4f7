"""Observe-only mode and scripted faults, through an engine."""

import pytest
import sqlalchemy as sa

import seawall
from seawall.testing import faults
from tests.sql.conftest import DRIVERS, ask, gives_up, in_transaction, on, result_of
from tests.support.processes import free_port

PAY = "UPDATE accounts SET balance = balance + 1 WHERE id = 1"
A_WHILE = {
    "postgresql": "SELECT 7 FROM pg_sleep(0.05)",
    "mariadb": "SELECT 7 + SLEEP(0.05)",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e5) SELECT 7 * min(i) FROM n",
}
ONE_OF_EACH = ["psycopg", "asyncpg", "pymysql", "aiosqlite"]


def observed(timeout=20):
    return seawall.Dependency("db", timeout=timeout, observe_only=True)


@on(DRIVERS)
def test_observing_cuts_and_refuses_nothing(rig):
    with rig.engine(observed(timeout=0.001), pool_pre_ping=True).connect() as connection:
        before = rig.db.stats()
        assert ask(connection, A_WHILE[rig.kind]) == 7
        assert rig.db.stats().would_have["cut_short"] == before.would_have.get("cut_short", 0) + 1
        with seawall.deadline(0):
            connection.exec_driver_sql(PAY)
            connection.commit()
    after = rig.db.stats()
    assert (after.attempts - before.attempts, after.rejections, after.in_flight) == (3, 0, 0)
    assert after.would_have["refuse"] >= 2
    assert rig.balances() == [101, 100]


@on(["psycopg", "asyncpg"])
def test_observing_leaves_the_wait_for_the_pool_to_its_own_timeout(rig):
    engine = rig.engine(observed(), pool_size=1, max_overflow=0, pool_timeout=0.05)
    with engine.connect(), seawall.deadline(0), pytest.raises(sa.exc.TimeoutError, match="QueuePool limit"):
        engine.connect()
    assert (rig.db.stats().would_have, rig.db.stats().rejections) == ({"refuse": 1}, 0)


@on(["psycopg", "asyncpg"])
def test_observing_retries_nothing(rig):
    conflict = "DO $$ BEGIN RAISE serialization_failure; END $$"
    with pytest.raises(sa.exc.DBAPIError):
        result_of(in_transaction(rig, rig.public_engine(observed()), lambda c: c.exec_driver_sql(conflict))())
    assert (rig.db.stats().attempts, rig.db.stats().would_have) == (1, {"retry": 1})
    with pytest.raises((sa.exc.OperationalError, ConnectionRefusedError)):
        rig.engine(observed(), rig.url.set(port=free_port())).connect()
    assert (rig.db.stats().attempts, rig.db.stats().would_have) == (1, {"retry": 1})


@on(ONE_OF_EACH)
def test_scripted_faults_reach_statements_and_commits(rig):
    engine = rig.engine(pool_size=1)
    engine.connect().close()
    for script in ["fail"], ["ok", "fail"]:
        with faults(rig.db, *script), pytest.raises(sa.exc.OperationalError), engine.begin() as connection:
            connection.exec_driver_sql(PAY)
    with engine.connect() as connection, faults(rig.db, "ok", "commit_then_time_out") as script:
        connection.exec_driver_sql(PAY)
        with gives_up() as caught:
            connection.commit()
    assert [attempt.target for attempt in script.attempts] == ["a statement", "the commit"]
    assert (rig.balances(), seawall.outcome_unknown(caught.value), rig.db.stats().in_flight) == ([101, 100], True, 0)


@on(ONE_OF_EACH)
def test_a_scripted_fault_meets_a_transaction_as_a_whole(rig):
    pay = in_transaction(rig, rig.public_engine(), lambda connection: connection.exec_driver_sql(PAY).rowcount)
    with faults(rig.db, "refuse", "ok", "fail") as script:
        assert result_of(pay()) == 1
        with pytest.raises(sa.exc.OperationalError) as caught:
            result_of(pay())
    assert (len(script.attempts), rig.db.stats().failures, rig.balances()) == (3, 2, [101, 100])
    assert seawall.outcome_unknown(caught.value)
