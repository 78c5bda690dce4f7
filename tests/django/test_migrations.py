"""If these fail after a change to the tables, that change needs a migration: see `seawall/django/migrations`."""

import io

import pytest
import sqlalchemy as sa
from django.core.management import call_command
from django.db import connection
from django.test import override_settings

import seawall.django
from seawall.durable import Store, metadata
from seawall.durable._db import schema
from tests.django import site
from tests.durable import version_1
from tests.durable.test_upgrade import assert_upgraded_whole
from tests.support.databases import KINDS, fresh_database
from tests.support.processes import wait_until


@pytest.fixture(params=KINDS)
def empty(request, tmp_path):
    with fresh_database(request.param, tmp_path) as url, site.pointed_at(url):
        yield url


def migrate(*target):
    call_command("migrate", *target, verbosity=0)


def reflected(url):
    def plain(value):
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        if isinstance(value, list):
            return [plain(each) for each in value]
        return str(value) if isinstance(value, sa.ClauseElement) else repr(value)

    with sa.create_engine(url, poolclass=sa.NullPool).connect() as own:
        look = sa.inspect(own)
        parts = [look.get_columns, look.get_pk_constraint, look.get_indexes]
        if own.dialect.name == "mysql" or not sa.__version__.startswith("2.0."):  # 2.0 reflects only MySQL's.
            parts.append(look.get_table_options)
        names = [name for name in look.get_table_names() if name.startswith("seawall_")]
        found = {name: [plain(part(name)) for part in parts] for name in names}
        return found, found and own.execute(sa.select(schema.versions)).all()


def test_the_migrations_make_what_the_store_makes_and_can_be_undone(empty, request, tmp_path_factory):
    with fresh_database(request.node.callspec.params["empty"], tmp_path_factory.mktemp("store")) as url:
        store = Store(url)
        store.migrate()
        store.close()
        expected = reflected(url)
    migrate()
    assert set(expected[0]) == set(metadata.tables)
    assert reflected(empty) == expected
    migrate("seawall", "zero")
    assert not reflected(empty)[0]


def test_tables_that_are_there_are_kept_and_an_interrupted_run_is_finished(empty):
    store = seawall.django.store
    store.migrate()
    expected = reflected(empty)
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", 7)
        tx.execute(sa.delete(schema.versions))
        schema.leases.drop(tx)
        next(iter(schema.inbox.indexes)).drop(tx)
    migrate()
    assert reflected(empty) == expected and store.status().backlog == 1


def test_the_rows_of_version_1_are_upgraded_whole(empty, request):
    kind, engine = request.node.callspec.params["empty"], sa.create_engine(empty, poolclass=sa.NullPool)
    version_1.restore(engine, kind)
    migrate()
    assert_upgraded_whole(engine, kind)


@pytest.mark.parametrize("empty", ["postgresql"], indirect=True)
def test_a_migration_gives_way_to_a_worker_of_version_1_in_the_middle_of_a_cycle(empty, in_thread):
    migrate("seawall", "0001")
    is_waiting = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'seawall_queue'::regclass")
    with sa.create_engine(empty, poolclass=sa.NullPool).begin() as cycle:
        cycle.exec_driver_sql("DELETE FROM seawall_queue")
        migrating = in_thread(migrate)
        wait_until(lambda: cycle.scalar(is_waiting))
        cycle.exec_driver_sql("DELETE FROM seawall_outbox")
    migrating.result()
    seawall.django.store.check()


@pytest.fixture
def on_sqlite(tmp_path):
    with site.pointed_at(url := f"sqlite:///{tmp_path}/shop.db"):
        yield url


def test_a_migration_does_not_follow_the_tables_of_a_later_release(on_sqlite):
    later = schema.table("later", sa.Column("id", sa.Integer))
    try:
        migrate()
    finally:
        metadata.remove(later)
    assert set(reflected(on_sqlite)[0]) == set(metadata.tables)


def test_migrate_stores_the_subscriptions(on_sqlite):
    seawall.django.handler("order.*", name="shipping")(lambda message: None)
    migrate()
    assert [each.name for each in seawall.django.store.status().subscriptions] == ["shipping"]


def test_the_tables_are_made_with_migrations_turned_off(on_sqlite):
    with override_settings(MIGRATION_MODULES={"seawall": None}):
        migrate()
    assert set(metadata.tables) <= set(connection.introspection.table_names())


def test_sqlmigrate_prints_and_makemigrations_finds_nothing(on_sqlite):
    call_command("sqlmigrate", "seawall", "0001", stdout=(printed := io.StringIO()))
    assert "CREATE TABLE seawall_outbox" in printed.getvalue()
    call_command("makemigrations", "seawall", check=True, verbosity=0)
