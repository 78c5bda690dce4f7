"""Bounds the reading of an async response's body, which comes after its call has ended."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from seawall.auto._calls.call import HostCall

R = TypeVar("R")


async def read_in_time(call: HostCall, read: Callable[[], Awaitable[R]]) -> R:
    left = call.seconds_left()
    if left is None:
        return await read()
    try:
        async with asyncio.timeout(left) as limit:
            return await read()
    except TimeoutError:
        if not limit.expired():
            raise
        raise call.client_error(call.ran_out_of_time()) from None
