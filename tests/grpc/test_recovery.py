"""The default breaker and hedging, through gRPC."""

import asyncio

import pytest
from grpc import StatusCode

import seawall
from tests.grpc.clients import Client, fails


@pytest.mark.waits
async def test_a_method_waits_for_its_breaker_to_close(connect, backend):
    client = connect(breaker=seawall.Breaker())
    for _ in range(3):
        with fails(StatusCode.UNAVAILABLE):
            await client.call("UNAVAILABLE", "Pay")
    assert client.dependency.stats().open_endpoints == ("/test.Service/Pay",)
    if client.is_async:
        assert await client.call("ok", "Pay") == b"done"
    else:  # a blocking call never waits on an event loop's thread
        assert await asyncio.to_thread(client.channel.unary_unary("/test.Service/Pay"), b"ok") == b"done"
    assert (backend.seen, client.dependency.stats().state) == (4, "closed")


async def test_a_slow_unary_call_is_hedged(backend):
    client = Client(True, backend.address, seawall.Dependency("stock", timeout=20, hedge=True), idempotent=["Get"])
    for _ in range(20):
        await client.call("ok")
    assert await client.call("ok " * 20 + "hang ok") == b"done"
    assert (client.dependency.stats().hedges, client.dependency.stats().in_flight) == (1, 0)
    await client.settle(client.channel.close())
