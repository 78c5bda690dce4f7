"""What schema version 1 stored opens whole in version 2."""

import asyncio
import subprocess
import textwrap

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from werkzeug.test import Client

from seawall import idempotency
from seawall.durable import Saga, SchemaError, Store, metadata
from seawall.durable._db.causes import cause_of
from seawall.durable._db.migrations import script
from seawall.durable._db.schema import VERSION, queue, versions
from tests.durable import version_1
from tests.durable.support import effects_in, on_postgresql, on_servers, on_sqlite, process, record, tables, write_app
from tests.support.docs import ROOT
from tests.support.processes import wait_until


@pytest.fixture
def old(empty_url, kind):
    store = Store(empty_url)
    store._maintenance_tasks.clear()  # by now, the rows may be old enough to be purged
    version_1.restore(store.engine, kind)
    tables.create_all(store.engine)
    yield store
    store.close()


def assert_upgraded_whole(engine, kind):
    with engine.connect() as connection:
        assert connection.scalars(sa.select(versions)).all() == [VERSION]
        for name, rows in version_1.rows_of(kind).items():
            if rows and name not in ("effects", "seawall_schema"):
                stored = [column for column in metadata.tables[name].c if column.name in rows[0]]
                now = connection.execute(sa.select(*stored)).mappings().all()
                assert len(now) == len(rows) and all(row in now for row in rows)
        failed = sa.select(queue.c.cause, queue.c.failing_since.is_not(None)).where(queue.c.last_error.is_not(None))
        assert sorted(connection.execute(failed)) == [
            ("ConnectionRefusedError: the mail server is down", True),
            ("GiveUp: no order # in the books", False),
            ("no subscription takes this topic", False),
        ]


def test_the_work_that_version_1_left_is_finished_once_and_in_order(old, kind):
    with pytest.raises(SchemaError, match=r"version 1, and this release needs 2.*seawall db migrate"):
        old.check()
    old.migrate()
    assert_upgraded_whole(old.engine, kind)
    with old.engine.begin() as tx:
        assert not [
            each for each in compare_metadata(MigrationContext.configure(tx), metadata) if "effects" not in str(each)
        ]
        tx.execute(queue.update().where(queue.c.position == 0, queue.c.dead_at.is_(None)).values(due_at=1))
        tx.exec_driver_sql("UPDATE seawall_leases SET expires_at = 1")

    calls, saga = [], Saga("order")
    saga.step("reserve", lambda step: {"shelf": 7}, undo=lambda step: calls.append(("release", step.input)))
    saga.step("charge", lambda step: calls.append(("charge", step.input)), undo=None, pivot=True)
    saga.step("mail", lambda step: calls.append(("mail", step.input)), undo=None)
    old.register(saga)
    old.handler("order.*", name="books")(record)
    assert old.dead_letters.replay(subscription="books") == 1
    old.sagas.retry("stuck")
    old.drain()

    done = effects_in(old)
    for key in ("dead", "retrying", "leased"):
        assert [what for what in done if what.endswith(key)] == [key, f"after {key}", f"last after {key}"]
    assert [what for what in done if what.endswith("committed")] == ["after committed", "last after committed"]
    assert len(done) == 12 and done.index("in the outbox") > done.index("last after leased")
    assert sorted(calls) == [
        *(("charge", id) for id in ("in flight", "not begun")),
        *(("mail", id) for id in ("in flight", "not begun", "stuck")),
        ("release", "turning back"),
    ]
    assert old.sagas.count(state="completed") == 4 and old.saga("turning back").state == "compensated"
    [letter] = old.dead_letters.list()
    assert (letter.message.data, letter.message.headers) == ({"note": "Zoë 🌊"}, {"traceparent": "00-abc"})
    assert (old.status().backlog, sum(each.delayed for each in old.status().subscriptions)) == (0, 1)

    keyed = idempotency.WSGIMiddleware(lambda *request: 1 / 0, store=old, scope=lambda request: "ada")
    again = Client(keyed).post("/charges", headers={"Idempotency-Key": "c-1"}, data=b"1990", buffered=True)
    assert (again.status_code, again.text) == (201, "charged once")


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    """The path of its source."""
    folder, commit = tmp_path_factory.mktemp("last_release"), "92ab8cc"
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the repository lacks the commit {commit}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return str(folder / "src")


@on_servers
@pytest.mark.skipif(sa.__version__.startswith("2.0."), reason="the last release needs SQLAlchemy 2.1")
def test_a_running_worker_of_version_1_stops_cleanly_and_loses_nothing(empty_url, tmp_path, last_release):
    app = """
        @store.handler("order.paid", name="books", timeout=600)
        def books(tx, message):
            time.sleep(600 if message.data == 199 else 0.02)  # so it is still at work, however late the migration
            record(tx, message.data)

        store.migrate()

        def publish(numbers):
            with store.engine.begin() as tx:
                for number in numbers:
                    store.publish(tx, "order.paid", number, key=str(number % 5))

        publish(range(200))
        atexit.register(publish, range(200, 210))  # the old release can still publish after the migration
    """
    write_app(tmp_path, empty_url, "import atexit\n" + textwrap.dedent(app), lease=1)
    store = Store(empty_url)
    store.handler("order.paid", name="books")(record)
    tables.create_all(store.engine)
    with process(tmp_path, "-m", "seawall", "worker", "app:store", PYTHONPATH=last_release) as worker:
        wait_until(lambda: effects_in(store), timeout=60)
        store.migrate()
        assert worker.wait(60) == 2 and len(effects_in(store)) < 200
    log = worker.log.read_text()
    assert "upgrade Seawall" in log
    # The old release rolls back a handler that is running when it stops, and may print that handler's traceback.
    assert "Traceback" not in log or "seawall.durable.link.Abandoned" in log
    store.drain()
    done = [int(what) for what in effects_in(store)]
    assert sorted(done, key=lambda number: number % 5) == sorted(range(210), key=lambda number: number % 5)
    store.close()


@on_sqlite
def test_an_upgrade_that_another_tool_has_run_is_taken_up(old, kind):
    version_1.run_script(old.engine, script(kind, from_version=1))
    old.check()
    assert_upgraded_whole(old.engine, kind)


@on_postgresql
async def test_a_migration_gives_way_to_the_applications_transaction(old, kind):
    with old.engine.begin() as tx:
        tx.exec_driver_sql("LOCK TABLE seawall_sagas IN ROW EXCLUSIVE MODE")
        migrating = asyncio.create_task(asyncio.to_thread(old.migrate))
        await asyncio.sleep(0.3)
        tx.exec_driver_sql("LOCK TABLE seawall_outbox IN ROW EXCLUSIVE MODE")
    await migrating
    assert_upgraded_whole(old.engine, kind)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("KeyError: 'email'", "KeyError: 'email'"),
        ("GiveUp: no order 404 for ada@example.org", "GiveUp: no order # for #"),
        ("S3Error: no object 0b7e4c1a-77aa-4d0e-9a3c-5d1f2b6e8c90", "S3Error: no object #"),
        ("MessageRefused: the answer was 422 after 31 ms", "MessageRefused: the answer was 422 after # ms"),
        ("x" * 5000, "x" * 255),
    ],
    ids=lambda text: text[:12],
)
def test_a_cause_leaves_out_what_differs_between_messages(error, cause):
    assert cause_of(error) == cause
