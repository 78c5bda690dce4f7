"""Libraries that are not covered. Their writes lift the deadline, and only their writes do."""

import asyncio
import http.client
import inspect
import pickle
import sqlite3
import time
from contextlib import closing, suppress
from functools import partial

import aiomysql
import aiosqlite
import asyncpg
import confluent_kafka
import grpc
import kombu
import nats
import psycopg
import psycopg2
import psycopg2.extras
import pycurl
import pymongo
import pytest
import requests
import sqlalchemy as sa

import seawall
from seawall.auto import _hook
from seawall.auto._clients import writes
from tests.auto.support import LONG, TIMEOUT, serve, serve_async, with_long_timeout, with_requests
from tests.support.brokers import nats_server
from tests.support.databases import fresh_database
from tests.support.http_server import time_out
from tests.support.processes import free_port

LATE = 1.5 * TIMEOUT
READ, WRITE = "SELECT 1", "CREATE TEMPORARY TABLE orders (id int)"


def is_lifted():
    return seawall.time_left() == LONG


def lifts(step):
    served = serve(lambda: (step(), is_lifted())[1])
    assert served.error is None
    return served.result


async def lifts_async(step):
    async def handler():
        await step()
        return is_lifted()

    served = await serve_async(handler)
    assert served.error is None
    return served.result


def arguments_for(url, database):
    url = sa.make_url(url)
    return {"host": url.host, "port": url.port, "user": url.username, database: url.database}


@pytest.fixture
def postgres_url(tmp_path):
    with fresh_database("postgresql", tmp_path) as url:
        yield url


@pytest.fixture
def mysql_url(tmp_path):
    with fresh_database("mariadb", tmp_path) as url:
        yield url


@pytest.fixture
def watching(protect):
    protect(timeout=LONG, uncovered=["asyncpg", "psycopg", "psycopg2", "pymongo", "grpc"])
    assert not _hook.has_unseen_writes()


