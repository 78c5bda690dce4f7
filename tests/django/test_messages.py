import contextlib
import threading
import time

import psycopg.sql
import pytest
import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import DatabaseError, IntegrityError, connection, connections, transaction

import seawall.django
from seawall.django import first_time, handler, publish, publish_many, start
from seawall.django.testing import published
from seawall.durable import InvalidMessage, Saga, SagaError, StepFailed
from tests.django import site
from tests.django.shop.models import Order
from tests.support.databases import PostgreSQL
from tests.support.processes import wait_until


@pytest.fixture
def store(database):
    return seawall.django.store


def notes():
    return sorted(Order.objects.values_list("note", flat=True))


def test_a_message_exists_if_and_only_if_its_transaction_commits(store):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        publish("lost", 1)
        raise ZeroDivisionError
    with transaction.atomic():
        with pytest.raises(InvalidMessage):
            publish("bad", {1: 2})
        id = publish("kept", {"text": "100% '%s' 🦀"}, key="k", headers={"a": "b"})
        with transaction.atomic():
            store.publish(connection, "in a savepoint", 1)
            transaction.set_rollback(True)
    [message] = published()
    assert (message.id, message.topic, message.data) == (id, "kept", {"text": "100% '%s' 🦀"})
    assert (message.key, message.headers) == ("k", {"a": "b"})


@site.on_sqlite
def test_publishing_outside_a_transaction_is_refused(store):
    with pytest.raises(transaction.TransactionManagementError, match=r"inside transaction\.atomic"):
        publish("order.paid", 1)
    assert published() == []


@site.on_sqlite
def test_a_commit_wakes_the_workers(store):
    woken = []
    store._wakers.add(lambda: woken.append(True))
    with transaction.atomic():
        publish("order.paid", 1)
        assert not woken
    assert woken


def test_a_handlers_writes_happen_once_through_copies_and_failures(store):
    committed = []

    @handler("order.paid", name="sync", backoff=0.01)
    def book(message):
        Order.objects.create(note=f"sync {message.attempt}")
        publish("order.booked", message.attempt)
        transaction.on_commit(lambda: committed.append(message.attempt))
        assert message.attempt > 1

    @handler("order.booked", name="async", backoff=0.01)
    async def tell(message):
        await Order.objects.acreate(note=f"async {message.attempt} after {message.data}")
        assert message.attempt > 1

    with transaction.atomic():
        for _ in range(2):
            publish("order.paid", 1, id="same")
    store.drain()
    assert (notes(), committed) == (["async 2 after 2", "sync 2"], [2])


def test_messages_that_follow_each_other_share_a_connection_which_is_then_closed(store):
    used = []

    @handler("order.paid", name="books", concurrency=1)
    def book(message):
        used.append((connections["default"], connection.connection))

    with transaction.atomic():
        for number in range(30):
            publish("order.paid", number, key="k")
    store.drain()
    assert len({id(driver) for _, driver in used}) < 15
    wait_until(lambda: all(wrapper.connection is None for wrapper, _ in used))


def test_many_are_published_at_once_and_handled_in_batches(store):
    @handler("order.paid", name="books", batch=10)
    def book(messages):
        Order.objects.create(note="".join(message.data for message in messages))

    with transaction.atomic():
        publish_many("order.paid", ["a", "%s", "🦀"], key="k")
    store.drain()
    assert notes() == ["a%s🦀"]


def test_a_commit_on_the_drivers_connection_never_repeats_an_effect(store):
    @handler("order.paid", name="books", backoff=0.001)
    def book(message):
        Order.objects.create(note=message.data)
        connection.connection.commit()
        assert message.data == "returns"

    with transaction.atomic():
        publish_many("order.paid", ["returns", "fails"])
    store.drain()
    [letter] = store.dead_letters.list()
    assert notes() == ["fails", "returns"] and "committed some of its writes" in letter.errors[-1].error


def insert(note):
    return f"INSERT INTO shop_order (note) VALUES ('{note}')"


def with_the_drivers_commit(note):
    driver = connection.connection
    driver.cursor().execute(insert(note))
    driver.commit()


def in_sql_on(cursor, note):
    cursor.execute(insert(note))
    cursor.execute("COMMIT")


def in_a_second_transaction(note):
    connection.connection.cursor().execute(insert("rolled back"))
    connection.connection.rollback()
    with_the_drivers_commit(note)


