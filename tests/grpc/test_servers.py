"""Both servers, called by a plain client. The async one runs async handlers, and in a third variant plain ones."""

import asyncio
import contextlib
import inspect
import threading
import time

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import seawall
import seawall.grpc
from seawall._policies.shedding.shedder import Shed
from seawall._server.routes import Route
from tests.grpc.servers import DIRECT, aio_server, blocking_server, path
from tests.support.processes import wait_until

PUSHBACK = "grpc-retry-pushback-ms"


def as_async(kind, function):
    """The same handler for an async server. It runs on a thread, so that it may block."""

    async def gathered(request):
        return iter([each async for each in request]) if kind.startswith("stream") else request

    async def call(request, context):
        result = await asyncio.to_thread(function, await gathered(request), context)
        return await result if inspect.isawaitable(result) else result

    async def stream(request, context):
        for message in function(await gathered(request), context):
            yield message

    return kind, stream if kind.endswith("stream") else call


@pytest.fixture(params=["blocking", "aio", "plain handlers on aio"])
async def serve(request):
    async with contextlib.AsyncExitStack() as stack:

        async def serve(methods, timeout=20, threads=8, client=None, as_written=False, **options):
            if request.param == "blocking":
                serve.interceptor = seawall.grpc.ServerInterceptor(timeout=timeout, **options)
                address = stack.enter_context(blocking_server(methods, serve.interceptor, threads=threads))
            else:
                if request.param == "aio" and not as_written:
                    pairs = {name: m if isinstance(m, tuple) else ("unary_unary", m) for name, m in methods.items()}
                    methods = {name: as_async(*pair) for name, pair in pairs.items()}
                serve.interceptor = seawall.grpc.AioServerInterceptor(timeout=timeout, **options)
                address = await stack.enter_async_context(aio_server(methods, serve.interceptor))
            interceptors = client and seawall.grpc.aio_client_interceptors(client)
            return await stack.enter_async_context(
                grpc.aio.insecure_channel(address, DIRECT, interceptors=interceptors)
            )

        serve.kind = request.param
        yield serve


only_blocking = pytest.mark.parametrize("serve", ["blocking"], indirect=True)
only_aio = pytest.mark.parametrize("serve", ["aio"], indirect=True)


def get(channel, request=b"", method="Get", **options):
    return channel.unary_unary(path(method))(request, **options)


async def ending(call):
    return await call.code(), dict(tuple(await call.trailing_metadata())).get(PUSHBACK)


def arrivals_at(interceptor):
    """The methods of the RPCs that have reached the interceptor from now on."""
    methods, protected = [], interceptor._protected

    def note(method, handler):
        result = protected(method, handler)
        methods.append(method)
        return result

    interceptor._protected = note
    return methods


def time_left(request=None, context=None):
    return str(seawall.time_left()).encode()


def use_broken_dependency(fallback=None):
    def refuse():
        raise ConnectionRefusedError("password=hunter2")

    broken = seawall.Dependency("prices", timeout=5, retry=None)
    return broken.call(refuse, idempotent=True, thread=False, fallback=fallback)


async def test_the_deadline_is_the_shorter_of_the_timeout_and_the_callers_less_a_margin(serve):
    routes = {path("Report"): Route(timeout=100)}
    channel = await serve({"Get": time_left, "Report": time_left}, routes=routes)
    assert 15 < float(await get(channel)) <= 20
    assert 15 < float(await get(channel, timeout=60)) <= 20
    assert 2 < float(await get(channel, timeout=5)) <= 4.95
    assert 90 < float(await get(channel, method="Report")) <= 100
    assert await get(channel, method="Missing").code() is StatusCode.UNIMPLEMENTED


async def test_a_stream_outlives_the_timeout_but_not_its_callers_deadline(serve):
    def two(request, context):
        yield time_left()
        yield time_left()

    methods = {"List": ("unary_stream", two), "Chat": ("stream_stream", two), "Upload": ("stream_unary", time_left)}
    channel = await serve(methods)
    first, second = [each async for each in channel.unary_stream(path("List"))(b"")]
    assert float(first) <= 20 and second == b"None"
    first, second = [float(each) async for each in channel.unary_stream(path("List"))(b"", timeout=60)]
    assert first <= 20 < second < 60
    assert [each async for each in channel.stream_stream(path("Chat"))(iter([b""]))] == [b"None"] * 2
    assert float(await channel.stream_unary(path("Upload"))(iter([b""]))) <= 20
    assert serve.interceptor.stats().in_flight == 0


