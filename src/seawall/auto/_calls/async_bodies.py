"""Bounds the reading of an async response's body, which comes after its call has ended."""

import types
from asyncio import CancelledError
from collections.abc import Awaitable, Generator
from typing import Any, TypeVar

from seawall._calls.cancel_scope import CancelScope
from seawall._util import clock
from seawall.auto._calls.call import HostCall

R = TypeVar("R")

# A timer that is set can be put off, but not to infinity.
_A_YEAR = 365 * 86_400


class _ReadLimit(CancelScope):
    __slots__ = ()

    def release(self) -> None:
        """The request has been answered without waiting for this read."""
        self.ends_at += _A_YEAR


async def read_in_time(call: HostCall, read: Awaitable[R]) -> R:
    """A small body comes with its headers, so most reads never wait. Only one that does gets a limit."""
    steps = read.__await__()
    try:
        waiting_for = next(steps)
    except StopIteration as ready:
        return ready.value  # type: ignore[no-any-return]
    return await wait_in_time(call, _resume(steps, waiting_for))


@types.coroutine
def _resume(steps: Generator[Any, Any, R], waiting_for: Any) -> Generator[Any, Any, R]:
    """What `await` does, for an awaitable that has taken its first step already."""
    while True:
        try:
            step, given = steps.send, (yield waiting_for)
        except BaseException as error:
            step, given = steps.throw, error
        try:
            waiting_for = step(given)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]


async def wait_in_time(call: HostCall, read: Awaitable[R]) -> R:
    left = call.seconds_left()
    if left is None:
        return await read
    limit = _ReadLimit(clock.now() + left)
    running = set() if call.work is None else call.work.running
    running.add(limit)
    limit.arm()
    try:
        try:
            return await read
        finally:
            limit.disarm()
            running.discard(limit)
    except CancelledError:
        if not limit.expired or limit.cancelled_by_others:
            raise
        raise call.client_error(call.ran_out_of_time()) from None
