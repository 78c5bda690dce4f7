"""A scripted server, and one async face for both clients."""

import asyncio
import contextlib
import gc
import threading
import time

import grpc
import pytest
from grpc import StatusCode

import seawall
import seawall.grpc
from tests.grpc.servers import DIRECT, path
from tests.support.processes import wait_until


class Backend:
    """A request is a script of steps, one for each attempt: a status code with a pushback, "hang", "slow" or "ok"."""

    def __init__(self):
        self.seen, self.time_remaining, self.ended = 0, [], []
        self._counting = threading.Lock()

    def step(self, script, context):
        steps = script.decode().split()
        with self._counting:  # a hedge arrives together with its first attempt
            step, _, pushback = steps[min(self.seen, len(steps) - 1)].partition(":")
            context.add_callback(lambda: self.ended.append(step))
            self.seen += 1
        self.time_remaining.append(context.time_remaining())
        if step == "hang":
            self.hang(context)
        elif step == "slow":
            time.sleep(0.05)
        elif step == "degraded":
            context.set_trailing_metadata([("x-degraded", "prices")])
        elif step != "ok":
            context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)] if pushback else [])
            context.abort(StatusCode[step], "scripted")
        return b"done"

    def hang(self, context):
        over = threading.Event()
        if context.add_callback(over.set):
            over.wait(30)

    def stream(self, request, context):
        script, _, then = request.partition(b"|")
        yield self.step(script, context)
        if script == b"slow":
            time.sleep(0.05)
        if then != b"silence":
            yield b"more"
        if then in (b"hang", b"silence"):
            self.hang(context)
        elif then:
            context.abort(StatusCode[then.decode()], "scripted")

    def greet(self, requests, context):
        context.send_initial_metadata([("hello", "there")])
        yield from requests

    def methods(self):
        return {
            "Greet": ("stream_stream", self.greet),
            "Get": self.step,
            "Pay": self.step,
            "List": ("unary_stream", self.stream),
            "Upload": ("stream_unary", lambda requests, context: self.step(b"".join(requests), context)),
            "Chat": ("stream_stream", lambda requests, context: (request.upper() for request in requests)),
        }


class Client:
    def __init__(self, is_async, address, dependency, **options):
        self.is_async, self.dependency = is_async, dependency
        if is_async:
            interceptors = seawall.grpc.aio_client_interceptors(dependency, **options)
            self.channel = grpc.aio.insecure_channel(address, DIRECT, interceptors=interceptors)
        else:
            interceptor = seawall.grpc.ClientInterceptor(dependency, **options)
            self.channel = grpc.intercept_channel(grpc.insecure_channel(address, DIRECT), interceptor)

    async def settle(self, value):
        return await value if self.is_async else value

    async def call(self, script, method="Get", **options):
        return await self.settle(self.channel.unary_unary(path(method))(script.encode(), **options))

    def stream(self, script, **options):
        return self.channel.unary_stream(path("List"))(script.encode(), **options)

    async def next(self, stream):
        return await anext(aiter(stream), None) if self.is_async else next(stream, None)

    async def all(self, stream):
        return [message async for message in stream] if self.is_async else list(stream)

    async def slots_are_free(self):
        await asyncio.to_thread(wait_until, lambda: gc.collect() >= 0 and self.dependency.stats().in_flight == 0)


only_blocking = pytest.mark.parametrize("connect", ["blocking"], indirect=True)
only_aio = pytest.mark.parametrize("connect", ["aio"], indirect=True)


@contextlib.contextmanager
def fails(code, kind=grpc.RpcError):
    began = time.monotonic()
    with pytest.raises(kind) as caught:
        yield caught
    assert isinstance(caught.value, grpc.RpcError) and caught.value.code() is code
    assert time.monotonic() - began < 8
