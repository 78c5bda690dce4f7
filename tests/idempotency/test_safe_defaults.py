"""With no options set, no repeat doubles an effect, no client is told to retry in vain, and no secret is stored."""

from base64 import b64decode

import pytest
import sqlalchemy as sa

import seawall
import seawall.sqlalchemy
from seawall import idempotency
from seawall.durable._idempotency import table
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


# As 0.1.0 wrote them: a response, and the claim of a process that died.
OLD_HEADERS = '[["content-type", "application/json"], ["content-length", "11"], ["set-cookie", "s=1"]]'
OLD_ROWS = [
    (
        "383abcabf656acb05b87d615d1aa5428bfe566ed6a5e0c55b9247c89208e614c",
        "4a454dce545e08ba82c1b300c43201dab01c0464373d351bc04a46e71a4d8d16",
        "done",
        "applied",
        201,
        OLD_HEADERS,
        "eyJwIjoib2sifQo=",
    ),
    (
        "8ccc735461349448bc80670a35fae19256e44454cba0d19c5d43fcd54d6b3c3f",
        "77ded13270a5df55dffb8f582a8f51bbb3bf33fe517716feebcf67f0f2123a3f",
        "running",
        "unknown",
        None,
        None,
        None,
    ),
]
# The encrypted form must stay readable too.
ENCRYPTED_ROW = (
    "311b9748b958c0798f86b349aefd94cb6625a94cc9f75716acc64d435e045141",
    "321383b38eecb2e0ee5f50c07ab099cc5012fe615983034e121a612871f3ab70",
    "done",
    "applied",
    201,
    None,
    "aesgcm:F76uVCrqrkSYXSHwf/ckKE8EZSLe//NaeGlYDyduSjK+G1Nj4HJSa9KUww==",
)


@on_wsgi
def test_keys_that_earlier_releases_stored_still_open(new_site, store):
    names = ("digest", "fingerprint", "state", "effect", "status", "headers", "body")
    with store.engine.begin() as tx:
        for row in [*OLD_ROWS, ENCRYPTED_ROW]:
            values = dict(zip(names, row, strict=True))
            tx.execute(table.keys.insert().values(**values, holder="gone", leased_until=0, expires_at=2**62))
    site = new_site()
    done, died, encrypted = (site.post(key, b"", path=f"/{key}") for key in ("ok", "die", "atomic"))
    assert (done.status_code, done.json(), done.headers["set-cookie"]) == (201, {"p": "ok"}, "s=1")
    assert (refusal(died), encrypted.json(), site.runs) == ((500, "outcome_unknown"), {"p": "atomic"}, [])


@pytest.mark.parametrize("charges", [True, False])
def test_a_handlers_own_503_frees_the_key_only_before_an_effect(new_site, charges):
    payments = seawall.Dependency("payments", timeout=30)

    def handle(*_):
        payments.call(int, idempotent=not charges, thread=False)
        return b"the mail server is down", 503, [("Retry-After", "5")]

    site = new_site(handle, outside={"timeout": 30})
    assert ["retry-after" in site.post().headers for _ in range(2)] == [not charges] * 2
    assert len(site.runs) == (1 if charges else 2)


@pytest.mark.parametrize(("status", "layers"), [(429, {}), (401, {"inside": {"timeout": 30}}), (403, {}), (307, {})])
@pytest.mark.parametrize("charges", [True, False])
def test_no_answer_of_the_handlers_frees_the_key_after_a_write(new_site, status, layers, charges):
    payments = seawall.Dependency("payments", timeout=30)

    def handle(*_):
        payments.call(int, idempotent=not charges, thread=False)
        return b"later", status, [("Retry-After", "5")]

    site = new_site(handle, **layers)
    answers = [site.post() for _ in range(2)]
    assert ([each.status_code for each in answers], len(site.runs)) == ([status] * 2, 1 if charges else 2)
    assert ["retry-after" in each.headers for each in answers] == [not charges or status < 400] * 2


@on_wsgi
@pytest.mark.parametrize(("sql", "runs"), [("CREATE TABLE IF NOT EXISTS t (a)", 1), ("SELECT 1", 2)])
def test_a_commit_that_only_read_does_not_keep_a_401(new_site, tmp_path, sql, runs):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/users.db", poolclass=sa.NullPool)
    seawall.sqlalchemy.protect(engine, seawall.Dependency("users", timeout=30))

    def handle(*_):
        with engine.begin() as connection:
            connection.exec_driver_sql(sql)
        return b"who?", 401, []

    site = new_site(handle, outside={"timeout": 30})
    assert ([site.post().status_code for _ in range(2)], len(site.runs)) == ([401, 401], runs)
