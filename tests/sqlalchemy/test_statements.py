import asyncio
import copy
import os
import time

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

import seawall
import seawall.sqlalchemy
from seawall.sqlalchemy._private_names import await_
from tests.sql.conftest import ASYNC, COUNT_FOREVER, DRIVERS, POSTGRESQL, SERVERS, SQLITE, ask, gives_up, on
from tests.support.processes import free_port, wait_until

PAY = "UPDATE accounts SET balance = balance + 1 WHERE id = {}"


@on(DRIVERS)
def test_a_slow_statement_ends_with_the_deadline_and_its_connection_lives(rig):
    with rig.engine().connect() as connection:
        before, attempts = connection.connection.dbapi_connection, rig.db.stats().attempts
        with gives_up() as caught:
            ask(connection, rig.slow)
        assert isinstance(caught.value, sa.exc.OperationalError)
        assert (rig.db.stats().attempts - attempts, rig.db.stats().timeouts, rig.db.stats().in_flight) == (1, 1, 0)
        assert rig.kind == "sqlite" or rig.sleepers() == 0
        connection.rollback()
        assert ask(connection, "SELECT 7") == 7
        assert connection.connection.dbapi_connection is before


@on(DRIVERS)
def test_a_lock_wait_ends_with_the_deadline_also_in_autocommit(rig):
    engine = rig.engine()
    for variant in engine, engine.execution_options(isolation_level="AUTOCOMMIT"):
        with variant.connect() as connection, rig.locked(), gives_up():
            connection.exec_driver_sql(PAY.format(1))
    assert rig.balances() == [100, 100]
    with engine.begin() as connection:
        connection.exec_driver_sql(PAY.format(1))
    assert rig.balances() == [101, 100]


@on(["psycopg", "aiomysql", "pysqlite"])
def test_the_timeout_holds_without_a_deadline(rig):
    engine = rig.engine(seawall.Dependency("db", timeout=0.5))
    with engine.connect() as connection, gives_up(seawall.AttemptTimeout, after=None) as caught:
        ask(connection, rig.slow)
    assert str(caught.value) == "db: a statement did not answer within the timeout of 500 ms"
    assert copy.copy(caught.value).dependency == "db"


@on(SERVERS)
def test_a_savepoint_is_rolled_back_after_the_deadline_and_the_rest_commits(rig):
    with rig.engine().begin() as connection, rig.locked():
        connection.exec_driver_sql(PAY.format(2))
        savepoint = connection.begin_nested()
        with gives_up(), savepoint:
            connection.exec_driver_sql(PAY.format(1))
    assert rig.balances() == [100, 101]


@on(POSTGRESQL)
def test_a_commit_after_a_swallowed_timeout_does_not_pass_for_a_success(rig):
    engine = rig.engine(pool_size=1)
    with pytest.raises(sa.exc.PendingRollbackError, match="undid the whole"), engine.begin() as connection:
        connection.exec_driver_sql(PAY.format(1))
        with gives_up():
            ask(connection, rig.slow)
    with engine.execution_options(isolation_level="AUTOCOMMIT").begin() as connection:
        connection.exec_driver_sql(PAY.format(2))
        with gives_up():
            ask(connection, rig.slow)
    assert rig.balances() == [100, 101]


@on(SQLITE)
def test_a_database_in_memory_outlives_a_timeout(rig):
    engine = rig.engine(url=rig.url.set(database=":memory:"))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE kept AS SELECT 7")
    with engine.connect() as connection, gives_up():
        ask(connection, rig.slow)
    with engine.connect() as connection:
        assert ask(connection, "SELECT * FROM kept") == 7


@on(ASYNC)
def test_cancellation_at_any_moment_leaves_the_pool_and_the_bulkhead_whole(rig):
    engine = rig.public_engine(pool_size=2, max_overflow=0)

    async def move():
        async with engine.begin() as connection:
            await connection.execute(sa.text(PAY.format(1)))
            await connection.execute(sa.text(PAY.format(2)))

    async def scenario():
        await move()
        for step in range(12):
            task = asyncio.create_task(move())
            await asyncio.sleep(step / 4000)
            task.cancel()
            await asyncio.wait([task])
            await move()

    await_(scenario())
    first, second = rig.balances()
    assert first == second >= 113
    assert rig.db.stats().failures == rig.db.stats().in_flight == engine.pool.checkedout() == 0


@on(DRIVERS)
def test_a_spent_deadline_refuses_statements_but_no_commit_or_rollback(rig):
    with rig.engine().connect() as connection:
        for end in connection.rollback, connection.commit:
            connection.exec_driver_sql(PAY.format(1))
            with seawall.deadline(0):
                with pytest.raises(seawall.DeadlineExceeded) as caught:
                    connection.exec_driver_sql(PAY.format(2))
                end()
            assert not seawall.outcome_unknown(caught.value)
    assert rig.balances() == [101, 100]