COMMITS = {
    "driver": with_the_drivers_commit,
    "own cursor": lambda note: in_sql_on(connection.connection.cursor(), note),
    "inner cursor": lambda note: in_sql_on(connection.cursor().cursor, note),
    "sql": lambda note: in_sql_on(connection.cursor(), note),
    "after a rollback": in_a_second_transaction,
}


def test_a_commit_before_a_handlers_first_query_never_repeats_an_effect(store):
    @handler("order.paid", name="books", backoff=0.001, attempts=2, concurrency=1)
    def book(message):
        COMMITS[message.data](message.data)
        raise ValueError("no such account")

    with transaction.atomic():
        publish_many("order.paid", list(COMMITS))
    store.drain()
    assert notes() == sorted(COMMITS)
    assert ["by itself" in letter.errors[-1].error for letter in store.dead_letters.list()] == [True] * len(COMMITS)


@pytest.mark.parametrize("how", ["driver", "sql"])
def test_a_local_step_that_commits_by_itself_is_never_repeated(store, how):
    def book(context):
        COMMITS[how](context.input)
        assert context.input == "returns"

    saga = store.register(Saga("order").step("book", book, undo=None, local=True, backoff=0.001))
    with transaction.atomic():
        ids = [start(saga, input) for input in ("returns", "fails")]
    store.drain()
    assert ([store.saga(id).state for id in ids], notes()) == (["completed", "stuck"], ["fails", "returns"])
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM seawall_handler_transactions")
        assert cursor.fetchone() == (0,)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_local_steps_commit_is_seen_in_composed_sql(store):
    def book(context):
        with connection.cursor() as cursor:
            cursor.execute(psycopg.sql.SQL(f"{insert('once')}; COMMIT"))
        raise ValueError("no such account")

    saga = store.register(Saga("order").step("book", book, undo=None, local=True, backoff=0.001))
    with transaction.atomic():
        id = start(saga, None)
    store.drain()
    assert (store.saga(id).state, notes()) == ("stuck", ["once"])


@pytest.mark.parametrize("then_the_orm", [False, True])
def test_a_write_on_the_drivers_connection_commits_with_the_rest(store, then_the_orm):
    @handler("order.paid", name="books")
    def books(message):
        connection.connection.cursor().execute("INSERT INTO shop_order (note) VALUES ('driver')")
        if then_the_orm:
            Order.objects.create(note="orm")

    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    assert notes() == ["driver", "orm"][: 1 + then_the_orm]


def test_handlers_that_read_and_then_write_run_side_by_side(store):
    @handler("order.paid", name="counter", attempts=1)
    def count(message):
        Order.objects.create(note=str(Order.objects.count()))

    with transaction.atomic():
        for number in range(12):
            publish("order.paid", number)
    store.drain()
    assert Order.objects.count() == 12


def test_a_swallowed_database_error_is_not_taken_for_success(store):
    order = Order.objects.create(note="there")

    @handler("order.paid", name="careless", attempts=1)
    def careless(message):
        Order.objects.create(note="half")
        with contextlib.suppress(IntegrityError):
            Order.objects.create(id=order.id)

    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    assert notes() == ["there"] and store.status().dead_letters == 1


@pytest.mark.parametrize("url", ["sqlite", "mariadb"], indirect=True)
def test_a_rollback_by_the_database_fails_the_attempt_even_if_it_is_caught(store, other, in_thread):
    first, second = (Order.objects.create(note="row").pk for _ in range(2))

    def lock(pk):
        return f"SELECT id FROM shop_order WHERE id = {pk} FOR UPDATE"

    def be_rolled_back(cursor):
        if connection.vendor == "sqlite":
            return cursor.execute(f"INSERT OR ROLLBACK INTO shop_order (id, note) VALUES ({first}, 'again')")
        cursor.execute(lock(first))
        other.exec_driver_sql("INSERT INTO shop_order (note) VALUES " + ", ".join(["('the heavier one wins')"] * 50))
        other.exec_driver_sql(lock(second))
        rival = in_thread(lambda: (other.exec_driver_sql(lock(first)), other.rollback()))
        try:
            return cursor.execute(lock(second))
        finally:
            rival.result()

    @handler("order.paid", name="books", backoff=0.001)
    def book(message):
        Order.objects.create(note="debit")
        with contextlib.suppress(DatabaseError), connection.cursor() as cursor:
            if message.attempt == 1:
                be_rolled_back(cursor)
        Order.objects.create(note="credit")

    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    assert notes() == ["credit", "debit", "row", "row"]


