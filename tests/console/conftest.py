import pytest

from seawall.durable import GiveUp, Saga
from tests.durable.conftest import kind, new_store, store, url, whole_backoffs
from tests.durable.support import publish, record

__all__ = ["kind", "new_store", "store", "url", "whole_backoffs"]

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def troubled(store, whole_backoffs):
    """Three dead letters of two causes, a retry, a delayed message, a stuck saga and a waiting one.

    It gives the set of what is broken, so that a test can mend it.
    """
    broken = {"mail"}

    @store.handler("order.paid", name="receipts", backoff=3600)
    def send(tx, message):
        if broken and "fails" in message.data:
            raise ConnectionError("the mail server is down")
        if broken:
            raise GiveUp(message.data["error"])
        record(tx, message)

    def give_up(step):
        raise GiveUp("billing answered 500")

    checkout = Saga("checkout").step("reserve", lambda step: "secret-result", undo=give_up)
    store.register(checkout.step("charge", give_up, undo=None).step("ship", print, undo=None))
    trial = store.register(Saga("trial").wait_for("paid"))
    store.migrate()
    publish(store, *({"error": f"no address for order {n}", "card": "secret-card"} for n in (8812, 8813)))
    publish(store, {"error": MARKUP, "card": MARKUP}, id=MARKUP, key=MARKUP)
    publish(store, {"fails": True})
    publish(store, {}, delay=3600)
    with store.engine.begin() as tx:
        store.start(tx, checkout, {"card": "secret-card"}, id="../order/7?&")
        store.start(tx, trial, id="trial-1")
    store.drain()
    return broken
