"""The lease, the handler's own transaction and the tombstone, on each database."""

import contextlib
import math
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall import idempotency
from seawall.durable._db.sql import BATCH
from seawall.durable._idempotency import table
from seawall.durable._idempotency.events import KeyOverrun, KeyTrouble
from seawall.durable._idempotency.lease import Lease
from tests.durable.support import effect, effects, effects_in, of_type, on_servers, on_sqlite
from tests.idempotency.sites import Gate, charge, column, is_replay, on_asgi, on_wsgi, refusal, set_every_key
from tests.support.processes import wait_until


def answer_after_409(site, *arguments, **options):
    return wait_until(lambda: (each := site.post(*arguments, **options)).status_code != 409 and [each])[0]


def billing(store, undos, forward=None):
    """/refunds undoes the key in its body."""

    def handle(path, body):
        if path != "refunds":
            return forward() if forward else charge(store, idempotency.current().key)
        with Session(store.engine) as tx, tx.begin():
            undos.append(undo := idempotency.current().undo(tx, body.decode()))
            if undo:
                tx.execute(sa.delete(effects).where(effects.c.what == body.decode()))
        return b"refunded", 200, []

    return handle


def refund(site, key="k", own_key=None, **options):
    return site.post(own_key or f"undo-{key}", key.encode(), path="/refunds", **options)


@on_wsgi
def test_the_transaction_decides_whether_the_handler_runs_again(new_site, store):
    steps = iter([lambda: 1 / 0, lambda: charge(store, before_commit=lambda: 1 / 0), lambda: charge(store) and 1 / 0])
    site = new_site(lambda *_: next(steps)(), atomic=True)
    assert [site.post().status_code for _ in range(3)] == [500] * 3
    again = site.post()
    assert (again.status_code, again.json(), effects_in(store)) == (201, {"committed": True}, ["charge"])


@on_sqlite
def test_what_a_handler_returns_after_its_commit_is_what_is_replayed(new_site, store):
    gate = Gate()
    site = new_site(lambda *_: [charge(store), gate.stop()][0])
    first = site.start()
    gate.wait()
    assert refusal(site.post()) == (409, "key_in_use")
    gate.open()
    assert first.result().content == site.post().content == b"charged"


@on_wsgi
def test_a_slow_handler_keeps_its_lease(new_site, new_store):
    gate = Gate()
    store = new_store(lease=0.6)
    site = new_site(lambda *_: gate.stop() or (b"ok", 200, []), store)
    first = site.start()
    gate.wait()
    [first_lease] = column(store, "leased_until")
    wait_until(lambda: column(store, "leased_until")[0] > first_lease + 600, timeout=30)
    store._database.lease = 600  # From the next renewal on, no stall can let the lease run out.
    wait_until(lambda: column(store, "leased_until")[0] > first_lease + 600_000, timeout=30)
    assert refusal(site.post()) == (409, "key_in_use")
    gate.open()
    assert (first.result().status_code, len(site.runs)) == (200, 1)


@on_servers
@on_wsgi
@pytest.mark.parametrize("atomic", [False, True])
def test_a_key_stays_claimed_while_its_transaction_outlasts_the_lease(new_site, store, atomic):
    def handle(*_):
        set_every_key(store, leased_until=0)  # The row is about to be locked, and then its lease cannot be renewed.
        return charge(store, before_commit=gate.stop)

    gate, site = Gate(), new_site(handle, atomic=atomic)
    first = site.start()
    gate.wait()
    meanwhile = site.post()
    gate.open()
    assert (first.result().status_code, refusal(meanwhile), len(site.runs)) == (201, (409, "key_in_use"), 1)


@on_servers
@on_wsgi
def test_a_key_whose_late_transaction_commits_while_it_is_read_does_not_pass_for_a_crash(new_site, store, monkeypatch):
    def handle(*_):
        set_every_key(store, leased_until=0)
        return charge(store, before_commit=gate.stop)

    def read_and_let_it_commit(connection, digest):
        monkeypatch.setattr(table, "read", read)
        record = read(connection, digest)
        gate.open()
        first.result()
        return record

    gate, site, read = Gate(), new_site(handle), table.read
    first = site.start()
    gate.wait()
    monkeypatch.setattr(table, "read", read_and_let_it_commit)
    assert (site.post().status_code, len(site.runs)) == (201, 1)


def test_a_commit_after_a_takeover_is_refused(new_site, store):
    gate, resumed = Gate(), []
    site = new_site(
        lambda *_: gate.stop() or resumed.append(idempotency.current().resumed) or charge(store), atomic=True
    )
    frozen = site.start()
    gate.wait()
    set_every_key(store, leased_until=0)
    assert refusal(site.post(body=b"other")) == (422, "key_reused")
    assert site.post().status_code == 201
    gate.open()
    assert refusal(frozen.result()) == (409, "key_in_use")
    assert (effects_in(store), resumed, site.post().content) == (["charge"], [True, False], b"charged")