async def test_a_dependencys_failure_says_do_not_retry_and_tells_no_secret(serve):
    def stream(request, context):
        yield b"first"
        use_broken_dependency()

    def late(request, context):
        raise seawall.DeadlineExceeded

    methods = {"Get": lambda *_: use_broken_dependency(), "List": ("unary_stream", stream), "Late": late}
    channel = await serve(methods)
    call = get(channel)
    assert await ending(call) == (StatusCode.UNAVAILABLE, "-1")
    assert await call.details() == "dependency_unavailable"
    assert await ending(get(channel, method="Late")) == (StatusCode.DEADLINE_EXCEEDED, "-1")
    call = channel.unary_stream(path("List"))(b"")
    with pytest.raises(grpc.RpcError):
        async for _ in call:
            pass
    assert await ending(call) == (StatusCode.UNAVAILABLE, "-1")


async def test_a_handlers_own_status_stands_and_gets_the_marks(serve):
    def handler(request, context):
        context.set_trailing_metadata((("own", "kept"),))
        if request == b"bug":
            raise KeyError
        if request == b"degraded":
            return use_broken_dependency(seawall.Fallback(default=b"stand-in"))
        if request == b"spent":
            with contextlib.suppress(ConnectionError):
                use_broken_dependency()
        return context.abort(StatusCode.UNAVAILABLE, "own words")

    channel = await serve({"Get": handler})
    spent, degraded = get(channel, b"spent"), get(channel, b"degraded")
    assert (await ending(spent), await spent.details()) == ((StatusCode.UNAVAILABLE, "-1"), "own words")
    assert (await spent.trailing_metadata())["own"] == "kept"
    assert (await degraded, (await degraded.trailing_metadata())["x-degraded"]) == (b"stand-in", "prices")
    assert await ending(get(channel)) == (StatusCode.UNAVAILABLE, None)
    assert await ending(get(channel, b"bug")) == (StatusCode.UNKNOWN, None)


async def test_each_client_has_its_rate_limit(serve):
    peers = []

    def key(request):
        peers.append((request.peer, request.path))
        return request.headers.get("X-Api-Key")

    channel = await serve({"Get": time_left}, rate_limit="1/hour", key=key)
    ends = [await ending(get(channel, metadata=(("x-api-key", name), ("id-bin", b"\xff")))) for name in "aab"]
    assert [code for code, _ in ends] == [StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED, StatusCode.OK]
    assert 3_500_000 < int(ends[1][1]) <= 3_600_000 and peers[0] == ("127.0.0.1", path("Get"))


async def test_a_write_that_was_not_processed_is_sent_again(serve):
    runs, stock = [], seawall.Dependency("stock", timeout=20)
    methods = {"Get": lambda *_: runs.append(1) or b""}
    routes = {path("Once"): Route(rate_limit="1/hour")}
    options = {"rate_limit": seawall.RateLimit(1, per=0.2), "key": seawall.client_ip(), "routes": routes}
    channel = await serve({**methods, "Once": time_left}, client=stock, **options)
    while not stock.stats().retries:
        await get(channel)
    assert len(runs) == stock.stats().calls
    await get(channel, method="Once")
    with pytest.raises(grpc.RpcError) as caught:
        await get(channel, method="Once")
    assert not seawall.outcome_unknown(caught.value)


async def test_overload_is_shed_and_health_checks_pass(serve):
    release = threading.Event()
    methods = {"Get": lambda *_: release.wait(30) and b""}
    channel = await serve(methods, shed=Shed(limit=1, queue=0), health=seawall.Health())
    holder = get(channel)
    try:
        await asyncio.to_thread(wait_until, lambda: serve.interceptor.stats().in_flight)
        assert await ending(get(channel)) == (StatusCode.UNAVAILABLE, "1000")
        assert (await HealthStub(channel).Check(HealthCheckRequest())).status == HealthCheckResponse.SERVING
    finally:
        release.set()
    assert await holder == await get(channel) == b""
    assert serve.interceptor.stats().shed == 1