@pytest.mark.usefixtures("watching")
class TestWritesThatAreSeen:
    def check(self, connection, **options):
        with closing(connection), closing(connection.cursor(**options)) as cursor:
            assert (lifts(lambda: cursor.execute(READ)), lifts(lambda: cursor.execute(WRITE))) == (False, True)

    def test_psycopg(self, postgres_url):
        self.check(psycopg.connect(**arguments_for(postgres_url, "dbname")))

    @pytest.mark.parametrize("factory", [None, psycopg2.extras.RealDictConnection])
    def test_psycopg2_keeps_the_services_factories(self, postgres_url, factory):
        connection = psycopg2.connect(connection_factory=factory, **arguments_for(postgres_url, "dbname"))
        cursor = connection.cursor()
        cursor.execute(query="SELECT 1 AS one")
        assert cursor.fetchone() == ({"one": 1} if factory else (1,))
        self.check(connection, cursor_factory=psycopg2.extras.NamedTupleCursor)

    @pytest.mark.parametrize("name", ["pymysql", "MySQLdb"])
    def test_mysql(self, mysql_url, name):
        driver = pytest.importorskip(name)
        assert writes.watch(name)
        self.check(driver.connect(**arguments_for(mysql_url, "database")))

    def test_sqlite(self):
        self.check(sqlite3.connect(":memory:"))
        with closing(sqlite3.connect(":memory:")) as connection:
            assert lifts(lambda: connection.execute(WRITE))

    def test_sqlite_with_the_cursor_of_a_read(self):
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.row_factory = sqlite3.Row
            cursor = connection.execute("SELECT ? AS one", [1])
            assert cursor.fetchone()["one"] == 1
            assert lifts(lambda: cursor.execute(WRITE))

    def test_sqlite_keeps_the_services_factory(self):
        class Shop(sqlite3.Connection):
            def cursor(self):
                return super().cursor(Orders)

        class Orders(sqlite3.Cursor):
            pass

        connection = sqlite3.connect(":memory:", factory=Shop)
        assert isinstance(connection, Shop)
        assert isinstance(connection.cursor(), Orders)
        self.check(connection)

    def test_sqlite_through_dbapi2(self):
        self.check(sqlite3.dbapi2.connect(":memory:"))

    @pytest.mark.filterwarnings("ignore:Passing more than 1 positional:DeprecationWarning")
    def test_sqlite_with_its_factory_given_by_position(self):
        self.check(sqlite3.connect(":memory:", 5, 0, None, True, sqlite3.Connection))

    def test_sqlite_with_factory_functions(self):
        shop, orders = type("Shop", (sqlite3.Connection,), {}), type("Orders", (sqlite3.Cursor,), {})
        self.check(sqlite3.connect(":memory:", factory=partial(shop)))
        self.check(sqlite3.connect(":memory:"), factory=partial(orders))
        assert not _hook.has_unseen_writes()

    def test_psycopg2_with_factory_functions(self, postgres_url):
        factory = partial(psycopg2.extras.RealDictConnection)
        connection = psycopg2.connect(connection_factory=factory, **arguments_for(postgres_url, "dbname"))
        self.check(connection, cursor_factory=partial(psycopg2.extras.NamedTupleCursor))
        assert not _hook.has_unseen_writes()

    def test_a_connection_that_cannot_be_watched_is_assumed_to_write(self):
        assert lifts(lambda: sqlite3.connect(":memory:", factory=partial(sqlite3.Connection)).close())
        assert _hook.has_unseen_writes()

    def test_sqlite_scripts(self):
        with closing(sqlite3.connect(":memory:")) as connection:
            scripts = "PRAGMA foreign_keys = ON", f"{READ}; {WRITE}"
            assert [lifts(partial(connection.executescript, script)) for script in scripts] == [False, True]

    def test_an_orms_sqlite_connection_is_left_to_the_orm(self):
        with closing(sa.create_engine("sqlite://", poolclass=sa.NullPool).raw_connection()) as connection:
            assert type(connection.driver_connection) is sqlite3.Connection

    async def test_aiosqlite(self):
        assert writes.watch("aiosqlite")
        async with aiosqlite.connect(":memory:") as connection, connection.execute(READ) as cursor:
            assert await cursor.fetchone() == (1,)
            assert [await lifts_async(lambda s=s: connection.execute(s)) for s in (READ, WRITE)] == [False, True]

    async def test_aiomysql(self, mysql_url):
        assert writes.watch("aiomysql")
        async with aiomysql.connect(**arguments_for(mysql_url, "db")) as connection, connection.cursor() as cursor:
            assert [await lifts_async(lambda s=s: cursor.execute(s)) for s in (READ, WRITE)] == [False, True]

    async def test_nats(self, tmp_path):
        assert writes.watch("nats")
        assert inspect.iscoroutinefunction(nats.NATS.publish)
        with nats_server(tmp_path) as server:
            async with await nats.connect(server.url) as client:
                orders = await client.subscribe("orders")
                assert await lifts_async(lambda: client.publish("orders", b"paid"))
                assert (await orders.next_msg(timeout=LONG)).data == b"paid"

    async def test_asyncpg_and_its_pool(self, postgres_url):
        async with asyncpg.create_pool(min_size=1, **arguments_for(postgres_url, "database")) as pool:

            async def handler():
                async with pool.acquire() as connection:
                    await (await connection.prepare(READ)).fetch()
                after_read = is_lifted()
                await pool.execute(WRITE)
                return after_read, is_lifted()

            assert (await serve_async(handler)).result == (False, True)

    def test_a_driver_under_an_orm_lifts_nothing_before_the_commit(self, postgres_url):
        engine = sa.create_engine(postgres_url, poolclass=sa.NullPool)

        def write_and_roll_back():
            with engine.connect() as connection:
                connection.execute(sa.text(WRITE))

        assert not lifts(write_and_roll_back)

    def test_pymongo(self):
        def failing(step):
            with suppress(pymongo.errors.ServerSelectionTimeoutError):
                step({})

        with pymongo.MongoClient("127.0.0.1", free_port(), serverSelectionTimeoutMS=0) as client:
            orders = client.shop.orders
            assert [lifts(lambda s=s: failing(s)) for s in (orders.find_one, orders.insert_one)] == [False, True]

    def test_grpc(self):
        with grpc.insecure_channel(f"127.0.0.1:{free_port()}") as channel:
            assert lifts(lambda: channel.unary_unary("/Shop/Order").future(b"").cancel())

    def test_kombu(self):
        assert writes.watch("kombu.transport.pyamqp")
        with kombu.Connection("memory://") as connection:
            assert lifts(lambda: connection.Producer().publish("paid"))

    @pytest.mark.parametrize("name", ["Producer", "SerializingProducer"])
    def test_confluent_kafka(self, name):
        assert writes.watch("confluent_kafka")
        producer = getattr(confluent_kafka, name)({"log_level": 0})
        assert isinstance(producer, confluent_kafka.Producer)
        assert producer.produce.__name__ == "produce"
        assert lifts(lambda: producer.produce("orders", b"paid"))
        producer.purge()

    async def test_confluent_kafkas_async_producer(self):
        library = pytest.importorskip("confluent_kafka.aio")
        assert writes.watch("confluent_kafka.aio")
        producer = library.AIOProducer({"log_level": 0}, buffer_timeout=0)
        assert await lifts_async(lambda: producer.produce("orders", b"paid"))
        await producer.purge()
        await producer.close()

    def test_http_client(self, server):
        def send(method):
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                connection.request(method, "/")
                connection.getresponse().read()

        assert (lifts(lambda: send("GET")), lifts(lambda: send("POST"))) == (False, True)


