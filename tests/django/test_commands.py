"""What `manage.py seawall` prints."""

import json

import pytest
from django.core.management import call_command
from django.db import transaction

import seawall.django
from seawall._cli import explain
from seawall.django import _orm, handler, publish, start
from seawall.durable import GiveUp, Saga
from tests.django import site


@pytest.mark.parametrize("own_timeout", [None, "30s"])
def test_explain_faults_a_databases_timeout_only_if_the_user_gave_it(monkeypatch, capsys, own_timeout):
    if own_timeout:
        monkeypatch.setenv("SEAWALL_DATABASE__TIMEOUT", own_timeout)
    monkeypatch.setattr(explain, "dependencies", lambda: list(_orm.dependencies().values()))
    with site.pointed_at("sqlite:///:memory:"):
        call_command("seawall", "explain", "seawall.django", "--request-timeout", "10", "--json")
    [report] = json.loads(capsys.readouterr().out)["dependencies"]
    assert bool(report["contradictions"]) == report["has_own_timeout"] == bool(own_timeout)
    assert "code" not in {setting["source"] for setting in report["settings"]}


@site.on_sqlite
def test_ids_and_keys_stay_on_one_line_at_any_width_of_terminal(database, monkeypatch, capsys):
    def refuse(anything):
        raise GiveUp("the bank that issued the card has declined it, and gives no reason for that")

    store, key = seawall.django.store, "customer-" + "7" * 30
    saga = store.register(Saga("checkout").step("charge", refuse, undo=None))
    handler("order.paid", name="ledger")(refuse)
    with transaction.atomic():
        saga_id = start(saga)
        publish("order.paid", 1, key=key)
    store.drain()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    for columns in range(40, 200, 8):
        monkeypatch.setenv("COLUMNS", str(columns))
        call_command("seawall", "sagas", "list")
        call_command("seawall", "dead-letters", "list")
        printed = capsys.readouterr().out
        assert saga_id in printed and key in printed, printed
    assert "Id: " not in printed  # The widest terminal has room for a table.
