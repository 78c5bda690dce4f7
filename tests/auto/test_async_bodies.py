"""A read of an async body gets its limit only once it waits, and otherwise behaves as a plain `await` of it does."""

import asyncio
from types import SimpleNamespace

import pytest

from seawall.auto._calls.async_bodies import read_in_time
from seawall.testing import virtual_time

LIMIT = 10


def outcome_of(body, cancel_after=None):
    """What the reader got, when, and how often the limit was asked for."""
    asked = []
    call = SimpleNamespace(
        seconds_left=lambda: asked.append(1) or LIMIT, work=None, ran_out_of_time=lambda: None, client_error=OSError
    )

    async def main():
        loop = asyncio.get_running_loop()
        began, reading = loop.time(), asyncio.create_task(read_in_time(call, anext(body(), None)))
        if cancel_after is not None:
            loop.call_later(cancel_after, reading.cancel)
        [end] = await asyncio.gather(reading, return_exceptions=True)
        return type(end) if isinstance(end, BaseException) else end, round(loop.time() - began), len(asked)

    with virtual_time() as clock:
        return clock.run(main())


@pytest.mark.parametrize(
    ("waits", "expected"), [([], (b"a", 0, 0)), ([0, 1, 2], (b"a", 3, 1)), ([4, 4, 4], (OSError, LIMIT, 1))]
)
def test_all_the_waits_of_a_read_share_one_limit(waits, expected):
    async def body():
        for seconds in waits:
            await asyncio.sleep(seconds)
        yield b"a"

    assert outcome_of(body) == expected


def test_a_cancellation_reaches_the_read_and_may_be_followed_by_its_clean_up():
    async def body():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(2)
        yield b"a"

    assert outcome_of(body, cancel_after=1) == (asyncio.CancelledError, 3, 1)


def test_a_read_may_time_out_by_itself():
    async def body():
        async with asyncio.timeout(1):
            await asyncio.sleep(60)
        yield b"a"

    assert outcome_of(body) == (TimeoutError, 1, 1)