def test_what_stands_in_for_a_function_or_class_can_be_pickled(watching):
    for each in (sqlite3.connect, psycopg2.connect, pycurl.Curl, pycurl.CurlMulti):
        assert pickle.loads(pickle.dumps(each)) is each


def test_a_class_that_can_be_neither_changed_nor_subclassed_does_not_fail_its_import(protect, monkeypatch):
    monkeypatch.setitem(writes._METHODS, "pymongo", [("builtins:range", "count", writes.always)])
    protect(uncovered=["pymongo"])
    assert _hook.has_unseen_writes()


def test_a_driver_that_is_only_loaded_leaves_a_post_its_deadline(protect, server):
    protect(uncovered=["psycopg", "pymongo", "grpc"])
    served = serve(lambda: (time.sleep(LATE), with_requests("GET", server.url)), "POST")
    assert (served.status, server.requests) == (504, [])


@with_long_timeout
async def test_an_async_get_that_has_written_is_not_cancelled(protected, time_travel):
    async def handler():
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(WRITE)
        time_travel.skip(LONG)
        await asyncio.sleep(0.1)

    assert (await serve_async(handler)).status == 200


async def test_no_handler_is_cancelled_once_writes_cannot_be_seen(protected):
    _hook.note_unseen_writes("a library")
    assert (await serve_async(lambda: asyncio.sleep(LATE))).status == 200


def test_a_library_whose_writing_methods_have_gone_is_assumed_to_write(protect, monkeypatch):
    monkeypatch.delattr(pymongo.collection.Collection, "insert_many")
    protect(uncovered=["pymongo"])
    assert _hook.has_unseen_writes()


@with_long_timeout
@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("step", ["read", "write", "statement"])
def test_no_later_step_is_refused_after_a_write_that_cannot_be_seen(protected, server, method, step, time_travel):
    def handler():
        # The library is loaded by the handler itself, just before it writes.
        _hook.note_unseen_writes("a library")
        time_travel.skip(1.5 * LONG)
        if step == "statement":
            with sa.create_engine("sqlite://").connect() as connection:
                return connection.scalar(sa.text(READ))
        return with_requests("GET" if step == "read" else "POST", server.url)

    assert serve(handler, method).error is None


@with_long_timeout
async def test_a_job_on_an_executor_is_not_refused_after_a_write_that_cannot_be_seen(protected, server, time_travel):
    def job():
        time_travel.skip(1.5 * LONG)
        return with_requests("GET", server.url)

    _hook.note_unseen_writes("a library")
    assert (await serve_async(lambda: asyncio.get_running_loop().run_in_executor(None, job))).status == 200


@with_long_timeout
def test_after_a_write_that_cannot_be_seen_a_failure_does_not_stop_the_clean_up(
    protected, server, other_server, time_travel
):
    _hook.note_unseen_writes("a library")
    server.script(time_out(time_travel, LONG))

    def handler():
        with pytest.raises(requests.Timeout):
            with_requests("GET", server.url)
        time_travel.skip(LONG / 2)
        with_requests("GET", other_server.url)

    assert serve(handler, "POST").status == 200
