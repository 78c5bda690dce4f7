"""Django's task class on each database. `test_project.py` runs it in a real worker."""

import contextlib

import pytest
from asgiref.sync import async_to_sync
from celery import Celery
from celery.exceptions import Ignore
from celery.signals import before_task_publish
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import RequestFactory, TestCase, override_settings

from seawall.django import send_task
from seawall.django._stores import get_store
from seawall.django.idempotency import idempotent
from seawall.django.testing import published
from tests.django.shop.models import Order
from tests.django.site import dying_after_the_commit, inside, on_sqlite, pointed_at, second_database


def make_app():
    app = Celery("shop", broker="memory://", task_cls="seawall.django.celery:Task", set_as_current=False)

    @app.task(name="note", bind=True, once=True, shared=False)
    def note(self, text, retries=0):
        Order.objects.create(note=text)
        if self.request.retries < retries:
            raise self.retry()

    return app, note


@pytest.fixture
def note(database):
    app, note = make_app()
    with override_settings(SEAWALL={"CELERY": app}):
        get_store.cache_clear()
        yield note


@pytest.fixture
def at_the_broker(note):
    """The arguments of the tasks that were sent without the outbox."""
    sent = []

    def record(body, **signal):
        sent.append(body[0][0])

    before_task_publish.connect(record)
    yield sent
    before_task_publish.disconnect(record)


def test_only_a_call_inside_a_transaction_goes_through_the_outbox(note):
    note.delay("at once")
    with transaction.atomic():
        ids = [note.delay("a").id, send_task(note.s("b")).id]
        with pytest.raises(ImproperlyConfigured, match="its broker may differ"):
            make_app()[1].delay("c")
    assert [message.id for message in published()] == ids


def test_a_retried_and_redelivered_task_has_its_effect_once(note):
    assert [note.apply(["a", 2], task_id="t-1").state for _ in range(2)] == ["SUCCESS", "IGNORED"]
    assert Order.objects.count() == 1


def test_the_database_does_not_end_a_delivered_tasks_transaction_at_its_deadline(note):
    asks = {"postgresql": "SHOW idle_in_transaction_session_timeout", "mysql": "SELECT @@wait_timeout"}

    @note.app.task(once=True, deadline=300, time_limit=5000, shared=False)
    def idle_limit():
        with connection.cursor() as cursor:
            cursor.execute(asks.get(connection.vendor, "SELECT 5001"))
            return str(cursor.fetchone()[0]).removesuffix("s")

    idle_limit.push_request(id="t-1", called_directly=False, ignore_result=True)
    assert idle_limit() == "5001"


def test_with_autocommit_off_a_delivered_task_commits_and_an_eager_one_leaves_that_to_its_caller(note, url):
    with pointed_at(url, AUTOCOMMIT=False):
        note.push_request(id="t-1", called_directly=False, ignore_result=True)
        note("delivered")
        note.pop_request()
        Order.objects.create(note="caller")
        assert note.apply(["eager"]).state == "SUCCESS" and Order.objects.count() == 3
        transaction.rollback()
        assert list(Order.objects.values_list("note", flat=True)) == ["delivered"]


def test_eager_tasks_run_as_before(note):
    note.app.conf.task_always_eager = True
    with transaction.atomic():
        note.delay("now")
        note.delay_on_commit("later")
        assert Order.objects.count() == 1
    for order in Order.objects.order_by("note").iterator(chunk_size=1):
        note(order.note)
    assert Order.objects.count() == 4 and published() == []


@on_sqlite
def test_a_call_from_an_async_view_shares_the_fate_of_its_transaction(note, at_the_broker):
    @idempotent(scope=lambda request: "ada", atomic=True)
    async def view(request, status):
        arguments = [status]
        id = note.apply_async(arguments).id
        arguments.clear()
        return HttpResponse(id, status=status)

    request = RequestFactory().post("/", headers={"Idempotency-Key": "k"})
    _, kept = (async_to_sync(view)(request, status) for status in (500, 200))
    assert [(each.id, each.data["args"]) for each in published()] == [(kept.text, [200])]
    assert at_the_broker == []


@on_sqlite
@pytest.mark.parametrize("how", ["delay", "delay_on_commit"])
def test_a_call_waits_for_a_transaction_in_a_database_without_the_outbox(note, at_the_broker, tmp_path, how):
    with second_database(tmp_path):
        for fate in ("rolled back", "committed"):
            with transaction.atomic("second"):
                getattr(note, how)(fate)
                assert at_the_broker == []
                transaction.set_rollback(fate == "rolled back", "second")
    assert ([each.data["args"] for each in published()], at_the_broker) == ([["committed"]], [])


@on_sqlite
def test_a_call_outlives_a_crash_after_another_databases_commit(note, tmp_path, monkeypatch):
    with second_database(tmp_path), dying_after_the_commit(monkeypatch), transaction.atomic("second"):
        note.delay("committed")
    get_store().drain()
    assert published() == [] and get_store().dead_letters.replay() == 1
    sent = []
    before_task_publish.connect(record := lambda body, **signal: sent.append(body[0][0]))
    get_store().drain()
    before_task_publish.disconnect(record)
    assert sent == ["committed"]


def test_what_the_outbox_has_sent_twice_runs_once_without_any_option(note):
    @note.app.task(name="plain", shared=False)
    def plain():
        Order.objects.create()

    with transaction.atomic():
        plain.delay()
    headers = published()[0].data["options"]["headers"]
    assert [plain.apply(headers=dict(headers)).state for _ in range(2)] == ["SUCCESS", "IGNORED"]
    assert Order.objects.count() == 1


@on_sqlite
def test_a_replacement_commits_with_the_writes_of_the_task_that_it_replaces(note, at_the_broker):
    @note.app.task(name="first", bind=True, once=True, shared=False)
    def first(self):
        Order.objects.create()
        with transaction.atomic():
            raise self.replace(note.s("second"))

    first.push_request(id="t-1", called_directly=False)
    with contextlib.closing(note.app), pytest.raises(Ignore):
        first()
    assert [(each.id, each.topic) for each in published()] == [("t-1", "celery.note")]
    assert (Order.objects.count(), at_the_broker) == (1, [])


@on_sqlite
def test_under_a_test_case_a_task_needs_no_broker(note, at_the_broker):
    with inside(TestCase):
        note.delay("outside atomic")
        assert len(published()) == 1 and not at_the_broker


@on_sqlite
def test_a_once_task_that_has_committed_does_not_fail_with_its_callback(note, caplog):
    @note.app.task(once=True, shared=False)
    def pay():
        Order.objects.create(note="paid")
        transaction.on_commit(lambda: 1 / 0)
        return "receipt"

    pay.push_request(id="t-1", called_directly=False, ignore_result=True)
    assert (pay(), Order.objects.count()) == ("receipt", 1)
    assert "ZeroDivisionError" in caplog.text
