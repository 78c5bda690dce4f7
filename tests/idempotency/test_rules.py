"""Each safety rule by itself, with no HTTP in between, so that a race can be laid out step by step."""

import contextlib
import gc

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from seawall import idempotency
from seawall._server.request import Request
from seawall.durable._idempotency import table
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.keys import Keys
from seawall.durable._idempotency.lease import Lease
from seawall.durable._idempotency.responses import Ending
from tests.durable.support import on_sqlite
from tests.idempotency.sites import Gate, by_user, column, set_every_key
from tests.support.processes import wait_until

pytestmark = on_sqlite

REQUEST = Request("POST", "/charges", [("Idempotency-Key", "k")], None, None)


@pytest.fixture
def new_keys():
    """They purge only when told to, and renew nothing after the test."""
    made = []

    def make(store, atomic=True):
        made.append(keys := Keys(store, scope=by_user, atomic=atomic))
        keys.renewer._purge_at = float("inf")
        return keys

    yield make
    for keys in made:
        with keys.renewer._lock:
            keys.renewer._held.clear()


@pytest.fixture
def keys(store, new_keys):
    return new_keys(store)


def begin(keys):
    """The claim, or else the status that is sent in the handler's place."""
    claim = keys.screen(REQUEST, "ada")
    answer = keys.begin(claim, REQUEST, "", b"")
    return claim if answer is None else answer.status


def end(claim, status, body=b"made"):
    claim.end(Ending(status, [], body)).future.result(30)


def undo(keys, store):
    with store.engine.begin() as tx:
        return idempotency.undo(store, tx, "ada", "k")


def after_the_last_read(monkeypatch, step):
    """A key whose lease has run out is read twice."""
    original = table.read

    def read(*arguments, unless_locked=False):
        record = original(*arguments, unless_locked=unless_locked)
        if record is None or unless_locked:
            monkeypatch.undo()
            step()
        return record

    monkeypatch.setattr(table, "read", read)


def test_a_request_that_was_taken_over_cannot_commit_while_the_next_still_runs(keys, store):
    frozen = begin(keys)
    set_every_key(store, leased_until=0)
    second = begin(keys)
    with pytest.raises(idempotency.KeyLost), store.engine.begin() as tx:
        idempotency.Claim(frozen).complete(tx)
    with store.engine.begin() as tx:
        idempotency.Claim(second).complete(tx)


@pytest.mark.parametrize("given_as", ["connection", "session", "cursor"])
def test_a_transaction_whose_key_was_lost_does_not_commit_even_if_that_is_caught(keys, store, given_as):
    frozen = begin(keys)
    set_every_key(store, holder="another")
    source = sessionmaker(store.engine) if given_as == "session" else store.engine
    with contextlib.suppress(idempotency.KeyLost), source.begin() as tx:
        store.publish(tx, "charged", 1)
        with contextlib.suppress(idempotency.KeyLost):
            given = idempotency.Cursor(Percent(tx), store._database.dialect) if given_as == "cursor" else tx
            idempotency.Claim(frozen).complete(given)
    with store.engine.begin() as tx:  # The connection is fit for its next user.
        store.publish(tx, "next", 1)
    with store.engine.connect() as tx:
        assert tx.exec_driver_sql("SELECT topic FROM seawall_outbox").scalars().all() == ["next"]


def test_a_cursor_whose_key_was_lost_writes_nothing_more(keys, store):
    if store._database.dialect == "sqlite":
        pytest.skip("SQLite has no read-only transaction")
    frozen = begin(keys)
    set_every_key(store, holder="another")
    with store.engine.begin() as tx:
        with contextlib.suppress(idempotency.KeyLost):
            idempotency.Claim(frozen).complete(idempotency.Cursor(Percent(tx), store._database.dialect))
        with pytest.raises(store.engine.dialect.loaded_dbapi.Error, match=r"(?i)read.only"):
            Percent(tx).execute("DELETE FROM seawall_idempotency_keys")
    set_every_key(store, holder="a third")  # The connection writes again.


class Percent:
    """The driver's cursor, which on SQLite too takes `%s`."""

    def __init__(self, tx):
        self.cursor, self.mark = tx.connection.cursor(), "?" if tx.dialect.name == "sqlite" else "%s"

    def __getattr__(self, name):
        return getattr(self.cursor, name)

    def execute(self, sql, values=()):
        self.cursor.execute(sql.replace("%s", self.mark), values)


def test_a_request_that_was_taken_over_does_not_renew_the_lease_of_the_next(keys, store):
    frozen = begin(keys)
    set_every_key(store, holder="another", leased_until=0)
    with store.engine.begin() as tx:
        tx.execute(table.RENEW, frozen.renewal)
    assert column(store, "leased_until") == [0]


def test_of_two_that_find_a_key_new_only_one_runs(keys, monkeypatch):
    winners = []
    after_the_last_read(monkeypatch, lambda: winners.append(begin(keys)))
    assert begin(keys) == 409 and isinstance(winners[0], Lease)


def test_a_lease_that_is_renewed_at_the_last_moment_is_not_taken_over(keys, store, monkeypatch):
    slow = begin(keys)
    set_every_key(store, leased_until=0)
    after_the_last_read(monkeypatch, lambda: set_every_key(store, leased_until=2**62))
    assert (begin(keys), column(store, "holder")) == (409, [slow.token])