@on(["psycopg", "asyncpg", "pymysql"])
def test_connections_and_rollbacks_that_work_do_not_keep_the_breaker_shut(rig):
    breaker = seawall.Breaker(seawall.Consecutive(2), open_for=60)
    engine = rig.engine(seawall.Dependency("db", timeout=20, breaker=breaker), poolclass=sa.NullPool)
    end_own_session = "SELECT pg_terminate_backend(pg_backend_pid())"
    with engine.begin() as under_way:
        under_way.exec_driver_sql(PAY.format(1))
        for _ in range(2):
            with pytest.raises(sa.exc.DBAPIError), engine.begin() as connection:
                ask(connection, "KILL CONNECTION_ID()" if rig.kind == "mariadb" else end_own_session)
        assert rig.db.stats().state == "open"
        with pytest.raises(seawall.CircuitOpen) as caught:
            ask(under_way, "SELECT 1")
        assert isinstance(caught.value, sa.exc.OperationalError) and caught.value.retry_after > 1
    assert rig.balances() == [101, 100]


@on(DRIVERS)
def test_ordinary_work_is_as_before_and_a_bad_statement_is_no_failure(rig):
    class Base(orm.DeclarativeBase): ...

    class Item(Base):
        __tablename__ = "items"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        size: orm.Mapped[int]

    engine = rig.engine(pool_pre_ping=True)
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.add_all([Item(size=0), Item(size=1)])
        session.execute(sa.insert(Item), [{"size": size} for size in range(2, 2100)])
    with orm.Session(engine) as session:
        sizes = sa.select(Item.size).order_by(Item.size)
        assert list(session.scalars(sizes)) == session.scalars(sizes).all() == list(range(2100))
        assert list(session.scalars(sizes.execution_options(yield_per=700))) == list(range(2100))
        with pytest.raises(sa.exc.IntegrityError):
            session.execute(sa.insert(Item).values(id=1, size=0))
    assert rig.db.stats().failures == rig.db.stats().in_flight == 0


@on(DRIVERS)
def test_the_wait_for_the_pool_ends_and_is_not_blamed_on_the_server(rig):
    engine = rig.engine(seawall.Dependency("db", timeout=20), pool_size=1, max_overflow=0)
    engine.dispose()  # which replaces the pool
    with engine.connect(), gives_up(seawall.BulkheadFull) as caught:
        engine.connect()
    assert isinstance(caught.value, sa.exc.TimeoutError) and not seawall.outcome_unknown(caught.value)
    assert (rig.db.stats().failures, rig.db.stats().rejections) == (0, 1)
    with engine.connect() as connection:
        assert ask(connection, "SELECT 7") == 7


@on(SERVERS)
def test_a_refused_connection_is_retried_and_certainly_wrote_nothing(rig):
    db = seawall.Dependency("db", timeout=20, retry=seawall.Retry(base=0.001))
    with pytest.raises((sa.exc.OperationalError, ConnectionRefusedError)) as caught:
        rig.engine(db, rig.url.set(port=free_port())).connect()
    assert db.stats().attempts == db.stats().failures == 3
    assert not seawall.outcome_unknown(caught.value)


@on(["psycopg", "asyncpg", "pymysql"])
def test_a_deadline_that_passes_during_sqlalchemys_first_queries_is_named(rig):
    engine = rig.engine()
    initialize = engine.dialect.initialize

    def too_late(connection):
        with seawall.deadline(0):
            connection.exec_driver_sql("SELECT 1")

    engine.dialect.initialize = too_late
    with pytest.raises(seawall.DeadlineExceeded):
        engine.connect()
    engine.dialect.initialize = initialize
    with engine.connect() as connection:
        assert ask(connection, "SELECT 7") == 7


@on([*POSTGRESQL, *SQLITE])
def test_rows_that_are_computed_as_they_are_fetched_are_bounded_too(rig):
    endless = f"{COUNT_FOREVER} WHERE i < 1500"
    with rig.engine().connect() as connection:
        rows = connection.execution_options(stream_results=True).execute(sa.text(endless))
        assert rows.fetchone() == (1,)
        with gives_up():
            rows.all()
        connection.rollback()
        assert ask(connection, "SELECT 7") == 7


@on(POSTGRESQL)
def test_a_shorter_timeout_of_the_users_own_still_holds(rig):
    with rig.engine().connect() as connection:
        connection.exec_driver_sql("SET LOCAL statement_timeout = 50")
        with pytest.raises(sa.exc.DBAPIError, match="statement timeout"):
            ask(connection, rig.slow)


