"""The default breaker, around a real database."""

import pytest
import sqlalchemy as sa

import seawall
import seawall.events
from seawall.testing import faults
from tests.sql.conftest import ask, on

pytestmark = pytest.mark.waits


def open_the_breaker(rig, engine):
    with engine.connect() as connection, faults(rig.db, then=TimeoutError):
        for _ in range(3):
            with pytest.raises((TimeoutError, sa.exc.DBAPIError)):
                ask(connection, "SELECT 1")
            connection.rollback()
    assert rig.db.stats().state == "open"


@pytest.fixture
def waits():
    heard = []
    stop = seawall.events.subscribe(lambda event: isinstance(event, seawall.events.Waited) and heard.append(event))
    yield heard
    stop()


@on(["psycopg", "asyncpg"])
def test_a_new_transaction_waits_for_recovery(rig):
    open_the_breaker(rig, engine := rig.engine())
    with engine.connect() as connection:
        assert ask(connection, "SELECT 1") == 1
    assert (rig.db.stats().state, rig.db.stats().rejections) == ("closed", 0)


@on(["psycopg", "asyncpg"])
def test_a_transaction_that_holds_locks_is_not_held_back(rig, waits):
    engine = rig.engine()
    with engine.begin() as holder:
        holder.exec_driver_sql("UPDATE accounts SET balance = 1 WHERE id = 1")
        open_the_breaker(rig, engine)
        holder.exec_driver_sql("UPDATE accounts SET balance = 2 WHERE id = 2")
    assert (rig.balances(), waits) == ([1, 2], [])
