"""With no options set, no repeat doubles an effect, no client is told to retry in vain, and no secret is stored."""

import json
from base64 import b64decode, b64encode

import pytest
import sqlalchemy as sa

import seawall
from seawall import idempotency
from tests.durable.support import on_sqlite
from tests.idempotency.sites import Gate, column, is_replay, on_wsgi, refusal, set_every_key

pytestmark = on_sqlite


def test_a_key_whose_process_died_is_an_unknown_outcome(new_site, store):
    gate = Gate()
    site = new_site(lambda *_: gate.stop() or (b"charged", 201, []))
    first = site.start()
    gate.wait()
    set_every_key(store, leased_until=0)
    again = site.post()
    assert (refusal(again), again.headers["x-should-retry"]) == ((500, "outcome_unknown"), "false")
    with store.engine.connect() as tx:
        assert idempotency.undo(store, tx, "ada", "k").effect == "unknown"
    gate.open()  # it was only frozen, so its response is still stored
    assert (first.result().status_code, site.post().content, len(site.runs)) == (201, b"charged", 1)


@on_wsgi
def test_a_claim_whose_reply_was_lost_does_not_pass_for_a_crash(new_site, store):
    site, lost = new_site(), []

    @sa.event.listens_for(store._database.bookkeeping, "after_cursor_execute")
    def lose_the_reply(connection, cursor, statement, *_):
        if statement.startswith("INSERT") and not lost:
            lost.append(statement)
            raise ConnectionResetError

    assert refusal(site.post()) == (503, "keys_unavailable")
    for task in list(site.keys.renewer._unsettled.values()):
        task.block(30)
    assert (site.post().status_code, len(site.runs)) == (201, 1)


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize("atomic", [False, True])
def test_a_refused_call_says_retry_after_only_if_a_repeat_will_run(new_site, side, atomic):
    payments = seawall.Dependency("payments", timeout=1)
    site = new_site(
        lambda *_: payments.call(lambda: (b"paid", 201, []), idempotent=False, thread=False),
        atomic=atomic,
        **{side: {"timeout": 30}},
    )
    outage = seawall.override("payments", "open", lasting=60, reason="a test")
    first = site.post()
    outage.lift()
    assert (first.status_code, "retry-after" in first.headers) == (503, atomic)
    assert site.post().status_code == (201 if atomic else 503)


@pytest.mark.parametrize(
    ("status", "says_retry_after", "runs"), [(403, True, 2), (409, True, 2), (500, False, 1), (202, True, 1)]
)
def test_a_handlers_own_retry_after_is_kept_to(new_site, status, says_retry_after, runs):
    site = new_site(lambda *_: (b"later", status, [("Retry-After", "5")]))
    assert ["retry-after" in site.post().headers for _ in range(2)] == [says_retry_after] * 2
    assert len(site.runs) == runs


def test_a_response_is_replayed_whole_but_cannot_be_read_from_the_database(new_site, store):
    site = new_site(lambda *_: (b"token=HUNTER2", 201, [("Set-Cookie", "session=HUNTER2")]))
    site.post()
    again = site.post()
    assert is_replay(again) and (again.content, again.headers["set-cookie"]) == (b"token=HUNTER2", "session=HUNTER2")
    for stored in column(store, "headers") + column(store, "body"):
        assert "HUNTER2" not in stored and b"HUNTER2" not in b64decode(stored.partition(":")[2])


@on_wsgi
def test_a_response_that_was_stored_before_encryption_is_replayed(new_site, store):
    site = new_site()
    site.post()
    set_every_key(store, headers=json.dumps([["location", "/charges/7"]]), body=b64encode(b"plain").decode())
    again = site.post()
    assert (again.status_code, again.content, again.headers["location"]) == (201, b"plain", "/charges/7")
