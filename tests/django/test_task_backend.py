"""Django's tasks on the store. Celery's are in `test_tasks.py`."""

import contextlib
import importlib.util
import runpy
import time
from datetime import timedelta

import django.test
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import IntegrityError, connections, transaction
from django.utils import timezone

import seawall.django
from tests.django import site
from tests.django.shop import jobs
from tests.django.shop.models import Order


@pytest.fixture
def options():
    return {}


@pytest.fixture
def store(database, options):
    jobs.script.clear()
    jobs.go_on.clear()
    with jobs.settings(**options):
        yield site.new_store()


def notes():
    return sorted(Order.objects.values_list("note", flat=True))


def queued():
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT count(*) FROM seawall_queue")
        return cursor.fetchone()[0]


def ended(store, result):
    store.drain()
    result.refresh()
    return result


def test_a_task_runs_if_and_only_if_its_transaction_commits(store):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        lost = jobs.place.enqueue("lost")
        assert jobs.place.get_result(lost.id).status == "READY"
        raise ZeroDivisionError
    with transaction.atomic():
        kept = jobs.place.using(queue_name="slow").enqueue("100% '%s' 🦀", times=2)
    jobs.place.enqueue("outside")
    seawall.django.handler("*", name="everything")(lambda message: Order.objects.create(note="leaked"))
    assert (ended(store, kept).status, kept.return_value, kept.attempts) == ("SUCCESSFUL", {"note": "100% '%s' 🦀"}, 1)
    assert kept.enqueued_at <= kept.started_at == kept.last_attempted_at <= kept.finished_at
    assert notes() == ["100% '%s' 🦀" * 2, "outside"] and jobs.place.get_result(kept.id).task.queue_name == "slow"
    for id in (lost.id, "\x00", 7):
        with pytest.raises(jobs.exceptions.TaskResultDoesNotExist):
            jobs.place.get_result(id)


@site.on_sqlite
def test_a_worker_that_has_enqueued_nothing_has_the_handlers(store):
    assert set(store._consumers) == {"tasks:default", "tasks:slow"}


@site.on_sqlite
def test_it_joins_a_transaction_on_a_second_alias_for_the_same_file(store, tmp_path):
    with site.second_database(tmp_path) as orders:
        connections["second"].close()
        connections["second"].settings_dict["NAME"] = connections["default"].settings_dict["NAME"]
        for note in ("lost", "kept"):
            with transaction.atomic("second"):
                orders.create(note="order")
                jobs.place.enqueue(note)
                transaction.set_rollback(note == "lost", "second")
    store.drain()
    assert (notes(), queued()) == (["kept", "order"], 0)


def test_it_waits_for_a_transaction_on_another_database(store, tmp_path):
    with site.second_database(tmp_path):
        for note in ("lost", "kept"):
            with transaction.atomic("second"):
                jobs.place.enqueue(note)
                transaction.set_rollback(note == "lost", "second")
        with pytest.raises(ZeroDivisionError), transaction.atomic("second"):
            transaction.on_commit(lambda: 1 / 0, "second")
            jobs.place.enqueue("despite a callback")
            with transaction.atomic("second"):
                jobs.place.enqueue("lost with its savepoint")
                transaction.set_rollback(True, "second")
    store.drain()
    assert (notes(), queued()) == (["despite a callback", "kept"], 0)


def test_a_crash_after_another_databases_commit_leaves_a_dead_letter_that_runs_the_task(store, tmp_path, monkeypatch):
    with site.second_database(tmp_path), site.dying_after_the_commit(monkeypatch), transaction.atomic("second"):
        result = jobs.place.enqueue("in doubt")
        jobs.place.using(run_after=timezone.now() + timedelta(hours=1)).enqueue("later")
    store.drain()
    assert notes() == [] and "nobody knows whether it committed" in store.dead_letters.list()[0].errors[-1].error
    assert store.dead_letters.replay() == 2
    assert (ended(store, result).status, notes(), queued()) == ("SUCCESSFUL", ["in doubt"], 1)


@site.on_sqlite
@pytest.mark.parametrize("failing", ["default", "second"])
def test_if_either_database_refuses_its_commit_nothing_is_left(store, tmp_path, monkeypatch, failing):
    def refuse():
        raise IntegrityError

    with site.second_database(tmp_path) as orders:
        with monkeypatch.context() as patch, pytest.raises(IntegrityError), transaction.atomic("second"):
            orders.create(note="order")
            jobs.place.enqueue("lost")
            patch.setattr(connections[failing], "_commit", refuse)
        assert not orders.exists()
    store.drain()
    assert (notes(), queued()) == ([], 0)


def test_an_async_task_is_rolled_back_with_what_it_enqueued_and_retried(store):
    result = ended(store, jobs.place_two.enqueue())
    assert (result.return_value, notes()) == ("RUNNING", ["after attempt 2", "attempt 2"])
    assert [error.exception_class for error in result.errors] == [KeyError]


