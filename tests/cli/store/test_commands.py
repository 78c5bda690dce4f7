import json
import sys

import pytest

from seawall._cli._group import seawall
from seawall.durable import GiveUp
from tests.durable.support import effects_in, on_sqlite, publish, record, write_app
from tests.support.cli import CliRunner


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(seawall, [str(each) for each in arguments], catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def dead(store):
    @store.handler("order.*", name="books")
    def books(tx, message):
        if not mended:
            raise GiveUp("[bold]no\x1b[2J such order")
        record(tx, message)

    mended = []
    publish(store, "\x9b2J one", key="[red]k")
    publish(store, "two", topic="order.refunded")
    store.drain()
    return mended


def test_an_operator_finds_replays_and_discards(store, url, dead):
    status = json.loads(run("status", url, "--json"))
    assert (status["dead_letters"], status["backlog"], status["subscriptions"][0]["name"]) == (2, 0, "books")
    assert run("status", env={"SEAWALL_STORE": url}).split()[-7:] == ["books", "0", "0", "0", "0", "2", "order.*"]
    [letter] = json.loads(run("dead-letters", "list", url, "--topic", "*.paid", "--since", "2020-01-01", "--json"))
    shown = run("dead-letters", "show", url, letter["number"]) + run("dead-letters", "list", url)
    assert "[red]k" in shown and "[bold]no" in shown and "in books" in shown and not {"\x1b", "\x9b"} & set(shown)
    assert "1 more" in run("dead-letters", "list", url, "--limit", 1)
    assert run("dead-letters", "discard", url, "--all", "--dry-run") == "Would discard 2 dead letters.\n"
    dead.append(True)
    assert json.loads(run("dead-letters", "replay", url, "--topic", "order.refunded", "--json"))["replayed"] == 1
    assert run("dead-letters", "discard", url, letter["number"]) == "Discarded 1 dead letter.\n"
    assert "1 messages that would be lost" in run("db", "unsubscribe", url, "--name", "books", code=2)
    store.drain()
    assert effects_in(store) == ["two"] and run("dead-letters", "list", url) == "No dead letters.\n"
    run("db", "unsubscribe", url, "--name", "books")
    assert store.status().subscriptions == ()


@on_sqlite
def test_nothing_is_discarded_by_a_slip(store, url, dead):
    assert "say which" in run("dead-letters", "discard", url, code=2)
    assert "no dead letter 99" in run("dead-letters", "discard", url, 1, 99, code=2)
    assert "2026-01-31" in run("dead-letters", "discard", url, "--until", "yesterday", code=2)
    assert "Discarded 0" in run("dead-letters", "discard", url, "--key", "")
    assert store.dead_letters.count() == 2


def test_migrate_stores_the_subscriptions_and_mistakes_get_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "app", raising=False)
    write_app(tmp_path, f"sqlite:///{tmp_path}/app.db", 'store.handler("order.paid", name="books")(record)')
    mistakes = {
        "app:store": "no database at",
        "app": "module:attribute",
        "app.py:store": "write app.main",
        "nowhere.near:store": "no module",
        "app:stor": "no attribute 'stor'",
        "app:sa": "not a seawall.durable.Store",
        "oracle://user:secret@127.0.0.1/name": "not on oracle",
        f"postgresql://user:secret@/name?host={tmp_path}": "the database failed",
    }
    for target, advice in mistakes.items():
        output = run("status", target, code=2)
        assert advice in output and "secret" not in output and output.count("\n") == 1
    assert "not a URL" in run("worker", "sqlite:///app.db", code=2)
    for option, address in {"--health": "8081", "--metrics": "127.0.0.1:65536"}.items():
        assert "such as 0.0.0.0:8081" in run("worker", "app:store", option, address, code=2)
    assert "version 2" in run("db", "migrate", "app:store") and "books" in run("status", "app:store")
    assert "CREATE TABLE seawall_outbox" in run("db", "sql", "MySQL")
    del sys.modules["app"]