def test_a_handler_past_its_timeout_frees_its_locks_and_cannot_write(store, overrun):
    Order.objects.create(note="old")
    go_on, ended = threading.Event(), threading.Event()

    @handler("order.paid", name="slow", timeout=1, backoff=0.01)
    def slow(message):
        Order.objects.update(note=f"attempt {message.attempt}")
        if message.attempt == 1:
            try:
                overrun()
                go_on.wait(60)
                Order.objects.create(note="late")
            finally:
                ended.set()

    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    go_on.set()
    assert ended.wait(30)
    [note] = notes()
    assert note.startswith("attempt") and note != "attempt 1"


def test_a_handlers_limits_do_not_stay_on_its_connection(database):
    from seawall.django._transactions import AtomicTransaction

    show = {"postgresql": "SHOW statement_timeout", "mysql": "SELECT @@wait_timeout", "sqlite": "PRAGMA busy_timeout"}
    connection.ensure_connection()
    connection.close_at, driver = None, connection.connection

    def limit():
        with connection.cursor() as cursor:
            cursor.execute(show[database])
            return cursor.fetchone()

    before = limit()
    with contextlib.closing(AtomicTransaction(7)) as attempt:
        attempt.open()
        assert database == "sqlite" or limit() != before
        attempt.commit()
    assert connection.connection is driver and limit() == before


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(
    "spoil",
    [
        "UPDATE seawall_queue SET lease = 'another'",
        "CREATE TEMP TABLE t (n INT UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO t VALUES (1), (1)",
    ],
)
def test_a_commit_that_is_refused_keeps_no_write_and_runs_no_hook(store, spoil):
    tries, committed = [], []

    @handler("order.paid", name="books", backoff=0.01)
    def book(message):
        tries.append(number := len(tries))
        Order.objects.create(note=str(number))
        transaction.on_commit(lambda: committed.append(number))
        if not number:
            with connection.cursor() as cursor:
                cursor.execute(spoil)

    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    assert (notes(), committed) == (["1"], [1])


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_handler_leaves_a_connection_that_has_become_read_only(store):
    drivers = []

    @handler("order.paid", name="books", attempts=1, concurrency=1)
    def book(message):
        drivers.append(connection.connection)
        Order.objects.create(note=str(message.data))
        if message.data == 1:
            with connection.cursor() as cursor:
                cursor.execute("SET default_transaction_read_only = on")

    with transaction.atomic():
        publish_many("order.paid", [1, 2], key="k")
    store.drain()
    assert notes() == ["1", "2"] and drivers[0] is not drivers[-1]


def test_a_handler_and_a_local_step_commit_though_the_settings_turn_autocommit_off(database, url):
    def book(note):
        assert note not in tries
        tries.append(note)
        Order.objects.create(note=note)
        transaction.on_commit(lambda: committed.append(note))

    tries, committed = [], []
    with site.pointed_at(url, AUTOCOMMIT=False):
        store = seawall.django.store
        handler("order.paid", name="books", attempts=1)(lambda message: book("handler"))
        saga = store.register(Saga("order").step("book", lambda _: book("step"), undo=None, local=True, attempts=1))
        publish("order.paid", 1)
        id = start(saga, None)
        transaction.commit()
        store.drain()
        assert notes() == sorted(committed) == ["handler", "step"] and store.saga(id).state == "completed"


def test_first_time(store):
    with transaction.atomic():
        assert first_time("refunds", "r-1")
        transaction.set_rollback(True)
    with transaction.atomic():
        assert [first_time("refunds", id) for id in ("r-1", "r-1", "R-1")] == [True, False, True]


def test_a_saga_starts_with_its_transaction_and_its_local_steps_use_the_orm(store):
    def reserve(context):
        Order.objects.create(note=f"reserved in attempt {context.attempt}")
        assert context.attempt > 1

    def look(context):
        return Order.objects.count()

    async def charge(context):
        raise StepFailed(f"declined, with {await Order.objects.acount()} and {context.results['look']}")

    checkout = Saga("checkout")
    checkout.step("reserve", reserve, undo=lambda _: Order.objects.create(note="released").id, local=True, backoff=0.01)
    checkout.step("look", look, undo=None).step("charge", charge, undo=None)
    store.register(checkout)
    with transaction.atomic():
        start(checkout, {"order": 6})
        transaction.set_rollback(True)
    with transaction.atomic():
        id = start(checkout, {"order": 7}, id="order-7")
        assert start(checkout, {"order": 7}, id=id) == id
        with pytest.raises(SagaError, match="another name or input"):
            start(checkout, {"order": 8}, id=id)
    store.drain()
    assert store.sagas.count() == 1 and store.saga(id).state == "compensated"
    assert "declined, with 1 and 1" in repr(store.saga(id))
    assert notes() == ["released", "reserved in attempt 2"]


