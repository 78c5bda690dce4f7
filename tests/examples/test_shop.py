import asyncio
import contextlib
import os
import signal
import sqlite3
import subprocess

import httpx2
import pytest

from examples.shop import __main__ as commands
from examples.shop import audit, customers, faults, settings
from seawall.durable import Store
from tests.examples.support import SHOP, running_shop
from tests.support.cli import CliRunner
from tests.support.docs import ROOT
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with (
        running_shop(tmp_path_factory.mktemp("shop")),
        contextlib.closing(Store(settings.database("checkout"))) as store,
    ):
        yield store


@pytest.fixture
def client(shop):
    with httpx2.Client(
        base_url=settings.url("checkout"), timeout=30, headers={"Authorization": "Bearer ada"}
    ) as client:
        yield client
    for part in faults.PARTS:
        faults.switch(part, None)


def kill(service):
    os.kill(int((settings.DATA / f"{service}.pid").read_text()), signal.SIGKILL)


def settle(store):
    def is_quiet():
        status = store.status()
        return not status.sagas and not status.backlog

    wait_until(is_quiet, timeout=120, what="the sagas to end")


def failed_steps(sagas):
    return {entry.step for saga in sagas for entry in saga.history if entry.kind == "failed"}


def order(client, key, sku="hat", email="ada@example.com"):
    return client.post("/orders", json={"sku": sku, "email": email}, headers={"Idempotency-Key": key})


def test_an_order_sent_twice_is_one_order(shop, client):
    first, again = order(client, "twice"), order(client, "twice")
    assert again.json()["order"] == first.json()["order"] and again.headers["Idempotent-Replayed"] == "true"
    # A response that is slow to store is sent first.
    wait_until(lambda: order(client, "twice").json() == first.json(), timeout=10)
    assert order(client, "twice", sku="boots").status_code == 422
    settle(shop)
    assert client.get(f"/orders/{first.json()['order']}").json()["state"] == "completed"
    assert client.get("/orders/none").status_code == client.get("/orders/%00").status_code == 404


@pytest.mark.parametrize(("sku", "reason"), [("yacht", "the card was declined"), ("unicorn", "out of stock")])
def test_a_refused_order_says_why(shop, client, sku, reason):
    saga = shop.saga(order(client, sku, sku).json()["order"], wait=60)
    assert saga.state == "compensated" and saga.reason.endswith(reason)


def test_products_are_shown_without_recommendations(client):
    wait_until(lambda: client.get("/products/hat").json().get("suggestions"))
    faults.switch("recommendations", "hang")
    stale, empty = client.get("/products/hat"), client.get("/products/boots")
    assert (stale.json()["suggestions"], empty.json()["suggestions"]) == (["scarf", "boots"], [])
    assert stale.headers["X-Degraded"] == "recommendations"


def test_receipts_wait_as_dead_letters_until_the_mail_is_mended(shop, client):
    settle(shop)
    before = audit.audit().receipts
    assert CliRunner().invoke(commands.shop, ["break", "mail"]).exit_code == 0
    order(client, "no-mail")
    wait_until(shop.dead_letters.count, timeout=60)
    assert CliRunner().invoke(commands.shop, ["mend"]).exit_code == 0
    assert shop.dead_letters.replay() == 1
    settle(shop)
    assert audit.audit().receipts == before + 1


def test_an_order_waits_for_its_payments_confirmation(shop, client):
    faults.switch("confirmations", "fail")
    answer = order(client, "unconfirmed")
    wait_until(lambda: shop.saga(answer.json()["order"]).waiting_for == "paid", timeout=30)
    faults.switch("confirmations", None)
    assert (answer.status_code, shop.saga(answer.json()["order"], wait=60).results["paid"]) == (202, {"cents": 1990})


def test_a_refund_that_billing_denies_is_stuck_until_it_is_resolved(shop, client):
    faults.switch("billing", "deny")
    saga = shop.saga(order(client, "denied").json()["order"], wait=60)
    assert saga.state == "stuck" and "does not accept our credentials" in saga.reason
    shop.sagas.resolve(saga.id, "nothing was charged")
    assert shop.saga(saga.id, wait=60).state == "compensated"


