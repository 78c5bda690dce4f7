"""The console's pages and actions, as a user without JavaScript meets them."""

import threading

import httpx
import pytest
import sqlalchemy as sa

from seawall.console import Console, _context, _overview, _pages, _time_limit
from seawall.console._charts import chart
from seawall.durable import Store
from seawall.durable._queue import samples, status
from seawall.durable._queue.samples import Sample
from tests.console.conftest import MARKUP
from tests.console.support import form, link, links_of, submit, text_of
from tests.durable.support import effects_in, on_sqlite, publish
from tests.support.http_server import HttpServer, reply
from tests.support.processes import free_port, wait_until

STUCK = "../order/7?&"


def visitor(store, **settings):
    console = Console(store, **{"authorize": lambda request: "ada", **settings})
    return httpx.Client(transport=httpx.WSGITransport(console), base_url="http://localhost", follow_redirects=True)


@pytest.fixture
def client(store, troubled):
    return visitor(store)


def test_every_link_leads_to_a_page_that_keeps_text_as_text_and_payloads_hidden(store, client):
    samples.record(store._database)
    waiting, seen = ["/"], {"/"}
    while waiting:
        response = client.get(url := waiting.pop())
        assert response.status_code == 200, url
        assert MARKUP not in response.text, url
        assert "secret-" not in response.text or "payload=show" in url
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        new = set(links_of(response)) - seen if "html" in response.headers["Content-Type"] else set()
        assert all(each.startswith("/") and not each.startswith("//") for each in new)
        seen |= new
        waiting += new
    assert len({url.partition("?")[0] for url in seen if "/static/" not in url}) == 11


@on_sqlite
def test_the_overview_says_what_is_wrong_and_why(client):
    text = text_of(client.get("/"))
    assert "checkout has 1 stuck saga the undo of reserve failed: GiveUp: billing answered 500" in text
    assert "receipts has 3 dead letters GiveUp: no address for order #, and 1 other cause" in text
    assert "1 retrying after ConnectionError: the mail server is down" in text


@on_sqlite
def test_an_empty_store_has_something_to_say_on_each_page(store):
    client = visitor(store)
    said = {"/": "Nothing is wrong", "/messages": "No message is retrying", "/dead-letters": "No dead letters"}
    said |= {"/sagas": "No sagas yet", "/workers": "No worker is running", "/dependencies": "--metrics"}
    for path, words in said.items():
        assert words in text_of(client.get(path))


def test_a_group_is_replayed_after_a_confirmation_and_later_deaths_are_left(store, troubled, client, caplog):
    confirmation = client.get(link(client.get("/dead-letters"), "action=replay"))
    assert "Replay 2 dead letters?" in text_of(confirmation)
    publish(store, {"error": "no address for order 9000"})
    store.drain()
    assert "you confirmed 1, and the group now has 2" in text_of(submit(client, confirmation, "replay", count=1))

    troubled.clear()
    assert "Replayed 2 dead letters." in text_of(submit(client, confirmation, "replay"))
    assert "ada (127.0.0.1): dead-letters/replay subscription='receipts'" in caplog.text
    assert "Replayed" not in text_of(client.get("/dead-letters"))
    assert "replayed or discarded already" in text_of(submit(client, confirmation, "replay"))
    store.drain()
    assert len(effects_in(store)) == 2 and store.dead_letters.count() == 2


@on_sqlite
def test_discarding_retrying_cancelling_and_pausing(store, client):
    assert "Discarded 2" in submit(client, client.get(link(client.get("/dead-letters"), "discard")), "discard").text
    letter = client.get(link(client.get("/dead-letters", params={"find": MARKUP}), "/message?"))
    assert "Discarded 1" in submit(client, letter, "discard").text and not store.dead_letters.count()

    assert "1 message will be tried now" in submit(client, client.get("/messages"), "retry").text
    delayed = client.get(link(client.get("/messages?state=delayed"), "confirm="))
    assert "Cancelled message" in submit(client, delayed, "cancel").text
    assert "is not delayed any more" in submit(client, delayed, "cancel").text

    paused = submit(client, client.get("/subscription?name=receipts"), "pause")
    assert paused.url.path == "/subscription" and "paused by ada" in paused.text
    assert "Resumed receipts" in submit(client, paused, "resume").text


@on_sqlite
def test_a_saga_is_found_drawn_retried_resolved_and_cancelled(store, client):
    page = client.get("/sagas", params={"name": STUCK})
    assert "reserve stuck charge gave up ship not run" in text_of(page)
    assert "undo of reserve gave up GiveUp: billing answered 500" in text_of(page)

    assert "The saga is compensating" in submit(client, page, "retry").text
    store.drain()
    assert "has moved on" in submit(client, page, "resolve", outcome="done", note="released").text
    page = client.get(page.url)
    assert "must be JSON" in submit(client, page, "resolve", outcome="done", note="released", result="{").text
    assert "reserve undone" in text_of(submit(client, page, "resolve", outcome="done", note="released"))
    assert store.saga(STUCK).history[-1].detail == "released (by ada)"

    waiting = client.get(link(client.get("/sagas?state=waiting&name=trial"), "/saga?"))
    assert "cancelled: a test order (by ada)" in submit(client, waiting, "cancel", reason="a test order").text