def test_a_commit_at_the_last_moment_is_not_taken_over(keys, store, monkeypatch):
    slow = begin(keys)
    set_every_key(store, leased_until=0)

    def commit():
        with store.engine.begin() as tx:
            idempotency.Claim(slow).complete(tx, status=201)
        set_every_key(store, leased_until=0)

    after_the_last_read(monkeypatch, commit)
    assert begin(keys) == 201


def test_a_running_key_is_not_expired(keys, store):
    running = begin(keys)
    set_every_key(store, expires_at=0)
    assert keys.begin(keys.screen(REQUEST, "ada"), REQUEST, "", b"other").status == 422
    assert column(store, "holder") == [running.token]


def test_an_expired_key_keeps_nothing_of_its_earlier_life(keys, store):
    end(begin(keys), 201)
    set_every_key(store, expires_at=0)
    assert not begin(keys).resumed
    set_every_key(store, leased_until=0)
    assert undo(keys, store).response is None


@pytest.mark.parametrize("how", [lambda keys, store: end(begin(keys), 201), undo], ids=["response", "tombstone"])
def test_a_key_is_kept_for_thirty_days(keys, store, how):
    how(keys, store)
    [expires_at], [written_at] = column(store, "expires_at"), column(store, "leased_until")
    assert (expires_at - written_at, table.purge(store._database)) == (30 * 86_400_000, 0)


def test_a_key_that_is_claimed_anew_during_a_purge_stays(keys, store):
    end(begin(keys), 201)
    set_every_key(store, expires_at=0)
    claims = []

    @sa.event.listens_for(store._database.bookkeeping, "before_cursor_execute")
    def claim_first(connection, cursor, statement, *rest):
        if statement.startswith("DELETE"):
            claims.append(begin(keys))

    assert (table.purge(store._database), column(store, "holder")) == (0, [claims[0].token])


def test_a_response_that_breaks_off_leaves_the_committed_one(keys, store):
    claim = begin(keys)
    with store.engine.begin() as tx:
        idempotency.Claim(claim).complete(tx, status=201)
    end(claim, 200, None)
    assert begin(keys) == 201


def test_only_the_first_ending_counts(keys):
    end(claim := begin(keys), 201)
    assert claim.end(Ending(503, [], b"")) is None


@pytest.mark.parametrize(
    ("earlier", "status", "effect"),
    [
        *[(None, 201, "applied"), (None, 402, "none"), (None, 500, "unknown")],
        *[("died", None, "unknown"), ("rolled back", 402, "unknown"), ("committed", 402, "applied")],
    ],
)
def test_what_an_undo_has_to_reckon_with(new_keys, store, earlier, status, effect):
    claim = begin(keys := new_keys(store, atomic=False))
    if earlier == "died":
        set_every_key(store, leased_until=0)
        assert begin(keys) == 500
    elif earlier:
        with store.engine.connect() as tx:
            idempotency.Claim(claim).complete(tx)
            tx.commit() if earlier == "committed" else tx.rollback()
    if earlier != "died":
        end(claim, status)
    assert undo(keys, store).effect == effect


def test_a_claim_that_its_adapter_has_dropped_runs_out(new_store, new_keys):
    keys = new_keys(new_store(lease=0.2))
    begin(keys)
    gc.collect()
    wait_until(lambda: begin(keys) != 409, timeout=10)


def test_leases_are_renewed_again_after_a_time_with_none(new_store, new_keys):
    keys = new_keys(store := new_store(lease=0.2))
    end(first := begin(keys), 503)  # kept, so that it is its end which lets it go
    wait_until(lambda: not keys.renewer._running, timeout=10)
    second = begin(keys)
    [lease] = column(store, "leased_until")
    wait_until(lambda: column(store, "leased_until") != [lease], timeout=10)
    assert column(store, "holder") == [second.token] != [first.token]


def test_leases_are_still_renewed_after_no_thread_could_be_started(new_store, new_keys, monkeypatch):
    keys, refusals = new_keys(new_store(lease=0.2)), []

    def refuse():
        refusals.append(True)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(keys.renewer, "_settle_again", refuse)
    claim = begin(keys)
    wait_until(lambda: len(refusals) > 1, timeout=10)
    end(claim, 201)


def test_a_key_that_is_granted_after_its_request_gave_up_is_freed(keys, store, monkeypatch):
    claim, gate = keys.screen(REQUEST, "ada"), Gate()
    monkeypatch.setattr(DatabaseTask, "block", lambda *_: gate.wait())
    monkeypatch.setattr(keys.renewer, "hold", lambda claim: gate.stop())
    assert keys.begin(claim, REQUEST, "", b"").status == 503
    assert column(store, "holder") == [claim.token]
    gate.open()
    wait_until(lambda: column(store, "holder") == [], timeout=10)


def test_a_forked_child_renews_leases_with_threads_of_its_own(new_store, new_keys):
    keys = new_keys(store := new_store(lease=0.2))
    # What a child inherits: a renewer that takes its thread for running.
    keys.renewer._running, keys.renewer.pid = True, -1
    claim = begin(keys)
    [lease] = column(store, "leased_until")
    wait_until(lambda: column(store, "leased_until") != [lease], timeout=10)
    end(claim, 201)
