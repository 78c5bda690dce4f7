"""A request's deadline never splits a write: after its first effect, it refuses and cuts nothing more."""

import asyncio
import threading
import time

import flask
import pytest
import redis
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

import seawall
import seawall.aiohttp
import seawall.httpx2
import seawall.redis
import seawall.requests
import seawall.sqlalchemy
import seawall.wsgi
from seawall.asgi import Middleware
from seawall.testing import virtual_time
from tests.server.calling import call, serving
from tests.support.http_server import HttpServer, reply
from tests.support.lifting import beside_the_first_write
from tests.support.processes import wait_until
from tests.support.redis_server import redis_server


class Bank:
    """Each step takes the seconds given, and is entered in the books only if it is allowed to finish."""

    def __init__(self, timeout=10):
        self.books = []
        self.dependency = seawall.Dependency("bank", timeout=timeout)
        self.write = self.dependency.protect(idempotent=False)(self._step)
        self.read = self.dependency.protect(idempotent=True)(self._step)

    async def _step(self, entry, seconds=0.1):
        await asyncio.sleep(seconds)
        self.books.append(entry)


def answer_to(handler, method="POST", headers=None, **options):
    with virtual_time() as clock:
        app = Middleware(serving(lambda scope: handler()), timeout=1, **options)
        return clock.run(call(app, method=method, headers=headers))


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_after_a_write_the_handler_and_its_calls_go_on_past_the_deadline(method):
    bank = Bank()

    async def transfer():
        await bank.write("debit")
        await asyncio.sleep(2)
        await bank.read("balance", 3)
        await bank.write("credit")

    assert answer_to(transfer, method).status == 200
    assert bank.books == ["debit", "balance", "credit"]


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_until_there_is_an_effect_the_deadline_holds(method):
    bank = Bank()

    async def transfer():
        await bank.read("balance")
        await asyncio.sleep(2)
        await bank.write("debit")

    assert answer_to(transfer, method).status == 504
    assert bank.books == ["balance"]


def test_each_later_call_is_bounded_by_its_own_timeout():
    bank = Bank(timeout=3)

    async def transfer():
        await bank.write("debit")
        await bank.write("credit", 1000)

    answer = answer_to(transfer)
    assert (answer.json["reason"], answer.seconds) == ("dependency_timeout", pytest.approx(3.1))


@pytest.mark.waits
def test_a_later_call_neither_queues_for_minutes_nor_is_cut_to_leave_time_for_its_fallback():
    bank, answers = Bank(), []
    rates = seawall.Dependency("rates", timeout=3, retry=None, breaker=None)

    async def stand_in():
        return "stand-in"

    @rates.protect(idempotent=True, fallback=seawall.Fallback(call=stand_in))
    async def slow_rate():
        return await asyncio.sleep(2, "fresh")

    async def transfer():
        await bank.write("debit")
        answers.append(await slow_rate())
        slow = rates.protect(idempotent=True)(asyncio.sleep)
        await asyncio.gather(*(slow(2.5) for _ in range(1000)), return_exceptions=True)

    assert answer_to(transfer).seconds == pytest.approx(2.1 + rates.total_timeout)
    assert answers == ["fresh"]


def test_time_left_then_gives_the_whole_timeout_so_that_a_plain_client_stays_bounded():
    bank, seen = Bank(), []

    async def transfer():
        await bank.write("debit")
        await asyncio.sleep(5)
        seen.append(seawall.time_left())
        with seawall.deadline(0.25):
            seen.append(seawall.time_left())
        with seawall.detached():
            seen.append(seawall.time_left())

    answer_to(transfer)
    assert seen == [1, pytest.approx(0.25), None]


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_a_first_write_that_is_cut_may_have_happened_so_its_clean_up_is_not_refused(method):
    bank = Bank()

    async def transfer():
        try:
            await bank.write("debit", 5)
        except seawall.DeadlineExceeded:
            await bank.write("reversal", 2)

    assert answer_to(transfer, method).status == 200
    assert bank.books == ["reversal"]


