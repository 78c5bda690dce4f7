"""A request's first write lifts its deadline for the RPCs that are already waiting, too."""

import asyncio
import itertools
import runpy

import grpc
import pytest

import seawall
import seawall.grpc
from seawall._util.version_checks import UnsupportedVersion
from seawall.asgi import Middleware
from seawall.grpc import _private_names
from tests.grpc.clients import Client
from tests.grpc.servers import DIRECT, blocking_server, path
from tests.server.calling import call, serving
from tests.support.lifting import beside_the_first_write
from tests.support.processes import wait_until


class Held:
    """A server whose answers wait at the gate. Each gate has its own request, since an earlier one may arrive late."""

    def __init__(self):
        self._gates, self.contexts = [], []

    def request_for(self, gate):
        self.contexts = []
        self._gates.append((gate, self.contexts))
        return bytes([len(self._gates) - 1])

    def answer(self, request, context):
        gate, contexts = self._gates[request[0]]
        contexts.append(context)
        gate.wait()
        return b"done"

    def upload(self, requests, context):
        return self.answer(next(requests), context)

    def at_first(self, request, context):
        yield self.answer(request, context)

    def later(self, request, context):
        yield b"first"
        yield self.answer(request, context)


@pytest.fixture
def held():
    held = Held()
    methods = {
        "Call": held.answer,
        "Upload": ("stream_unary", held.upload),
        "AtFirst": ("unary_stream", held.at_first),
        "Later": ("unary_stream", held.later),
    }
    with blocking_server(methods) as held.address:
        yield held


def blocking(channel, shape, request):
    if shape == "future":
        return channel.unary_unary(path("Call")).future(request).result()
    if shape == "Upload":
        return channel.stream_unary(path(shape))(iter([request]))
    if shape == "Call":
        return channel.unary_unary(path(shape))(request)
    return list(channel.unary_stream(path(shape))(request))[-1]


async def aio(channel, shape, request):
    if shape == "Upload":
        return await channel.stream_unary(path(shape))(iter([request]))
    if shape == "Call":
        return await channel.unary_unary(path(shape))(request)
    return [each async for each in channel.unary_stream(path(shape))(request)][-1]


SHAPES = [*itertools.product([False, True], ["Call", "Upload", "AtFirst", "Later"]), (False, "future")]


async def outcome(held, is_async, shape, *, write=True, retry=None, **options):
    client = Client(is_async, held.address, seawall.Dependency("stock", timeout=60, retry=retry), **options)

    async def work(gate):
        rpc = client.channel, shape, held.request_for(gate)
        return await (aio(*rpc) if is_async else asyncio.to_thread(blocking, *rpc))

    try:
        return await beside_the_first_write(work, write=write)
    finally:
        await client.settle(client.channel.close())


@pytest.mark.parametrize(("is_async", "shape"), SHAPES)
async def test_an_rpc_that_cannot_be_sent_again_is_not_cut(held, is_async, shape):
    assert await outcome(held, is_async, shape, idempotent=["Later"]) == b"done"
    assert len(held.contexts) == 1


@pytest.mark.parametrize(("is_async", "shape"), SHAPES)
async def test_with_no_write_the_deadline_still_ends_the_rpc(held, is_async, shape):
    error = await outcome(held, is_async, shape, write=False, idempotent=["Later"])
    assert isinstance(error, seawall.DeadlineExceeded) and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(("is_async", "shape"), [(False, "Call"), (False, "future"), (True, "Call")])
@pytest.mark.parametrize("retry", [seawall.Retry(base=0.001), None], ids=["retried", "not retried"])
async def test_a_read_gets_its_answer(held, is_async, shape, retry):
    assert await outcome(held, is_async, shape, retry=retry, idempotent=True) == b"done"


