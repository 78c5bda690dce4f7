"""A service that pins psycopg2 can use the store without psycopg 3."""

import sys

from seawall.durable import Saga, Store
from tests.durable.support import effects_in, on_postgresql, publish, record


@on_postgresql
def test_messages_and_sagas_need_only_psycopg2(new_store, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "psycopg", None)
        store = new_store(url.replace("+psycopg", ""))
        assert store.engine.driver == "psycopg2"
        store.handler("order.paid", name="books")(record)
        saga, charged = Saga("checkout", version=1, deadline=600), []
        saga.step("charge", lambda step: charged.append(step.input), undo=None, pivot=True)
        store.register(saga)
        store.migrate()
        publish(store, 1, 2, key="order-1")
        with store.engine.begin() as tx:
            store.start(tx, saga, {"cents": 5})
        store.drain()
        assert (effects_in(store), charged) == (["1", "2"], [{"cents": 5}])


def test_without_psycopg_the_async_engine_is_asyncpg_and_keeps_tls(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    engine = Store("postgresql+psycopg2:///shop?sslmode=verify-full").async_engine
    assert (engine.driver, engine.url.query) == ("asyncpg", {"ssl": "verify-full"})