@pytest.mark.timeout(400)
@pytest.mark.long
async def test_the_books_agree_after_500_orders_among_hangs_failures_and_kills(shop, client):
    def once_failed(step, part, fault):
        """Answers come in bursts, and Seawall would wait out a fault that ends before any step has failed."""
        wait_until(lambda: step in failed_steps(shop.sagas.list(limit=200)), timeout=60, what=f"{step} to fail")
        faults.switch(part, fault)

    def catch_up():
        """An order is answered after 2 s, done or not. On a slow machine the sagas would queue past their deadline."""
        wait_until(lambda: shop.sagas.count(state="running") <= 50, timeout=120, what="the sagas to catch up")

    # 50 orders are under way at a time, so a fault that lasts for 60 answers meets some that began after it.
    mishaps = {
        40: lambda: faults.switch("billing", "hang"),
        100: lambda: once_failed("charge", "billing", "flaky"),
        140: lambda: kill("billing"),
        170: lambda: faults.switch("billing", None),
        190: catch_up,
        200: lambda: faults.switch("inventory", "fail"),
        260: lambda: once_failed("reserve", "inventory", None),
        300: lambda: kill("checkout"),
        360: catch_up,
        400: lambda: kill("inventory"),
    }
    settle(shop)
    before, answers = audit.audit(), []
    async for response in customers.place_orders(500, at_once=50):
        answers.append(response)
        if mishap := mishaps.get(len(answers)):
            await asyncio.to_thread(mishap)
    settle(shop)

    after = audit.audit()
    assert after.problems == []
    assert after.orders - before.orders == len({answer.json()["order"] for answer in answers}) == 500
    assert after.receipts == after.confirmed
    sagas = [shop.saga(answer.json()["order"]) for answer in answers]
    for answer, saga in zip(answers, sagas, strict=True):
        assert (answer.status_code, saga.state) in [(201, "completed"), (402, "compensated"), (202, saga.state)]
    assert sum(saga.state == "completed" for saga in sagas) == after.confirmed - before.confirmed > 100
    # The faults did bite, in both services.
    assert failed_steps(sagas) >= {"reserve", "charge"}
    assert CliRunner().invoke(commands.shop, ["audit"]).stdout.endswith("The books agree.\n")


@pytest.mark.parametrize(
    ("file", "fraud", "finding"),
    [
        ("billing", "INSERT INTO charges SELECT * FROM charges", "charged twice"),
        ("billing", "UPDATE charges SET refunds = 1", "confirmed, but not paid"),
        ("checkout", "UPDATE orders SET confirmed = 0", "paid, but not confirmed"),
        ("inventory", "DELETE FROM reservations", "confirmed, but not reserved"),
        ("inventory", "UPDATE stock SET units = units + 1", "in stock or reserved"),
    ],
)
def test_the_audit_finds_books_that_disagree(shop, client, tmp_path, monkeypatch, file, fraud, finding):
    wait_until(lambda: audit.audit().confirmed or order(client, os.urandom(8).hex()).status_code == 201, timeout=60)
    settle(shop)
    for name in ("checkout", "billing", "inventory", "mail"):
        with contextlib.closing(sqlite3.connect(settings.DATA / f"{name}.db")) as books:
            books.execute("VACUUM INTO ?", [str(tmp_path / f"{name}.db")])
    with contextlib.closing(sqlite3.connect(tmp_path / f"{file}.db")) as books, books:
        books.execute(fraud)
    with monkeypatch.context() as patch:
        patch.setattr(settings, "DATA", tmp_path)
        assert any(finding in problem for problem in audit.audit().problems)


def test_a_second_shop_on_the_same_ports_says_so(shop):
    second = subprocess.run(SHOP, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert second.returncode == 1 and "Set SHOP_PORT" in second.stderr
