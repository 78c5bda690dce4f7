"""The default breaker, through both clients."""

import asyncio

import pytest
import redis

import seawall
from tests.redis.conftest import done


@pytest.mark.waits
async def test_a_command_waits_for_its_breaker_and_other_commands_do_not(connect, wire):
    client = connect(attempts=1, breaker=seawall.Breaker())
    wire.spoil("INCR", "drop", times=3)
    for _ in range(3):
        with pytest.raises(redis.ConnectionError):
            await done(client.incr("n"))
    assert await done(client.get("n")) == b"3"
    assert client.dependency.stats().open_endpoints == ("INCRBY",)
    # A blocking call never waits on an event loop's thread.
    assert await done(await asyncio.to_thread(client.incr, "n")) == 4
    assert (client.dependency.stats().open_endpoints, client.dependency.stats().rejections) == ((), 0)
