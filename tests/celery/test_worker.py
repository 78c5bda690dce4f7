"""A real Celery worker, with two processes, on a Redis of its own."""

import contextlib
import importlib
import os
import re
import shutil
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa
from celery import chord, group
from sqlalchemy.orm import Session

from seawall.durable import Store
from seawall.durable._db import schema
from tests.support.databases import fresh_database
from tests.support.docs import example
from tests.support.processes import Server, wait_until
from tests.support.redis_server import redis_server


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("celery")
    (folder / "billing.py").write_text(example("celery.md", "billing.py"))
    shutil.copy(Path(__file__).with_name("project.py"), folder / "billing_tasks.py")
    with (
        redis_server(folder) as redis,
        fresh_database("postgresql", folder) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("BROKER_URL", redis.url)
        patch.setenv("DATABASE_URL", url)
        patch.syspath_prepend(folder)
        project = importlib.import_module("billing_tasks")
        project.folder = folder
        project.store.migrate()
        with project.store.engine.begin() as tx:
            tx.execute(sa.text("CREATE TABLE ledger (cents INTEGER)"))
        command = [sys.executable, "-m", "celery", "-A", "billing_tasks", "worker", "-c", "2", "-l", "info"]
        quick = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        with Server([*command, *quick], redis.port, cwd=folder, env=os.environ) as project.worker:
            yield project
        project.store.close()
        project.app.close()
        del sys.modules["billing"], sys.modules["billing_tasks"]


def sent(project, signature):
    with project.store.engine.begin() as tx:
        result = project.tasks.send(tx, signature)
    project.store.drain()
    return result


def outcome(result):
    wait_until(result.ready, timeout=90, what="the task")
    assert result.successful(), result.traceback
    return result.result


def booked(project, cents):
    with project.store.engine.connect() as tx:
        return tx.scalar(sa.text("SELECT count(*) FROM ledger WHERE cents = :cents"), {"cents": cents})


def test_a_task_is_sent_if_and_only_if_its_transaction_commits(project):
    pay = sys.modules["billing"].pay
    with Session(project.store.engine) as tx:
        lost = pay(tx, 1)
        tx.rollback()
        kept = pay(tx, 2)
        project.store.drain()
        assert kept.state == "PENDING"
        tx.commit()
    project.store.drain()
    outcome(kept)
    assert (booked(project, 1), booked(project, 2), lost.state) == (0, 1, "PENDING")


def test_copies_run_once_and_leave_the_result_alone(project):
    signature = project.counted.s(3).set(task_id=(id := str(uuid.uuid4())))
    with project.store.engine.begin() as tx:
        results = [project.tasks.send(tx, signature) for _ in range(3)]
    project.store.drain()
    wait_until(lambda: project.worker.output().count(f"[{id}]: dropped") == 2, timeout=90)
    assert outcome(results[0]) == 3 and booked(project, 3) == 1
    assert (project.folder / f"runs-{id}").read_text() == "x"


def test_each_kind_of_retry_runs_and_only_the_last_run_has_an_effect(project):
    result = sent(project, project.flaky.s(4))
    wait_until(lambda: "'done'" in project.worker.output(), timeout=90)
    assert booked(project, 4) == 1 and result.id in project.worker.output()


def test_a_task_whose_process_is_killed_has_its_effect_once(project):
    outcome(sent(project, project.dies.s(5)))
    assert (project.folder / "died").exists() and booked(project, 5) == 1


def test_a_task_has_its_own_deadline_within_its_time_limits(project):
    assert 200 < outcome(sent(project, project.time_left.s())) <= 300
    # It outlasts the soft limit, after which a task cleans up.
    assert 50 < outcome(sent(project, project.time_left.s().set(soft_time_limit=50, time_limit=100))) <= 100


def test_the_database_does_not_end_a_tasks_transaction_at_its_deadline(project):
    assert outcome(sent(project, project.idle_limit.s())) == "5001s"


def test_arguments_and_links_arrive_as_with_delay(project):
    value = [Decimal("19.90"), datetime(2030, 1, 1, tzinfo=UTC), uuid.UUID(int=7)]
    assert outcome(sent(project, project.echo.s(value))) == outcome(project.echo.delay(value))
    outcome(sent(project, project.counted.s(6).set(link=project.book.s())))
    wait_until(lambda: booked(project, 6) == 2)


def test_a_resend_is_dropped_without_any_option_but_a_retry_or_a_second_call_is_not(project):
    signature = project.plain.s("plain").set(task_id=(id := str(uuid.uuid4())))
    with project.store.engine.begin() as tx:
        project.tasks.send(tx, signature)
        columns = [each.label(each.key) for each in schema.outbox.c if each.name != "seq"]
        [row] = tx.execute(sa.select(*columns)).mappings()
        tx.execute(sa.insert(schema.outbox), dict(row))
    sent(project, signature)
    wait_until(lambda: project.worker.output().count(f"[{id}] succeeded") >= 2, timeout=90)
    wait_until(lambda: f"[{id}]: dropped" in project.worker.output())
    assert sorted((project.folder / "plain").read_text()) == ["0", "0", "1", "1"]


def test_a_task_that_replaces_itself_keeps_its_writes(project):
    assert outcome(sent(project, project.replaced.s(8))) == 8
    assert booked(project, 8) == 2


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("follower", ["link", "chain", "chord", "replacement"])
def test_what_follows_a_task_that_is_killed_at_its_commit_runs_once(project, follower, when):
    cents = uuid.uuid4().int % 10**9
    task = project.doomed.s(cents, when=when, replace=follower == "replacement")
    id, last, value = task.freeze().id, project.logged.s(), cents
    if follower == "link":
        task.link(last)
        task.delay()
    elif follower == "chain":
        (task | project.counted.s() | last).delay()
    elif follower == "chord":
        chord([task, project.counted.s(-cents)])(last)
        value = [cents, -cents]
    else:
        task.delay()
    log = project.folder / f"logged-{value}"
    wait_until(lambda: log.exists() and log.read_text(), timeout=60, what="what follows")
    # A run that did not commit has its follow-up dropped. One that did is dropped itself, if Celery sends it again.
    ends = ["nothing follows"] if when == "before" else ["dropped", "succeeded before the worker was lost"]
    wait_until(lambda: re.search(rf"\[{id}\]:? ({'|'.join(ends)})", project.worker.output()), timeout=60)
    assert outcome(project.app.AsyncResult(id)) == cents
    assert (project.folder / f"died-{id}").exists() and log.read_text() == "x"
    assert booked(project, cents) == 1 + (follower == "chain")


def test_the_result_of_a_task_that_is_killed_after_its_commit_is_stored(project):
    assert outcome(result := project.doomed.delay(13, when="after")) == 13
    assert (booked(project, 13), result.name, result.args) == (1, project.doomed.name, [13])


def test_a_commit_that_fails_fails_the_chord(project):
    result = chord([project.doomed.s(12, when="never")])(project.logged.s())
    wait_until(result.ready, timeout=90)
    assert result.failed() and booked(project, 12) == 0


def test_copies_start_a_link_once_and_it_is_the_tasks_child(project):
    signature = project.counted.s(9).set(task_id=(id := str(uuid.uuid4())), link=project.logged.s())
    results = [signature.delay() for _ in range(3)]
    wait_until(lambda: project.worker.output().count(f"[{id}]: dropped") == 2, timeout=90)
    assert outcome(results[0]) == 9
    assert [outcome(child) for child in results[0].children] == [9]
    assert (project.folder / "logged-9").read_text() == "x"


def test_links_may_be_chains_and_groups_and_a_replacement_a_group(project):
    links = [project.logged.s() | project.counted.s(), group(project.counted.s(), project.counted.s())]
    project.counted.s(10).set(link=links).delay()
    wait_until(lambda: booked(project, 10) == 4, timeout=90)
    assert outcome((project.fans_out.s(11) | project.echo.s()).delay()) == "[11, 11]"


def test_an_outage_of_the_database_uses_no_retry(project):
    results = [sent(project, task.s()) for task in (project.patient, project.plain_and_patient)]
    wait_until(lambda: all(project.worker.output().count(f"[{each.id}]: put back") > 1 for each in results))
    (made := project.folder / "made").mkdir()
    with contextlib.closing(Store(f"sqlite:///{made}/marks.db")) as store:
        store.migrate()
    made.rename(project.folder / "late")
    assert [outcome(each) for each in results] == ["ran", "ran"]