@on_sqlite
def test_a_payload_is_shown_when_asked_for_and_that_is_logged(client, caplog):
    shown = client.get("/saga", params={"id": STUCK, "payload": "show"})
    assert "secret-card" in shown.text and "secret-result" in shown.text
    assert f"ada (127.0.0.1): viewed the payload of saga {STUCK}" in caplog.text


@on_sqlite
def test_lists_are_paged(client, monkeypatch):
    monkeypatch.setattr(_context, "PAGE_SIZE", 1)
    for path in ("/", "/sagas", "/dead-letters", link(client.get("/dead-letters"), "/group")):
        first = client.get(path)
        second = client.get(link(first, "page=2"))
        assert first.text.count('scope="row"') == second.text.count('scope="row"') >= 1
        assert set(links_of(first)) != set(links_of(second)) and "Previous" in second.text
    assert "past the end" in client.get("/sagas?page=9").text


@on_sqlite
def test_a_long_backlog_is_a_lower_bound_until_a_worker_has_sampled_it(store, client, monkeypatch):
    monkeypatch.setattr(_overview, "_MOST_ROWS", 2)
    monkeypatch.setattr(status, "_FEWEST_ROWS_READ", 2)
    publish(store, *[{}] * 5, key=MARKUP)
    store.drain()
    assert "Backlog 3+" in text_of(client.get("/subscription?name=receipts"))
    samples.record(store._database)
    assert "Backlog ≈ 6" in text_of(client.get("/subscription?name=receipts"))


def test_a_chart_does_not_join_samples_across_a_gap():
    drawn = chart([Sample(60, 10), Sample(59, 5), Sample(0, 0)], 60)
    assert (drawn.top, drawn.lines) == (10, {"backlog": "M0.00,0.0 1.67,50.0h0M100.00,100.0h0"})


def test_bad_parameters_get_a_page_that_names_them(store):
    client = visitor(store)
    bad = ["/messages?state=x", "/messages?page=-1", "/sagas?page=999999", "/sagas?state=x", "/saga", "/saga?id=%00"]
    for path in [*bad, "/message?number=²", f"/message?number={2**63}", "/dead-letters/confirm?action=x"]:
        assert client.get(path).status_code == 400, path
    for path in (
        "/nowhere",
        "/message?number=7",
        "/saga?id=" + "x" * 300,
        "/subscription?name=😀",
        "/static/../_app.py",
    ):
        assert client.get(path).status_code == 404, path


@on_sqlite
def test_an_action_returns_only_to_a_page_of_the_console(client):
    url, fields = form(client.get("/"), "pause")
    answer = client.post(url, data=fields | {"back": "//elsewhere.example/"}, follow_redirects=False)
    assert answer.headers["Location"] == "/"


def test_a_database_that_is_not_there_gives_an_error_page(tmp_path):
    unmigrated = visitor(Store(f"sqlite:///{tmp_path}/new.db")).get("/")
    assert unmigrated.status_code == 503 and "migrate" in unmigrated.text
    away = visitor(Store(f"postgresql://ada:hunter2@127.0.0.1:{free_port()}/shop")).get("/")
    assert away.status_code == 503 and "The database failed" in away.text and "hunter2" not in away.text


@on_sqlite
def test_a_frozen_database_gives_an_error_page_and_an_action_ends_when_it_thaws(store, client, monkeypatch, caplog):
    page, thawed = client.get("/subscription", params={"name": "receipts"}), threading.Event()
    sa.event.listen(store._database.bookkeeping, "checkout", lambda *_: thawed.wait(20))
    monkeypatch.setattr(_time_limit, "SECONDS", 0.05)
    try:
        action = submit(client, page, "pause")
        assert action.status_code == 503 and "may still happen" in action.text
        answers = [client.get("/workers") for _ in range(_time_limit.MOST_THREADS)]
    finally:
        thawed.set()
    assert {each.status_code for each in answers} == {503}
    assert "no answer within" in answers[0].text and "Too many requests" in answers[-1].text
    monkeypatch.undo()
    wait_until(lambda: "Paused receipts" in caplog.text and client.get("/workers").status_code == 200)


@on_sqlite
def test_among_very_many_retries_the_states_that_share_their_index_are_not_counted(client, monkeypatch):
    assert "Retrying 1 In flight 0 Delayed 1 Ready 0" in text_of(client.get("/messages"))
    monkeypatch.setattr(_pages, "_MANY_RETRIES", 1)
    assert "Retrying 1 In flight Delayed Ready" in text_of(client.get("/messages"))
    assert "No message is ready" in client.get("/messages?state=ready").text


@on_sqlite
def test_dependencies_come_from_a_metrics_page(store, monkeypatch):
    monkeypatch.setattr("seawall.console._dependencies._WAIT", 30)
    page = b'seawall_breaker_state{dependency="billing",breaker="main",state="open"} 1\n'
    with HttpServer() as server:
        server.script(reply(body=page))
        client = visitor(store, metrics=[server.url, f"127.0.0.1:{free_port()}"])
        assert "The dependency billing is in trouble Breaker open" in text_of(client.get("/"))
        text = text_of(client.get("/dependencies"))
    assert "billing - - - - 0 open" in text and "cannot be reached" in text