@only_blocking
async def test_the_wait_for_a_thread_counts_and_health_checks_need_none(serve, time_travel):
    runs, release = [], threading.Event()

    def handler(request, context):
        runs.append(request)
        return release.wait(30) and b""

    channel = await serve({"Get": handler}, threads=1, health=seawall.Health())
    arrivals = arrivals_at(serve.interceptor)
    release.set()
    await get(channel, b"warm")
    release.clear()
    holder = get(channel, b"holder")
    try:
        await asyncio.to_thread(wait_until, lambda: len(runs) == 2)
        waiter = get(channel, b"waiter")
        assert (await HealthStub(channel).Check(HealthCheckRequest(), timeout=10)).status == HealthCheckResponse.SERVING
        await asyncio.to_thread(wait_until, lambda: len(arrivals) == 3)
        time_travel.skip(20)
    finally:
        release.set()
    assert (await holder, await waiter.code(), runs) == (b"", StatusCode.UNAVAILABLE, [b"warm", b"holder"])


async def test_a_request_that_is_slow_to_arrive_is_no_sign_of_overload(serve, time_travel):
    async def slowly():
        await asyncio.to_thread(wait_until, lambda: arrivals and arrivals.pop())
        time_travel.skip(15)
        yield b""

    channel = await serve({"Get": time_left}, threads=1)
    arrivals = arrivals_at(serve.interceptor)
    for _ in range(2):  # on a new thread, and on one that has worked before
        assert float(await channel.stream_unary(path("Get"))(slowly())) > 10


async def test_a_handler_that_ran_cannot_pass_on_that_it_did_not(serve):
    """As a router would, which gives its caller the trailers of the same method on another server."""
    runs, theirs = [], (("x-not-processed", path("Get")), ("own", "kept"))

    def handler(request, context):
        runs.append(request)
        if request == b"set":
            context.set_trailing_metadata(theirs)
            return context.abort(StatusCode.UNAVAILABLE, "no")
        return context.abort(StatusCode.UNAVAILABLE, "no", theirs)

    channel = await serve({"Get": handler}, client=seawall.Dependency("stock", timeout=20))
    for request in b"set", b"abort":
        with pytest.raises(grpc.RpcError) as caught:
            await get(channel, request)
        assert seawall.outcome_unknown(caught.value) and caught.value.trailing_metadata()["own"] == "kept"
    assert runs == [b"set", b"abort"]


async def test_observing_refuses_limits_and_marks_nothing(serve):
    def handler(request, context):
        use_broken_dependency(seawall.Fallback(default=b"stand-in"))
        return time_left()

    channel = await serve({"Get": handler}, rate_limit="1/hour", key=seawall.client_ip(), observe_only=True)
    for call in get(channel, timeout=60), get(channel, timeout=60):
        assert (await call, list(await call.trailing_metadata())) == (b"None", [])
    assert serve.interceptor.stats().would_have == {"rate_limit": 1}


@only_aio
async def test_only_a_safe_method_is_cancelled_at_the_timeout(serve):
    async def slow(request, context):
        await asyncio.sleep(float(request))
        return b"finished"

    channel = await serve({"Get": slow, "Pay": slow}, timeout=0.2, safe=["Get"], shed=None, as_written=True)
    began = time.monotonic()
    assert await ending(get(channel, b"30")) == (StatusCode.DEADLINE_EXCEEDED, None)
    assert time.monotonic() - began < 8
    assert await get(channel, b"0.3", "Pay") == b"finished"


@only_aio
async def test_a_handler_may_read_and_write_on_its_context(serve):
    async def chat(requests, context):
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message.upper())

    channel = await serve({"Chat": ("stream_stream", chat)}, as_written=True)
    assert [each async for each in channel.stream_stream(path("Chat"))(iter([b"a", b"b"]))] == [b"A", b"B"]


@pytest.mark.parametrize("serve", ["blocking", "aio"], indirect=True)
async def test_a_stream_that_its_client_leaves_frees_its_slot(serve):
    def endless(request, context):
        while True:
            yield b"x" * 10_000

    channel = await serve({"List": ("unary_stream", endless)}, shed=Shed(limit=1))
    call = channel.unary_stream(path("List"))(b"")
    await call.read()
    assert serve.interceptor.stats().in_flight == 1
    call.cancel()
    await asyncio.to_thread(wait_until, lambda: serve.interceptor.stats().in_flight == 0, timeout=10)


