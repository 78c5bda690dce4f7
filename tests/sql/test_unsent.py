"""A write is repeated only on proof that it did not commit, and a driver that lacks a private name is refused."""

import types

import freezegun
import pytest
import sqlalchemy as sa

import seawall
from seawall._sql import private_names
from seawall._util.version_checks import UnsupportedVersion
from tests.sql.conftest import in_transaction, on, result_of


@pytest.mark.parametrize("dead", [(), ("do_commit",), ("do_commit", "do_execute", "do_execute_no_params")])
@on(["psycopg2", "asyncpg"])
def test_a_commit_whose_reply_is_lost_is_not_repeated_when_a_hook_is_dead(rig, dead):
    engine = rig.public_engine(seawall.Dependency("db", timeout=20, retry=seawall.Retry(base=0.001), breaker=None))
    dialect = rig.engines[-1].dialect
    for name in dead:
        delattr(dialect, name)
    commit = dialect.do_commit

    def lose_the_reply(connection):
        commit(connection)
        raise ConnectionResetError

    def pay(connection):
        connection.exec_driver_sql("UPDATE accounts SET balance = balance - 1 WHERE id = 1")

    dialect.do_commit = lose_the_reply
    with pytest.raises(ConnectionResetError) as caught:
        result_of(in_transaction(rig, engine, pay)())
    assert (rig.balances()[0], seawall.outcome_unknown(caught.value)) == (99, True)


@pytest.mark.parametrize(("package", "name"), [("asyncpg", "_cancel"), ("pymysql", "_sock"), ("aiomysql", "_writer")])
def test_a_driver_without_a_private_name_is_refused_by_name_and_version(package, name):
    connection = types.new_class("Connection", exec_body=lambda names: names.update(__module__=package))()
    with pytest.raises(UnsupportedVersion, match=rf"{package} \d.*Connection\.{name}"):
        private_names.abortable(connection)


@on(["pysqlite"])
def test_a_wait_for_a_lock_is_a_timeout_in_frozen_time_too(rig, monkeypatch):
    engine = rig.engine()
    monkeypatch.setattr("seawall._sql.runners.BlockingRunner.later", lambda *_: lambda: None)
    with rig.locked(), engine.connect() as connection, freezegun.freeze_time("2040-01-01"):
        with pytest.raises(seawall.DeadlineExceeded), seawall.deadline(0.1):
            connection.execute(sa.text("UPDATE accounts SET balance = 1"))
        connection.rollback()