def test_a_bug_fails_it_after_three_attempts_and_its_dead_letter_can_be_replayed(store):
    def note(signal, task_result, **_):
        heard.append(task_result.status)

    heard, jobs.script[:] = [], [*[ConnectionError()] * 4, *[ValueError("no")] * 3]
    for signal in (jobs.signals.task_enqueued, jobs.signals.task_started, jobs.signals.task_finished):
        signal.connect(note)
    result = ended(store, jobs.place.enqueue("once"))
    assert (result.status, result.attempts, notes()) == ("FAILED", 7, [])
    assert result.errors[-1].exception_class is ValueError and "in place" in result.errors[-1].traceback
    assert store.dead_letters.replay() == 1
    assert (ended(store, result).status, notes()) == ("SUCCESSFUL", ["once"])
    assert heard == ["READY", *["RUNNING"] * 7, "FAILED", "RUNNING", "SUCCESSFUL"]


@site.on_sqlite
def test_run_after_delays_it(store):
    later = jobs.place.using(run_after=timezone.now() + timedelta(hours=1)).enqueue("later")
    jobs.place.using(run_after=timezone.now() - timedelta(hours=1)).enqueue("overdue")
    soon = jobs.place.using(run_after=timezone.now() + timedelta(seconds=0.05)).enqueue("soon")
    time.sleep(0.06)
    assert (ended(store, later).status, notes()) == ("READY", ["overdue", "soon"])
    assert ended(store, soon).started_at >= soon.task.run_after


@site.on_sqlite
@pytest.mark.parametrize("options", [{"TIMEOUT": 0.05, "RETRY_FOR": 0.001, "KEEP_RESULTS": 0.001}])
def test_a_task_that_always_times_out_fails_and_its_result_is_purged(store):
    result = ended(store, jobs.hang.enqueue())
    assert result.status == "FAILED" and "timeout of 0.05 s" in result.errors[-1].traceback
    jobs.go_on.set()
    time.sleep(0.1)  # for the late threads to try to commit
    assert ended(store, result).status == "FAILED"
    store._maintenance_tasks[-1]()
    with pytest.raises(jobs.exceptions.TaskResultDoesNotExist):
        result.refresh()


def test_a_task_commits_though_the_settings_turn_autocommit_off(store, url):
    with site.pointed_at(url, AUTOCOMMIT=False):
        result = jobs.place.enqueue("kept")
        transaction.commit()
        assert (ended(seawall.django.store, result).status, notes()) == ("SUCCESSFUL", ["kept"])


def test_a_task_whose_message_was_deleted_has_failed(store, monkeypatch):
    later = jobs.place.using(run_after=timezone.now() + timedelta(hours=1))
    deleted, waiting = later.enqueue("deleted"), later.enqueue("waiting")
    with connections["default"].cursor() as cursor:
        cursor.execute("DELETE FROM seawall_queue WHERE id = %s", [deleted.id])
    monkeypatch.setattr("seawall.django._tasks.results._LOOK_FOR_MESSAGE_AFTER_MS", -60_000)
    store._maintenance_tasks[-1]()
    assert (ended(store, deleted).status, ended(store, waiting).status) == ("FAILED", "READY")
    assert "deleted" in deleted.errors[-1].traceback and deleted.finished_at


@site.on_sqlite
def test_what_it_cannot_do_is_refused(store, monkeypatch):
    with pytest.raises(jobs.exceptions.TaskException, match="priority"):
        jobs.place.using(priority=1)
    with pytest.raises(TypeError):
        jobs.place.enqueue(object())
    with jobs.settings(TIMEOUTS=1), pytest.raises(ImproperlyConfigured, match="did you mean 'TIMEOUT'"):
        jobs.place.enqueue("misspelt")
    assert (ended(store, jobs.unstorable.enqueue()).status, notes()) == ("FAILED", [])
    jobs.place.enqueue("renamed since")
    monkeypatch.delattr(jobs, "place")
    store.drain()
    assert "ImportError" in store.dead_letters.list()[-1].errors[-1].error


def test_tasks_run_inside_a_test_case(store):
    with site.inside(django.test.TestCase):
        assert ended(store, jobs.place_two.enqueue()).status == "SUCCESSFUL"
        assert notes() == ["after attempt 2", "attempt 2"]
    assert notes() == []


def test_django_5_without_the_backport_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(django, "VERSION", (5, 2, 0, "final", 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    path = importlib.import_module("seawall.django._tasks").__path__[0] + "/framework.py"
    with pytest.raises(ImproperlyConfigured, match=r"came with Django 6\.0.*django-tasks"):
        runpy.run_path(path)


@site.on_sqlite
def test_a_result_with_numbers_as_keys_is_kept_as_json_has_it(store):
    result = ended(store, jobs.count_by_id.enqueue())
    assert (result.status, notes()) == ("SUCCESSFUL", ["kept"])
    assert result.return_value == {"7": 1}


@site.on_sqlite
@pytest.mark.parametrize("options", [{}, {"ATTEMPTS": 1}], ids=["first attempt", "last attempt"])
def test_a_task_that_has_committed_is_announced_as_successful_though_a_callback_fails(store):
    def note(signal, task_result, **_):
        heard.append(task_result.status)

    heard = []
    jobs.signals.task_finished.connect(note)
    result = ended(store, jobs.place_with_a_failing_callback.enqueue())
    assert (result.status, heard, notes()) == ("SUCCESSFUL", ["SUCCESSFUL"], ["kept"])
    assert store.dead_letters.list() == []