def test_a_write_that_was_refused_is_no_effect():
    bank, closed = Bank(), Bank()

    async def transfer():
        with pytest.raises(seawall.DeadlineExceeded), seawall.deadline(0):
            await closed.write("debit")
        await bank.read("balance", 2)

    assert answer_to(transfer).status == 504


def test_a_write_that_is_under_way_beside_the_first_is_not_cut():
    bank = Bank()

    async def transfer():
        await asyncio.gather(bank.write("credit", 3), bank.write("debit", 0.5))

    assert answer_to(transfer).status == 200
    assert bank.books == ["debit", "credit"]


def test_a_call_beside_the_first_write_is_not_cut_to_leave_time_for_its_fallback():
    bank, answers = Bank(), []

    async def stand_in(seconds, result):
        return "stand-in"

    slow = bank.dependency.protect(idempotent=True, fallback=seawall.Fallback(call=stand_in))(asyncio.sleep)

    async def transfer():
        answers.extend(await asyncio.gather(slow(3, "fresh"), bank.write("debit")))

    answer_to(transfer)
    assert answers[0] == "fresh"


def test_a_read_that_handed_the_old_deadline_to_its_client_is_made_again_and_blames_nobody():
    bank, limits = Bank(), []
    rates = seawall.Dependency("rates", timeout=10, breaker=seawall.Breaker(seawall.Consecutive(1), open_for=60))

    @rates.protect(idempotent=True)
    async def rate():
        limits.append(seawall.time_left())
        await asyncio.wait_for(asyncio.sleep(2), limits[-1])

    assert answer_to(lambda: asyncio.gather(rate(), bank.write("debit"))).status == 200
    assert limits == [pytest.approx(1), pytest.approx(10)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_write_that_a_handler_leaves_in_the_background_is_not_cut_unless_the_request_fails(fails):
    bank, tasks = Bank(), []

    async def handler(scope):
        tasks.append(asyncio.create_task(bank.write("audit", 3)))
        await asyncio.sleep(0.1)
        if fails:
            raise seawall.DeadlineExceeded

    async def main():
        await call(Middleware(serving(handler), timeout=1))
        await asyncio.gather(*tasks, return_exceptions=True)

    with virtual_time() as clock:
        clock.run(main())
    assert bank.books == ([] if fails else ["audit"])


def test_a_write_that_waits_for_a_slot_behind_the_first_is_not_refused():
    bank = Bank()
    narrow = seawall.Dependency("narrow", timeout=10, bulkhead=seawall.Bulkhead(limit=1, queue=5, max_wait=10))
    write = narrow.protect(idempotent=False)(bank._step)

    async def transfer():
        await asyncio.gather(write("debit", 0.3), write("fee", 2), write("credit"))

    assert answer_to(transfer).status == 200
    assert sorted(bank.books) == ["credit", "debit", "fee"]


def test_a_protected_function_is_not_cut_between_the_writes_inside_it():
    bank = Bank()

    @seawall.Dependency("transfers", timeout=5).protect(idempotent=False)
    async def transfer():
        await bank.write("debit")
        await bank.write("credit", 3)
        await bank.write("receipt", 3)

    answer = answer_to(transfer)
    assert bank.books == ["debit", "credit"]
    assert (answer.status, answer.seconds) == (504, pytest.approx(5, abs=0.01))


@pytest.mark.parametrize("method, trusted", [("GET", False), ("POST", True)])
def test_a_callers_header_does_not_choose_where_a_write_stops(method, trusted):
    bank = Bank()

    async def transfer():
        await bank.write("debit")
        await bank.write("credit", 0.5)

    assert answer_to(transfer, method, {"X-Request-Timeout-Ms": "200"}, trust_deadline=trusted).status == 200


def test_the_deadline_of_a_middleware_further_out_is_lifted_too():
    bank = Bank()

    async def transfer(scope):
        await bank.write("debit")
        await bank.write("credit", 3)

    with virtual_time() as clock:
        assert clock.run(call(Middleware(Middleware(serving(transfer), timeout=2), timeout=1))).status == 200


def test_one_requests_effect_does_not_lift_anothers_deadline():
    bank = Bank()

    async def work(scope):
        await (bank.write if scope["path"] == "/write" else bank.read)("first")
        await bank.read("second", 2)

    async def both():
        app = Middleware(serving(work), timeout=1)
        return await asyncio.gather(call(app, "/write"), call(app, "/read"))

    with virtual_time() as clock:
        assert [each.status for each in clock.run(both())] == [200, 504]


# Real clients, in real time. `lifts` shows without waiting whether a step has lifted the deadline.


def lifts(step):
    app = flask.Flask(__name__)
    app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, timeout=100)
    app.get("/")(lambda: [step(), seawall.time_left()][1:])
    return app.test_client().get("/").json == [100]


