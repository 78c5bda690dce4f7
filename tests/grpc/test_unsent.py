"""A write waits out a restart, but only on proof that it was not sent."""

import asyncio
import select
import socket

import grpc
import pytest
from grpc import StatusCode

import seawall
import seawall.grpc
from tests.grpc.clients import fails, only_aio
from tests.grpc.servers import DIRECT, blocking_server, path
from tests.support.processes import free_port, wait_until

QUICK_RECONNECT = [*DIRECT, ("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]


async def test_a_write_that_cannot_connect_is_retried_and_known_not_to_have_happened(connect):
    client = connect(address=f"127.0.0.1:{free_port()}")
    with fails(StatusCode.UNAVAILABLE) as caught:
        await client.call("ok", "Pay")
    assert "refused" in caught.value.details() and not seawall.outcome_unknown(caught.value)
    assert client.dependency.stats().failures == 3


async def test_a_write_whose_connection_never_opens_times_out_unsent(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = connect(timeout=0.05, address=f"127.0.0.1:{silent.getsockname()[1]}")
        while not select.select([silent], [], [], 0)[0]:  # until the channel has begun to connect
            with fails(StatusCode.DEADLINE_EXCEEDED):
                await client.call("ok", "Pay", wait_for_ready=True)
        with fails(StatusCode.DEADLINE_EXCEEDED, seawall.AttemptTimeout) as caught:
            await client.call("ok", "Pay")
    assert not seawall.outcome_unknown(caught.value)


async def test_a_server_that_passes_on_its_own_failure_to_connect_is_no_proof(connect):
    runs = []

    def pay(request, context):
        runs.append(request)
        with grpc.insecure_channel(f"127.0.0.1:{free_port()}", DIRECT) as ledger:
            try:
                ledger.unary_unary(path("Pay"))(b"")
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

    with blocking_server({"Pay": pay}) as address, fails(StatusCode.UNAVAILABLE) as caught:
        await connect(address=address).call("once", "Pay")
    assert "failed to connect" in caught.value.details()
    assert runs == [b"once"] and seawall.outcome_unknown(caught.value)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("method", ["Pay", "Upload", "List"])
async def test_a_write_is_sent_once_when_the_server_is_back(backend, is_async, method):
    port = free_port()
    stock = seawall.Dependency("stock", timeout=30, breaker=None, retry=seawall.Retry(99, base=0.02, budget=None))
    if is_async:
        interceptors = seawall.grpc.aio_client_interceptors(stock)
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", QUICK_RECONNECT, interceptors=interceptors)
    else:
        plain = grpc.insecure_channel(f"127.0.0.1:{port}", QUICK_RECONNECT)
        channel = grpc.intercept_channel(plain, seawall.grpc.ClientInterceptor(stock))

    def start():
        if method == "List":
            stream = channel.unary_stream(path(method))(b"ok")
            return stream.read() if is_async else next(stream)
        if method == "Upload":
            return channel.stream_unary(path(method))(iter([b"o", b"k"]))
        return channel.unary_unary(path(method))(b"ok")

    reply = asyncio.ensure_future(start() if is_async else asyncio.to_thread(start))
    await asyncio.to_thread(wait_until, lambda: stock.stats().failures)
    with blocking_server(backend.methods(), port=port):
        assert (await reply, backend.seen) == (b"done", 1)
    await channel.close() if is_async else channel.close()


@only_aio
async def test_writing_on_a_call_that_cannot_connect_fails_and_does_not_hang(connect):
    upload = connect(address=f"127.0.0.1:{free_port()}").channel.stream_unary(path("Upload"))()
    with pytest.raises((grpc.RpcError, asyncio.InvalidStateError)):
        async with asyncio.timeout(20):
            for _ in range(5):
                await upload.write(b"ok")
    assert await upload.code() is StatusCode.UNAVAILABLE


async def test_wait_for_ready_is_left_to_grpc(connect):
    client = connect(timeout=0.05, address=f"127.0.0.1:{free_port()}")
    with fails(StatusCode.DEADLINE_EXCEEDED) as caught:
        await client.call("ok", "Pay", wait_for_ready=True)
    assert seawall.outcome_unknown(caught.value) and client.dependency.stats().attempts == 1