@on_sqlite
@on_wsgi
def test_a_late_response_does_not_replace_the_stored_one_and_is_reported(new_site, store, emitted):
    gate, bodies = Gate(), iter([b"second", b"first"])
    site = new_site(lambda *_: gate.stop() or (next(bodies), 200, []), atomic=True)
    frozen = site.start()
    gate.wait()
    set_every_key(store, leased_until=0)
    site.post()
    gate.open()
    assert (frozen.result().content, site.post().content) == (b"first", b"second")
    assert of_type(emitted, KeyOverrun)


@on_sqlite
@on_wsgi
def test_a_response_that_could_not_be_stored_is_stored_later(new_site, monkeypatch, emitted):
    def down(*_):
        raise ConnectionError

    site = new_site()
    with monkeypatch.context() as outage:
        outage.setattr(Lease, "_write_over", down)
        assert [site.post().status_code for _ in range(2)] == [201, 409]
    assert is_replay(answer_after_409(site))
    assert of_type(emitted, KeyTrouble)


@on_sqlite
@on_wsgi
def test_a_body_that_the_database_never_takes_does_not_hold_its_key_for_good(new_site, new_store):
    store = new_store(lease=0.6)
    with store.engine.begin() as tx:
        refuse = "WHEN NEW.body IS NOT NULL BEGIN SELECT RAISE(ABORT, 'packet too large'); END"
        tx.exec_driver_sql(f"CREATE TRIGGER small BEFORE UPDATE ON {table.keys} {refuse}")
    site = new_site(store=store)
    site.post()
    wait_until(lambda: column(store, "state") == [table.DONE], timeout=10)
    assert (refusal(site.post()), len(site.runs)) == ((500, "response_not_kept"), 1)


@on_sqlite
@on_wsgi
@pytest.mark.parametrize(("atomic", "status", "runs"), [(False, 500, 1), (True, 201, 2)])
def test_a_success_whose_transaction_was_rolled_back_is_not_replayed(new_site, store, atomic, status, runs):
    def handle(*_):
        with store.engine.connect() as tx:
            idempotency.current().complete(tx)
            tx.rollback()
        return b"charged", 201, []

    site = new_site(handle, atomic=atomic)
    site.post()
    assert (site.post().status_code, len(site.runs)) == (status, runs)


@on_wsgi
def test_a_charge_and_its_refund_leave_nothing_in_either_order(new_site, store):
    undos = []
    site = new_site(billing(store, undos))
    refund(site, "early")
    assert refusal(site.post("early")) == (410, "key_undone")
    site.post("late")
    refund(site, "late", user="bob")
    assert effects_in(store) == ["late"]
    refund(site, "late")
    refund(site, "late", "once-more")
    assert [(each.effect, bool(each)) for each in undos] == [
        *[("none", False)] * 2,
        ("applied", True),
        ("applied", False),
    ]
    assert (undos[2].response.body, effects_in(store)) == (b"charged", [])
    assert refusal(site.post("late")) == (410, "key_undone")
    assert refusal(site.post("late", b"other")) == (422, "key_reused")


def test_a_slow_charge_that_lands_after_its_refund_charges_nobody(new_site, store):
    gate = Gate()
    site = new_site(billing(store, [], lambda: gate.stop() or charge(store, "k")), atomic=["POST /charges"])
    slow = site.start()
    gate.wait()
    assert refund(site).status_code == 200
    gate.open()
    assert (refusal(slow.result()), effects_in(store)) == ((410, "key_undone"), [])


@on_wsgi
def test_a_refund_waits_for_a_charge_that_is_committing(new_site, store):
    gate, undos = Gate(), []
    site = new_site(billing(store, undos, lambda: charge(store, "k", gate.stop)), atomic=True)
    slow = site.start()
    gate.wait()
    undoing = site.start("undo", b"k", path="/refunds")
    time.sleep(0.1)
    gate.open()
    assert (slow.result().status_code, undoing.result().status_code) == (201, 200)
    assert (undos[0].effect, effects_in(store), site.post().status_code) == ("applied", [], 410)


@on_wsgi
@pytest.mark.parametrize("atomic", [True, False])
def test_charges_that_race_their_refunds_leave_nothing(new_site, store, atomic):
    site, keys = new_site(billing(store, []), atomic=atomic), [f"k{number}" for number in range(12)]
    sent = [
        each for key in keys for each in (site.start(key), site.start(f"undo-{key}", key.encode(), path="/refunds"))
    ]
    assert {each.result().status_code for each in sent} <= {200, 201, 409, 410}
    assert {answer_after_409(site, f"undo-{key}", key.encode(), path="/refunds").status_code for key in keys} == {200}
    assert effects_in(store) == []