@pytest.fixture(scope="module")
def server():
    with HttpServer() as server:
        server.script(reply())
        yield server


def send_with(library, url, method, **options):
    dependency = seawall.Dependency("web", timeout=20)

    async def send_async():
        if library == "aiohttp":
            async with seawall.aiohttp.ClientSession(dependency, **options) as session:
                await (await session.request(method, url)).read()
        else:
            async with seawall.httpx2.AsyncClient(dependency, trust_env=False, **options) as client:
                await client.request(method, url)

    if library != "requests":
        return asyncio.run(send_async())
    with seawall.requests.Session(dependency, **options) as session:
        session.trust_env = False
        return session.request(method, url)


@pytest.mark.parametrize("library", ["requests", "httpx2", "aiohttp"])
def test_an_http_request_is_an_effect_unless_its_method_is_safe_or_its_client_idempotent(library, server):
    def is_effect(method, **options):
        return lifts(lambda: send_with(library, server.url, method, **options))

    assert is_effect("POST") and is_effect("DELETE") and is_effect("POST", idempotency_keys=True)
    assert not is_effect("GET") and not is_effect("POST", idempotent=True)


def test_a_redis_write_is_an_effect_but_not_a_read_or_a_rate_limit(tmp_path):
    with redis_server(tmp_path) as server:
        client = seawall.redis.Redis.from_url(seawall.Dependency("redis", timeout=20), server.url)
        limiter = seawall.RateLimiter("9/second", store=seawall.redis.RedisLimits(server.url, timeout=20), name="test")
        assert lifts(lambda: client.incr("n")) and lifts(lambda: client.pipeline().get("n").set("n", 0).execute())
        assert not lifts(lambda: client.get("n")) and not lifts(lambda: limiter.hit("key"))
        client.close()


def test_a_commit_and_a_write_in_autocommit_are_effects_but_not_a_write_that_is_rolled_back(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/bank.db")
    seawall.sqlalchemy.protect(engine, seawall.Dependency("db", timeout=20))
    insert = "INSERT INTO books VALUES (1)"

    def run(sql, *, commit=False, **options):
        with engine.connect().execution_options(**options) as connection:
            connection.execute(sa.text(sql))
            if commit:
                connection.commit()

    run("CREATE TABLE books (cents INTEGER)", commit=True)
    assert lifts(lambda: run(insert, commit=True)) and lifts(lambda: run(insert, isolation_level="AUTOCOMMIT"))
    assert not lifts(lambda: run(insert)) and not lifts(lambda: run("SELECT 1", isolation_level="AUTOCOMMIT"))
    engine.dispose()


@pytest.mark.parametrize("thread", [False, True])
def test_a_def_endpoint_that_has_written_is_neither_answered_for_nor_cut(thread, time_travel):
    books, app = [], FastAPI()
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=False, thread=False)(books.append)

    @app.get("/")
    @seawall.Dependency("transfers", timeout=60).protect(idempotent=False, thread=thread)
    def transfer():
        write("debit")
        time_travel.skip(10)
        time.sleep(0.2)
        write("credit")

    assert TestClient(Middleware(app, timeout=10)).get("/").status_code == 200
    assert books == ["debit", "credit"]


