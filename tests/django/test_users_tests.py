"""What a project's own tests do: mock things, leave databases unused, run inside a transaction, and explore sagas."""

import importlib
import socket
from decimal import Decimal
from unittest import mock

import django.test
import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpResponse
from django.test.testcases import DatabaseOperationForbidden

import seawall
import seawall.django
from seawall._util.version_checks import UnsupportedVersion
from seawall.django import _private_names, first_time, publish, start
from seawall.django.testing import published
from seawall.durable import Saga
from seawall.testing import BrokenSaga, aexplore_saga, explore_saga
from tests.django import site
from tests.django.shop.models import Order


def test_a_mocked_socket_class_does_not_break_a_request():
    with site.serving(lambda request: HttpResponse()), mock.patch("socket.socket"):
        assert django.test.Client().get("/").status_code == 200
        assert django.test.Client().get("/", **{"gunicorn.socket": socket.socket()}).status_code == 200


def test_an_alias_that_a_test_class_leaves_unused_is_forbidden_during_it_and_protected_after_it():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        site.pointed_at(f"postgresql://shop@127.0.0.1:{silent.getsockname()[1]}/shop"),
        site.serving(lambda request: HttpResponse()),
    ):
        with site.inside(django.test.SimpleTestCase):
            assert django.test.Client().get("/").status_code == 200
            with pytest.raises(DatabaseOperationForbidden):
                connection.connect()
        with pytest.raises(seawall.DeadlineExceeded), seawall.deadline(0.05):
            connection.connect()


@site.on_sqlite
def test_the_transaction_of_a_test_case_does_not_hide_a_forgotten_atomic(database):
    saga = seawall.django.store.register(Saga("checkout").step("only", lambda step: None, undo=None))
    with site.inside(django.test.TestCase):
        for write in (lambda: publish("order.paid", 1), lambda: start(saga), lambda: first_time("loop", "1")):
            with pytest.raises(transaction.TransactionManagementError):
                write()
            with transaction.atomic():
                assert write()
        assert [message.topic for message in published()] == ["order.paid"]


def reserving(undo):
    def reserve(step):
        return Order.objects.create(note="reserved").id

    def confirm(step):
        return Order.objects.count()

    return Saga("checkout").step("reserve", reserve, undo=undo, local=True).step("confirm", confirm, undo=None)


def delete_orders(step=None):
    Order.objects.all().delete()


def one_order_if_completed(saga):
    return Order.objects.count() == (saga.state == "completed")


@pytest.mark.parametrize("explore", [explore_saga, async_to_sync(aexplore_saga)], ids=["plain", "async"])
def test_a_saga_whose_steps_use_the_orm_can_be_explored(database, explore):
    store = seawall.django.store
    options = {"setup": delete_orders, "invariant": one_order_if_completed, "store": store, "faults": 1}
    # A crash after the local step would leave two orders, if its write were not rolled back.
    explored = explore(store.register(reserving(undo=delete_orders)), **options)
    assert explored.completed and explored.compensated
    with pytest.raises(BrokenSaga, match="the invariant returned False"):
        explore(reserving(undo=lambda step: None), **options)


@site.on_sqlite
def test_exploring_works_inside_a_test_case(database):
    with site.inside(django.test.TestCase):
        options = {"setup": delete_orders, "invariant": one_order_if_completed, "store": seawall.django.store}
        assert explore_saga(reserving(undo=delete_orders), **options).completed


def test_a_release_of_django_without_a_private_name_is_refused_at_import(monkeypatch):
    with pytest.raises(UnsupportedVersion, match=r"django \d.* no django\.utils\.log\._renamed"):
        _private_names._require_used_in("django", "django.utils.log", "_has_been_logged", "_renamed")
    monkeypatch.delattr(BaseDatabaseWrapper, "_commit")
    with pytest.raises(UnsupportedVersion, match=r"django \d.* no BaseDatabaseWrapper\._commit"):
        importlib.reload(_private_names)


def test_a_test_case_can_run_what_was_published_and_a_saga_that_waits(database):
    store = seawall.django.store

    @seawall.django.handler("order.paid", name="shipping", data=Decimal, backoff=0.001)
    def ship(message):
        Order.objects.create(note=f"shipped {message.data + 1}")
        assert message.attempt > 1

    async def confirm(step):
        await Order.objects.acreate(note=f"confirmed {await Order.objects.acount()} with {step.results['paid']}")

    saga = Saga("checkout").step(
        "reserve", lambda step: Order.objects.create(note="reserved").id, undo=None, local=True
    )
    store.register(saga.wait_for("paid").step("confirm", confirm, undo=None))
    with site.inside(django.test.TestCase):
        with transaction.atomic():
            seawall.django.publish_many("order.paid", [Decimal("0.10")])
            id, other = start(saga), start(saga)
        store.drain()
        assert store.saga(id).waiting_for == "paid" and store.sagas.cancel(other).state == "compensated"
        with transaction.atomic():
            assert seawall.django.signal(id, "paid", 7) and not seawall.django.signal(id, "paid", 8)
        store.drain()
        notes = sorted(Order.objects.values_list("note", flat=True))
        assert notes == ["confirmed 3 with 7", "reserved", "reserved", "shipped 1.10"]
        assert (store.saga(id).state, store.status().backlog, published()) == ("completed", 0, [])
    assert Order.objects.count() == store.sagas.count() == 0


@site.on_sqlite
def test_a_handler_with_a_session_says_that_it_cannot_run_in_a_test_case(database):
    (store := seawall.django.store).handler("order.paid", name="raw")(lambda tx, message: None)
    with site.inside(django.test.TestCase):
        with transaction.atomic():
            publish("order.paid", 1)
        with pytest.raises(RuntimeError) as raised:
            store.drain()
    assert "use seawall.django.handler" in str(raised.value.__cause__)