@on(["psycopg", "asyncpg", "pymysql"])
def test_an_interrupt_that_comes_just_too_late_never_hits_the_next_statement(rig):
    sleep = rig.slow.replace("30", "{}")
    with rig.engine(seawall.Dependency("db", timeout=20, breaker=None)).connect() as connection:
        for step in range(8):
            try:
                with seawall.deadline(0.02):
                    ask(connection, sleep.format(0.016 + step / 1500))
            except seawall.DeadlineExceeded:
                connection.rollback()
            assert not ask(connection, sleep.format(0.015))


@on(SQLITE)
def test_an_interrupted_sqlite_write_cannot_leave_half_a_transaction(rig):
    with rig.engine().connect() as connection:
        connection.exec_driver_sql(PAY.format(1))
        savepoint = connection.begin_nested()
        with gives_up(), savepoint:
            connection.exec_driver_sql(f"UPDATE accounts SET balance = ({rig.slow})")
        for go_on in lambda: connection.exec_driver_sql(PAY.format(2)), connection.commit:
            with pytest.raises(sa.exc.PendingRollbackError, match="undid the whole transaction"):
                go_on()
        connection.rollback()
        assert ask(connection, "SELECT sum(balance) FROM accounts") == 200


@on(SQLITE)
def test_an_unfinished_result_does_not_keep_a_sqlite_interrupt_in_force(rig):
    engine = rig.engine(pool_size=1)
    with engine.connect() as connection:
        rows = connection.execute(sa.text(f"{COUNT_FOREVER} LIMIT 5000"), execution_options={"stream_results": True})
        assert rows.fetchone() == (1,)
        with gives_up():
            ask(connection, rig.slow)
        assert ask(connection, "SELECT 7") == 7
        with pytest.raises(sa.exc.OperationalError, match="before its last row"):
            rows.all()


@on(SQLITE)
def test_a_sqlite_commit_that_waits_for_a_reader_ends_and_leaves_nothing_behind(rig):
    engine = rig.engine(connect_args={"timeout": 25})
    with engine.connect() as connection, rig.plain.connect() as reader:
        reader.exec_driver_sql("BEGIN")
        ask(reader, "SELECT count(*) FROM accounts")
        connection.exec_driver_sql(PAY.format(1))
        with gives_up():
            connection.commit()
    with engine.begin() as connection:
        assert ask(connection, "PRAGMA busy_timeout") == 25_000
    assert rig.balances() == [100, 100]


@on(ASYNC)
def test_the_event_loop_runs_on_and_a_cancelled_statement_stops_on_the_server(rig):
    engine = rig.public_engine()

    async def scenario():
        async with engine.connect() as connection:
            with pytest.raises(TimeoutError) as caught:
                async with asyncio.timeout(0.1):  # needs a loop that is free to fire it
                    await connection.execute(sa.text(rig.slow))
        assert not isinstance(caught.value, seawall.SeawallError)
        async with engine.connect() as connection:
            assert await connection.scalar(sa.text("SELECT 7")) == 7

    began = time.monotonic()
    await_(scenario())
    assert time.monotonic() - began < 10
    assert rig.db.stats().failures == rig.db.stats().in_flight == 0
    assert rig.kind == "sqlite" or wait_until(lambda: rig.sleepers() == 0, timeout=15)


@on(["asyncpg"])
def test_those_who_wait_for_the_pool_do_not_take_the_slots_of_those_who_hold_it(rig):
    db = seawall.Dependency("db", timeout=20, bulkhead=seawall.Bulkhead(2))
    engine = rig.public_engine(db, pool_size=2, max_overflow=0)

    async def pay():
        async with engine.begin() as connection:
            await connection.execute(sa.text(PAY.format(1)))

    async def crowd():
        await asyncio.gather(*(pay() for _ in range(30)))

    await_(crowd())
    assert rig.balances() == [130, 100]


@on(["pysqlite"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_watchdog_of_its_own(rig):
    engine = rig.engine()
    with engine.connect() as connection:
        ask(connection, "SELECT 1")
    if not (child := os.fork()):
        status = 1
        try:
            engine.dispose(close=False)
            with engine.connect() as connection, gives_up():
                ask(connection, rig.slow)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_wrong_arguments_are_named():
    db, engine = seawall.Dependency("db", timeout=1), sa.create_engine("sqlite://")
    assert seawall.sqlalchemy.protect(seawall.sqlalchemy.protect(engine, db), db) is engine
    with pytest.raises(ValueError, match="'db' already"):
        seawall.sqlalchemy.protect(engine.execution_options(), seawall.Dependency("other", timeout=1))
    with pytest.raises(TypeError, match="Engine or an AsyncEngine, not a str"):
        seawall.sqlalchemy.protect("sqlite://", db)
    with pytest.raises(TypeError, match="Dependency"):
        seawall.sqlalchemy.protect(engine, 0.5)
    other = sa.create_engine("sqlite://")
    other.dialect.driver = "pysqlcipher"
    with pytest.raises(ValueError, match="driver pysqlcipher"):
        seawall.sqlalchemy.protect(other, db)