@pytest.mark.parametrize("serve", ["blocking", "aio"], indirect=True)
async def test_the_health_service_follows_health(serve):
    health, database_is_up = seawall.Health(cache_for=0, timeout=20), [True]
    health.check("database", lambda: database_is_up[0], critical=True)
    stub = HealthStub(await serve({}, health=health, services=["test.Service"]))

    async def statuses(*names):
        responses = [await stub.Check(HealthCheckRequest(service=name)) for name in names]
        return [HealthCheckResponse.ServingStatus.Name(response.status) for response in responses]

    assert await statuses("", "test.Service", "liveness", "startup") == ["SERVING"] * 4
    assert await stub.Check(HealthCheckRequest(service="other")).code() is StatusCode.NOT_FOUND
    unknown = stub.Watch(HealthCheckRequest(service="other"))
    assert (await unknown.read()).status == HealthCheckResponse.SERVICE_UNKNOWN
    database_is_up[0] = False
    assert await statuses("readiness", "liveness") == ["NOT_SERVING", "SERVING"]
    database_is_up[0] = True
    watch = stub.Watch(HealthCheckRequest())
    assert (await watch.read()).status == HealthCheckResponse.SERVING
    health.drain()
    assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("limit", ["the server's", "the caller's"])
async def test_no_deadline_splits_a_write(serve, limit, time_travel):
    books, is_callers = [], limit == "the caller's"
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=False, thread=False)(books.append)

    def seconds_past_the_limit(context):
        if is_callers:  # gRPC keeps this one, in real time
            return (context.time_remaining() or 0) + 0.15
        time_travel.skip(25)
        return 0.15

    def transfer(request, context):
        write("debit")
        time.sleep(seconds_past_the_limit(context))
        write("credit")
        return b"done"

    async def async_transfer(request, context):
        write("debit")
        await asyncio.sleep(seconds_past_the_limit(context))
        write("credit")
        return b"done"

    channel = await serve({"Transfer": async_transfer if serve.kind == "aio" else transfer}, as_written=True, safe=True)
    await channel.channel_ready()
    with contextlib.suppress(grpc.RpcError):
        await channel.unary_unary(path("Transfer"))(b"", timeout=1.5 if is_callers else 60)
    await asyncio.to_thread(wait_until, lambda: books == ["debit", "credit"], timeout=10)


@only_aio
@pytest.mark.asyncio_loop
@pytest.mark.parametrize(
    ("steps", "pause", "expected"),
    [(["debit"], 0.2, ["debit", "credit", "ended"]), ([], 60, ["ended"]), (["subscribe"], 1e6, ["subscribe", "ended"])],
)
async def test_a_stream_whose_caller_leaves_finishes_its_write_but_does_not_idle(
    serve, time_travel, steps, pause, expected
):
    books, begun = [], asyncio.Event()
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=False, thread=False)(books.append)

    async def transfer(request, context):
        try:
            for step in steps:
                write(step)
            begun.set()
            while not call.cancelled():
                await asyncio.sleep(0.01)
            await asyncio.sleep(pause)
            write("credit")
            yield b"done"
            write("for nobody")
        finally:
            books.append("ended")

    channel = await serve({"Transfer": ("unary_stream", transfer)}, as_written=True)
    call = channel.unary_stream(path("Transfer"))(b"")
    await begun.wait()
    call.cancel()
    # A subscription is given up only once it has been idle for a timeout.
    step = 2 if "subscribe" in steps else 0
    await asyncio.to_thread(wait_until, lambda: time_travel.skip(step) or "ended" in books, timeout=10)
    assert books == expected


@only_aio
@pytest.mark.parametrize("style", ["yields", "writes on its context", "two-way"])
@pytest.mark.parametrize("steps", [["debit"], []])
async def test_a_stream_that_has_begun_is_not_cancelled_between_two_writes(serve, style, steps):
    books, begun = [], asyncio.Event()
    write = seawall.Dependency("bank", timeout=20).protect(idempotent=False, thread=False)(books.append)

    async def yields(request, context):
        try:
            write("opened")
            yield b"first"
            for step in steps:
                write(step)
            begun.set()
            while not call.cancelled():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1 if steps else 60)
            write("credit")
            yield b"done"
        finally:
            books.append("ended")

    async def writes(request, context):
        async with contextlib.aclosing(yields(request, context)) as messages:
            async for message in messages:
                await context.write(message)

    kind = "stream_stream" if style == "two-way" else "unary_stream"
    channel = await serve({"Transfer": (kind, yields if style == "yields" else writes)}, as_written=True)
    call = getattr(channel, kind)(path("Transfer"))(iter([b""]) if style == "two-way" else b"")
    await begun.wait()
    call.cancel()
    await asyncio.to_thread(wait_until, lambda: "ended" in books, timeout=10)
    assert books == (["opened", "debit", "credit", "ended"] if steps else ["opened", "ended"])