def test_the_store_still_takes_sqlalchemys_transactions(store):
    with store.engine.begin() as tx:
        store.publish(tx, "order.paid", tx.scalar(sa.select(7)))
    assert [message.data for message in published()] == [7]


@site.on_sqlite
def test_the_commands_find_the_store(store, capsys):
    with transaction.atomic():
        publish("order.paid", 1)
    store.drain()
    call_command("seawall", "dead-letters", "list", "--json")
    assert '"order.paid"' in capsys.readouterr().out
    with pytest.raises(CommandError, match="No such command"):
        call_command("seawall", "wroker")


def test_an_outage_of_the_database_uses_no_attempt_of_a_handler():
    with PostgreSQL() as server, site.pointed_at(server.create_database(), CONN_MAX_AGE=None):
        call_command("migrate", run_syncdb=True, verbosity=0)
        restarts = [threading.Timer(1, server.start)]

        @handler("order.paid", name="shipping", attempts=1, backoff=0.01)
        def ship(message):
            if restarts:
                server.kill()
                restarts.pop().start()
            Order.objects.create(note="shipped")

        with transaction.atomic():
            publish("order.paid", 1)
        seawall.django.store.drain()
        connection.close()
        assert notes() == ["shipped"]


@site.on_sqlite
def test_nothing_connects_without_djangos_options(store):
    async def ship(tx, message): ...

    with pytest.raises(TypeError, match="plain def"):
        store.handler("order.paid", name="shipping")(ship)
    with pytest.raises(ImproperlyConfigured, match="no async engine"):
        store.async_engine.connect()


@contextlib.contextmanager
def pool_of_one(url):
    pytest.importorskip("psycopg_pool")
    with site.pointed_at(url, OPTIONS={"pool": {"min_size": 1, "max_size": 1, "timeout": 10}}):
        try:
            yield
        finally:
            connection.close()
            connection.close_pool()


on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


@on_postgresql
@pytest.mark.parametrize("has_written", [True, False])
def test_a_thread_past_its_timeout_neither_starves_nor_spoils_djangos_pool(
    url, database, overrun, in_thread, has_written
):
    go_on = threading.Event()
    with pool_of_one(url):

        @handler("order.paid", name="slow", timeout=1, attempts=1)
        def slow(message):
            if has_written:
                Order.objects.create(note="early")
            overrun()
            go_on.wait(60)
            Order.objects.create(note="late")

        with transaction.atomic():
            publish("order.paid", 1)
        connection.close()
        seawall.django.store.drain()
        try:
            assert in_thread(notes).result() == []
        finally:
            go_on.set()
        wait_until(lambda: connection.pool.get_stats()["pool_available"] >= 1 and connection.pool.max_size == 1)
        time.sleep(0.2)
        assert [in_thread(notes).result() for _ in range(3)] == [[]] * 3
        assert connection.pool.min_size == 1


@on_postgresql
def test_a_timeout_spares_a_connection_that_the_handler_has_returned_to_djangos_pool(url, database, in_thread):
    from seawall.django._transactions import AtomicTransaction

    with pool_of_one(url):
        attempt, is_returned, go_on = AtomicTransaction(30), threading.Event(), threading.Event()

        def run():
            attempt.open()
            transaction.on_commit(lambda: (connection.close(), is_returned.set(), go_on.wait(60)))
            attempt.commit()
            attempt.close()

        running = in_thread(run)
        assert is_returned.wait(30)
        try:
            with transaction.atomic():
                Order.objects.create(note="first")
                attempt.abort()
                time.sleep(0.5)
                Order.objects.create(note="second")
        finally:
            go_on.set()
        running.result()
        assert notes() == ["first", "second"]


@site.on_sqlite
@pytest.mark.parametrize("read", [list, lambda cursor: cursor.fetchall()])
def test_a_result_that_is_read_after_the_timeout_raises_and_does_not_come_short(database, read):
    from seawall.django._transactions import AtomicTransaction

    attempt = AtomicTransaction(30)
    attempt.open()
    try:
        Order.objects.bulk_create(Order(note=each) for each in "abc")
        with connection.cursor() as cursor:
            cursor.execute("SELECT note FROM shop_order")
            attempt.abort()
            wait_until(lambda: not connection.connection.in_transaction)
            with pytest.raises(DatabaseError, match="time for this transaction is up"):
                read(cursor)
    finally:
        attempt.close()
