import contextlib
import os
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import sqlalchemy as sa

from seawall._sql.private_names import _while_same_socket
from seawall.durable._db.link import Abandoned, Link
from seawall.durable._worker.transactions import SessionTransaction
from tests.durable.support import effect, effects_in, on_servers


def test_a_cut_during_the_wait_for_sqlites_lock_freezes_nothing_and_keeps_no_lock(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db", connect_args={"timeout": 20})
    transaction = SessionTransaction(engine, timeout=1)
    transaction.open()
    with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as holder, ThreadPoolExecutor() as pool:
        holder.execute("BEGIN IMMEDIATE")
        waiting = pool.submit(transaction.connection)
        time.sleep(0.2)
        began = time.monotonic()
        transaction.abort()
        time.sleep(0.1)
        holder.rollback()
        with pytest.raises(Abandoned):
            waiting.result()
        assert time.monotonic() - began < 10
        holder.execute("BEGIN IMMEDIATE")  # though the handler has not ended
    transaction.close()
    engine.dispose()


@pytest.mark.parametrize(
    "rows", ["SELECT n FROM counted", "SELECT count(*) FROM counted"], ids=["half read", "running"]
)
def test_a_cut_frees_sqlites_lock_whatever_the_handler_is_reading(tmp_path, rows):
    endless = "WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 1e9)"
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")
    transaction = SessionTransaction(engine, timeout=1)
    tx = transaction.open()
    with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=5)) as other, ThreadPoolExecutor() as pool:
        other.execute("PRAGMA journal_mode = WAL")
        tx.execute(sa.text("SELECT 1")).all()
        reading = pool.submit(tx.execute, sa.text(f"{endless} {rows}"))
        time.sleep(0.2)
        transaction.abort()
        other.execute("CREATE TABLE made (n INTEGER)")  # though the handler has not ended
        assert wait([reading], timeout=5).done
    transaction.close()
    engine.dispose()


@pytest.mark.parametrize("kind", ["mariadb"])
@pytest.mark.parametrize("driver", ["pymysql", "MySQLdb"])
def test_a_cut_wakes_a_thread_that_waits_for_mariadb(url, driver):
    pytest.importorskip(driver, reason="MySQLdb comes with the mysqlclient package")
    engine, link = sa.create_engine(sa.make_url(url).set(drivername=f"mysql+{driver.lower()}", query={})), Link()
    connection = link.connect(engine)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(connection.exec_driver_sql, "SELECT SLEEP(15)")
        time.sleep(0.3)
        link.abort()
        with pytest.raises(sa.exc.OperationalError):
            waiting.result()
    link.release(connection)
    engine.dispose()


def test_a_socket_number_that_has_changed_hands_is_not_cut():
    ours, anothers = socket.socketpair()
    with ours, anothers:
        fileno = _while_same_socket(ours.fileno())
        assert fileno() == ours.fileno()
        os.dup2(anothers.fileno(), ours.fileno())
        with pytest.raises(OSError, match="closed"):
            fileno()


@pytest.mark.parametrize("read", ["all", "fetchone", "fetchmany"])
def test_a_result_that_is_read_after_a_cut_raises_and_does_not_come_short(tmp_path, read):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")
    transaction = SessionTransaction(engine, timeout=1)
    tx = transaction.open()
    with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=5)) as other:
        other.executescript("PRAGMA journal_mode = WAL; CREATE TABLE made (n INTEGER)")
        tx.execute(sa.text("INSERT INTO made VALUES (1), (2), (3)"))
        rows = tx.execute(sa.text("SELECT n FROM made"))
        transaction.abort()
        other.execute("BEGIN IMMEDIATE")  # so the rows are gone
        with pytest.raises(sa.exc.OperationalError, match="time for this transaction is up"):
            getattr(rows, read)()
    transaction.close()
    engine.dispose()


@pytest.mark.parametrize("rows", ["SELECT n FROM counted WHERE n < 4", "SELECT count(*) FROM counted"])
def test_a_query_that_a_cut_interrupts_raises(tmp_path, monkeypatch, rows):
    monkeypatch.setattr("seawall.durable._db.link._TIME_TO_END_A_STATEMENT", 0.01)
    endless = "WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n != 1000 OR cut())"
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")
    for _ in range(10):
        transaction = SessionTransaction(engine, timeout=1)
        transaction.open()
        connection = transaction.connection()
        connection.connection.create_function("cut", 0, lambda abort=transaction.abort: abort() or True)
        with pytest.raises(sa.exc.DatabaseError):
            connection.exec_driver_sql(f"{endless} {rows}").all()
        transaction.close()
    engine.dispose()


def test_a_cut_spares_a_connection_that_the_handler_has_given_back(store):
    engine = sa.create_engine(store.engine.url, pool_size=1, max_overflow=0)
    transaction = SessionTransaction(engine, timeout=30)
    with transaction.open().connection():
        pass
    with engine.begin() as anothers:
        anothers.execute(effect("first"))
        transaction.abort()
        time.sleep(0.5)
        anothers.execute(effect("second"))
    transaction.close()
    engine.dispose()
    assert effects_in(store) == ["first", "second"]


@on_servers
def test_a_thread_that_kept_its_connection_cannot_reconnect_and_write_after_a_cut(store):
    engine = sa.create_engine(store.engine.url, isolation_level="AUTOCOMMIT")
    transaction = SessionTransaction(engine, timeout=30)
    kept = transaction.open().connection()
    transaction.abort()
    time.sleep(0.5)
    for _ in range(3):
        with contextlib.suppress(sa.exc.SQLAlchemyError, Abandoned):
            kept.execute(effect("late"))
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            kept.rollback()
    transaction.close()
    engine.dispose()
    assert effects_in(store) == []


@on_servers
@pytest.mark.parametrize("isolation_level", ["AUTOCOMMIT", "READ COMMITTED"])
def test_a_write_on_a_kept_connection_that_has_reconnected_is_still_rolled_back(store, isolation_level):
    engine = sa.create_engine(store.engine.url, isolation_level=isolation_level)
    transaction = SessionTransaction(engine, timeout=30)
    kept = transaction.open().connection()
    kept.invalidate()
    kept.rollback()
    with contextlib.suppress(RuntimeError):
        kept.execute(effect("again"))
    transaction.close()
    engine.dispose()
    assert effects_in(store) == []
