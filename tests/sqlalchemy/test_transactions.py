import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

import seawall
from seawall.sqlalchemy import transaction
from seawall.sqlalchemy._private_names import await_
from tests.sql.conftest import DRIVERS, POSTGRESQL, SERVERS, SQLITE, gives_up, in_transaction, on, result_of
from tests.support.processes import free_port

ADD = sa.text("UPDATE accounts SET balance = balance + :amount WHERE id = :id")
TOTAL = sa.text("SELECT sum(balance) FROM accounts")


def database():
    return seawall.Dependency("db", timeout=20, retry=seawall.Retry(base=0.01))


@on(SERVERS)
def test_the_loser_of_a_deadlock_runs_again_and_each_transfer_happens_once(rig):
    engine, runs = rig.public_engine(database()), []
    both_hold_a_lock = asyncio.Barrier(2) if rig.is_async else threading.Barrier(2, timeout=20)
    one_has_both = asyncio.Event() if rig.is_async else threading.Event()

    def move(session, source, target, amount):
        runs.append(source)
        if runs.count(source) > 1:  # or it may take its row back before the winner wakes, and deadlock again
            result_of(one_has_both.wait())
        if rig.kind == "postgresql":
            session.execute(sa.text("SET LOCAL deadlock_timeout = 50"))
        session.execute(ADD, {"id": source, "amount": -amount})
        if runs.count(source) == 1:
            result_of(both_hold_a_lock.wait())
        with session.begin_nested():
            session.execute(ADD, {"id": target, "amount": amount})
        one_has_both.set()
        return amount

    transfer = in_transaction(rig, (async_sessionmaker if rig.is_async else sessionmaker)(engine), move)
    if rig.is_async:
        assert await_(asyncio.gather(transfer(1, 2, 10), transfer(2, 1, 1))) == [10, 1]
    else:
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(transfer, [1, 2], [2, 1], [10, 1])) == [10, 1]
    assert (rig.balances(), len(runs), rig.db.stats().failures) == ([91, 109], 3, 0)


@on(POSTGRESQL)
def test_a_serialization_failure_at_the_commit_is_retried(rig):
    runs = []

    def skewed(connection):
        with rig.plain.connect().execution_options(isolation_level="SERIALIZABLE") as other:
            for each, account in [(connection, 1)] if runs else [(connection, 1), (other, 2)]:
                each.execute(TOTAL)
                each.execute(ADD, {"id": account, "amount": 1})
            other.commit()
        runs.append("reached the commit")

    result_of(in_transaction(rig, rig.public_engine(database(), isolation_level="SERIALIZABLE"), skewed)())
    assert (rig.balances(), len(runs)) == ([101, 101], 2)


@on(SQLITE)
def test_a_stale_sqlite_snapshot_is_retried_until_the_attempts_are_used_up(rig):
    with rig.plain.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    def overtaken(connection):
        connection.exec_driver_sql("BEGIN")
        connection.execute(TOTAL)
        with rig.plain.begin() as other:
            other.execute(ADD, {"id": 2, "amount": 1})
        connection.execute(ADD, {"id": 1, "amount": 1})

    with pytest.raises(sa.exc.OperationalError, match="locked") as caught:
        result_of(in_transaction(rig, rig.public_engine(database()), overtaken)())
    assert "gave up after 3 attempts" in caught.value.__notes__[0]
    assert rig.balances() == [100, 103]


@on(["psycopg", "asyncpg"])
def test_a_transaction_that_was_committed_on_the_way_is_not_repeated(rig):
    engine = rig.public_engine(database())
    pay = in_transaction(rig, engine, lambda connection: connection.execute(ADD, {"id": 1, "amount": 1}))

    def pay_and_lose(connection):
        result_of(pay())
        connection.exec_driver_sql("DO $$ BEGIN RAISE serialization_failure; END $$")

    with pytest.raises(sa.exc.DBAPIError) as caught:
        result_of(in_transaction(rig, engine, pay_and_lose)())
    assert rig.balances() == [101, 100]
    assert "has committed a transaction" in caught.value.__notes__[0]


@on(DRIVERS)
def test_a_timeout_rolls_back_and_is_not_retried(rig):
    def slow(connection):
        connection.execute(ADD, {"id": 1, "amount": 1})
        connection.exec_driver_sql(rig.slow)

    run = in_transaction(rig, rig.public_engine(database()), slow)
    rig.engines[0].connect().close()
    with gives_up():
        result_of(run())
    assert (rig.balances(), rig.db.stats().retries, rig.db.stats().in_flight) == ([100, 100], 0, 0)


@on(["psycopg", "asyncpg"])
def test_a_lost_connection_is_not_retried_but_one_that_never_opened_is(rig):
    lose = in_transaction(
        rig, rig.public_engine(database()), lambda c: c.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
    )
    with pytest.raises(sa.exc.DBAPIError):
        result_of(lose())
    assert (rig.db.stats().retries, rig.db.stats().failures) == (0, 1)
    never_open = in_transaction(rig, rig.public_engine(database(), rig.url.set(port=free_port())), print)
    with pytest.raises((sa.exc.OperationalError, ConnectionRefusedError)) as caught:
        result_of(never_open())
    assert rig.db.stats().attempts == 3 and not seawall.outcome_unknown(caught.value)


@on(SQLITE)
def test_the_failure_of_something_else_is_not_the_databases(rig):
    def calls_out(connection):
        connection.execute(ADD, {"id": 1, "amount": 1})
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        result_of(in_transaction(rig, rig.public_engine(database()), calls_out)())
    assert (rig.balances(), rig.db.stats().retries, rig.db.stats().failures) == ([100, 100], 0, 0)


@on(["psycopg", "asyncpg", "aiomysql", "pysqlite"])
def test_autocommit_is_refused(rig):
    with pytest.raises(ValueError, match="autocommit"):
        result_of(in_transaction(rig, rig.public_engine(isolation_level="AUTOCOMMIT"), print)())


def test_the_signature_leaves_the_session_out_and_misuse_is_named():
    def pay(session, account: int): ...

    async def apay(session): ...

    def rows(session):
        yield

    engine = sa.create_engine("sqlite://")
    assert str(inspect.signature(transaction(engine)(pay))) == "(account: int)"
    with pytest.raises(ValueError, match=r"seawall\.sqlalchemy\.protect"):
        transaction(engine)(pay)(1)
    for function, why in (apay, "must be a plain def"), (rows, "generator"):
        with pytest.raises(TypeError, match=why):
            transaction(engine)(function)
    with pytest.raises(TypeError, match="engine or a session maker"):
        transaction(pay)