@on_sqlite
def test_an_effect_that_nothing_can_stop_is_undone_only_after_it_ends(new_site, store):
    gate, undos = Gate(), []
    site = new_site(billing(store, undos, lambda: gate.stop() or (b"", 502, [])))
    slow = site.start()
    gate.wait()
    assert refusal(refund(site)) == (409, "key_in_use")
    gate.open()
    slow.result()
    assert (refund(site).status_code, undos[0].effect, bool(undos[0])) == (200, "unknown", True)


@on_sqlite
@on_wsgi
def test_a_retry_does_not_hide_that_the_first_try_died(new_site, store):
    gate, undos = Gate(), []
    site = new_site(billing(store, undos, lambda: gate.stop() or (b"", 503, [])))
    dead = site.start()
    gate.wait()
    set_every_key(store, leased_until=0)
    assert [site.post().status_code, refund(site).status_code] == [500, 200]
    assert undos[0].effect == "unknown"
    gate.open()
    dead.result()


@on_servers
@on_wsgi
def test_a_drivers_cursor_can_complete_and_undo(new_site, store):
    undos = []

    def handle(path, body):
        with contextlib.closing(store.engine.raw_connection()) as connection:
            tx = idempotency.Cursor(connection.cursor(), store.engine.name)
            if path == "refunds":
                undos.append(idempotency.current().undo(tx, "k"))
            idempotency.current().complete(tx, body=b"\xff\0%s")
            connection.commit()
        return b"", 500, []

    site = new_site(handle)
    assert [site.post().content for _ in range(2)] == [b"", b"\xff\0%s"]
    refund(site)
    assert (undos[0].response.body, site.post().status_code) == (b"\xff\0%s", 410)


@on_wsgi
def test_expired_keys_are_new_again_and_purged_but_a_running_one_is_not(new_site, store):
    gate = Gate()
    site = new_site(lambda path, body: (path == "slow" and gate.stop()) or (body, 200, []))
    site.keys.renewer._purge_at = math.inf  # or its own purge would race this one
    site.post()
    set_every_key(store, expires_at=0)
    assert [site.post(body=b"new").content for _ in range(2)] == [b"new"] * 2
    slow = site.start("slow", path="/slow")
    gate.wait()
    with store.engine.begin() as tx:
        old = {"state": "done", "effect": "none", "holder": "", "leased_until": 0, "expires_at": 0}
        tx.execute(sa.insert(table.keys), [{"digest": str(number), **old} for number in range(BATCH + 1)])
    set_every_key(store, expires_at=0)
    assert table.purge(store._database) == BATCH + 2
    gate.open()
    slow.result()
    assert is_replay(site.post("slow", path="/slow"))


@on_sqlite
@on_asgi
def test_a_service_with_no_worker_purges_by_itself(new_site, store):
    new_site().post("old")
    set_every_key(store, expires_at=0)
    new_site().post("new")
    wait_until(lambda: len(column(store, "digest")) == 1)


@on_sqlite
@on_wsgi
def test_misuse_is_named(new_site, store):
    def handle(*_):
        claim = idempotency.current()
        with store.engine.begin() as tx:
            for call, text in [
                (lambda: claim.complete(store.engine), "tx must be"),
                (lambda: claim.complete(tx, body=b"x" * 11), "max_response_bytes"),
                (lambda: claim.complete(tx, headers={"a": "b\r\nc: d"}), "printable"),
                (lambda: claim.undo(tx, "k"), "its own key"),
                (lambda: claim.undo(tx, ""), "needs a caller, and a key"),
                (lambda: [claim.complete(tx), claim.complete(tx)], "complete already"),
            ]:
                with pytest.raises((TypeError, ValueError, RuntimeError), match=text):
                    call()
            tx.execute(effect("checked"))
        return b"", 200, []

    new_site(handle, max_response_bytes=10).post()
    assert effects_in(store) == ["checked"]
    with pytest.raises(LookupError, match="add the middleware"):
        idempotency.current()


@on_sqlite
@on_wsgi
def test_a_workers_chores_purge_keys(new_site, store):
    new_site().post()
    set_every_key(store, expires_at=0)
    for maintenance_task in store._maintenance_tasks:
        maintenance_task()
    assert column(store, "digest") == []


def test_a_key_is_not_written_where_it_would_commit_apart_from_the_effect(store):
    autocommit = store.engine.execution_options(isolation_level="AUTOCOMMIT")
    with autocommit.begin() as tx, pytest.raises(ValueError, match="AUTOCOMMIT"):
        idempotency.undo(store, tx, "ada", "k")