async def test_the_server_is_told_a_requests_deadline_only_for_an_rpc_that_can_be_sent_again(connect, backend):
    client = connect(timeout=100)

    async def handler(scope):
        await client.call("ok", "Get")
        with seawall.deadline(50):
            await client.call("ok", "Pay")

    await call(Middleware(serving(handler), timeout=20))
    read, write = backend.time_remaining
    assert read <= 21 < write <= 51


async def test_a_blocking_write_that_the_deadline_ends_is_cancelled_through_other_interceptors(held):
    class Passing(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            passed.append(details.method)
            return continuation(details, request)

    passed, ours = [], seawall.grpc.ClientInterceptor(seawall.Dependency("stock", timeout=60))
    with grpc.intercept_channel(grpc.insecure_channel(held.address, DIRECT), Passing(), ours, Passing()) as channel:

        def work(gate):
            passed.clear()
            with pytest.raises(seawall.DeadlineExceeded):
                blocking(channel, "Call", held.request_for(gate))
            wait_until(lambda: not any(context.is_active() for context in held.contexts), timeout=10)
            return passed

        assert await beside_the_first_write(lambda g: asyncio.to_thread(work, g), write=False) == [path("Call")] * 2


class Retrying(grpc.UnaryUnaryClientInterceptor):
    """A common recipe. It relies on a blocking call: a future is an `RpcError` even if it succeeds."""

    def intercept_unary_unary(self, continuation, details, request):
        outcome = continuation(details, request)
        if isinstance(outcome, grpc.RpcError) and outcome.code() is not grpc.StatusCode.INVALID_ARGUMENT:
            return continuation(details, request)
        return outcome


class Logging(grpc.UnaryUnaryClientInterceptor):
    """It waits for the call's end."""

    def intercept_unary_unary(self, continuation, details, request):
        outcome = continuation(details, request)
        self.code = outcome.code()
        return outcome


async def beneath_ours(held, interceptor, *, write):
    ours = seawall.grpc.ClientInterceptor(seawall.Dependency("stock", timeout=60))
    with grpc.intercept_channel(grpc.insecure_channel(held.address, DIRECT), ours, interceptor) as channel:

        def work(gate):
            return asyncio.to_thread(blocking, channel, "Call", held.request_for(gate))

        return await beside_the_first_write(work, write=write)


async def test_a_later_interceptor_still_sees_a_blocking_call(held):
    assert await beneath_ours(held, Retrying(), write=True) == b"done"
    assert len(held.contexts) == 1


async def test_a_later_interceptor_that_waits_for_the_reply_does_not_outlast_the_deadline(held):
    assert isinstance(await beneath_ours(held, logging := Logging(), write=False), seawall.DeadlineExceeded)
    assert logging.code is grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize("trust_deadline", [False, True])
async def test_a_server_that_trusts_its_callers_learns_the_requests_deadline_for_a_write(connect, trust_deadline):
    seen = []

    def pay(request, context):
        seen.append((seawall.time_left(), dict(context.invocation_metadata())["tenant"]))
        return b"done"

    async def handler(scope):
        await client.call("", "Pay", metadata=[("tenant", "a"), ("x-request-timeout-ms", "9000")])

    interceptor = seawall.grpc.ServerInterceptor(timeout=1000, trust_deadline=trust_deadline)
    with blocking_server({"Pay": pay}, interceptor) as address:
        client = connect(timeout=100, address=address)
        await call(Middleware(serving(handler), timeout=30))
    [(left, tenant)] = seen
    assert tenant == "a" and (9 < left <= 30 if trust_deadline else 30 < left <= 100)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_interceptor", "_StreamUnaryMultiCallable"), ("_cython.cygrpc", "AioChannel"), ("aio._call", "UnaryUnaryCall")],
)
def test_a_release_without_a_private_name_is_refused(monkeypatch, module, name):
    monkeypatch.setattr(f"grpc.{module}.{name}", type(name, (), {"__init__": lambda self, *args: None}))
    with pytest.raises(UnsupportedVersion, match=f"grpcio {grpc.__version__}.*{name}"):
        runpy.run_path(_private_names.__file__)