async def test_a_post_that_is_in_flight_beside_the_first_write_is_not_cut(time_travel):
    is_late = threading.Event()

    async def transfer(scope):
        credit = asyncio.ensure_future(client.post(f"{server.url}/credit"))
        await asyncio.to_thread(wait_until, lambda: server.requests)
        await client.post(f"{server.url}/debit")
        time_travel.skip(10)
        await asyncio.wait([credit], timeout=0.1)
        is_late.set()
        await credit

    with HttpServer() as server:
        server.script(lambda request: is_late.wait(30) and reply()(request), reply())
        async with seawall.httpx2.AsyncClient(seawall.Dependency("bank", timeout=60), trust_env=False) as client:
            assert (await call(Middleware(serving(transfer), timeout=10), method="POST")).status == 200


@pytest.mark.parametrize("write", [True, False])
@pytest.mark.parametrize("library", ["requests", "httpx2"])
async def test_a_post_that_waits_on_another_thread_is_cut_only_if_the_request_has_no_effect(library, write):
    bank = seawall.Dependency("bank", timeout=60)
    client = seawall.requests.Session(bank) if library == "requests" else seawall.httpx2.Client(bank, trust_env=False)
    if library == "requests":
        client.trust_env = False

    def post(gate):
        server.script(lambda request: gate.wait() or reply()(request))
        return asyncio.to_thread(lambda: client.post(server.url).text)

    with HttpServer() as server, client:
        result = await beside_the_first_write(post, write=write)
    assert result == "ok" if write else isinstance(result, seawall.DeadlineExceeded)


async def test_a_redis_write_that_waits_on_another_thread_is_not_cut(tmp_path):
    def hold_back(gate):
        wait_until(lambda: gate.opened.is_set() or admin.info("clients")["blocked_clients"])
        gate.wait()
        admin.client_unpause()

    async def work(gate):
        admin.flushall()
        admin.client_pause(60_000, all=False)
        (holder := threading.Thread(target=hold_back, args=[gate])).start()
        try:
            return await asyncio.to_thread(client.incr, "paid")
        finally:
            gate.opened.set()
            await asyncio.to_thread(holder.join)

    with (
        redis_server(tmp_path) as server,
        redis.Redis.from_url(server.url) as admin,
        seawall.redis.Redis.from_url(seawall.Dependency("redis", timeout=60), server.url) as client,
    ):
        assert await beside_the_first_write(work) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_blpop_that_was_shortened_for_the_old_deadline_waits_on(tmp_path, is_async):
    def blocked():
        return [each["id"] for each in admin.client_list() if "b" in each["flags"]]

    async def handler(scope):
        waiting = asyncio.ensure_future(client.blpop("jobs") if is_async else asyncio.to_thread(client.blpop, "jobs"))
        await asyncio.to_thread(wait_until, blocked)
        await Bank().write("debit", 0)
        admin.client_unblock(*blocked())  # as when the shortened wait ends
        admin.rpush("jobs", "job")
        assert list(await waiting) == [b"jobs", b"job"]

    with redis_server(tmp_path) as server, redis.Redis.from_url(server.url) as admin:
        kind = seawall.redis.AsyncRedis if is_async else seawall.redis.Redis
        client = kind.from_url(seawall.Dependency("redis", timeout=60), server.url)
        assert (await call(Middleware(serving(handler), timeout=100), method="POST")).status == 200
        await client.aclose() if is_async else client.close()


async def test_a_shortened_read_of_new_entries_fails_rather_than_skip_some(tmp_path):
    def blocked():
        return [each["id"] for each in admin.client_list() if "b" in each["flags"]]

    async def handler(scope):
        waiting = asyncio.ensure_future(asyncio.to_thread(client.xread, {"jobs": "$"}, block=200_000))
        await asyncio.to_thread(wait_until, blocked)
        await Bank().write("debit", 0)
        admin.client_unblock(*blocked())  # as when the shortened wait ends
        with pytest.raises(seawall.DeadlineExceeded):
            await asyncio.wait_for(waiting, 20)

    with (
        redis_server(tmp_path) as server,
        redis.Redis.from_url(server.url) as admin,
        seawall.redis.Redis.from_url(seawall.Dependency("redis", timeout=60), server.url) as client,
    ):
        assert (await call(Middleware(serving(handler), timeout=100), method="POST")).status == 200
