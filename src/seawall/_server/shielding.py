"""Keeps a framework from cancelling a handler in the middle of its writes.

`grpc.aio`, and Django under ASGI, cancel the handler of a caller who has left. So the handler runs in a task of its
own, and the cancellation is passed on only if it cannot split a write. The rules here are gRPC's. Django has its own,
since its queries run on a thread.
"""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from seawall._server.context import RequestContext

T = TypeVar("T")

_LONGEST_IDLE_SECONDS = 60.0
_END: Any = object()


async def in_own_task(handler: Coroutine[Any, Any, T], end_early: Callable[[asyncio.Task[T]], Awaitable[None]]) -> T:
    """If the caller is cancelled, `end_early` decides whether the handler is too, and waits for it."""
    context = contextvars.copy_context()
    task = asyncio.create_task(handler, context=context)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await end_early(task)
        raise
    # Middleware further out may read what the handler has set, such as the active language.
    for variable, value in context.items():
        variable.set(value)
    return task.result()


async def shielded(handler: Coroutine[Any, Any, T], request_context: RequestContext, *, streams: bool = False) -> T:
    """A handler that `streams` sends its own messages, and fails at the first one after its caller has left."""

    async def end_early(task: asyncio.Task[T]) -> None:
        if streams:
            await _let_write_finish(partial(asyncio.wait, [task]), request_context)
        if streams or not request_context.is_writing:
            task.cancel()
        await task

    return await in_own_task(handler, end_early)


async def shielded_stream(handler: AsyncGenerator[T, None], request_context: RequestContext) -> AsyncGenerator[T, None]:
    """A stream that has written runs on up to its next message. It is never asked for one that nobody would read."""
    messages: asyncio.Queue[T] = asyncio.Queue()

    async def hand_over() -> None:
        async with aclosing(handler):
            async for message in handler:
                messages.put_nowait(message)
                await messages.join()

    task = asyncio.create_task(hand_over())
    task.add_done_callback(lambda _: messages.put_nowait(_END))
    try:
        while (message := await messages.get()) is not _END:
            yield message
            messages.task_done()
    finally:
        if not task.done():
            try:
                await _let_write_finish(messages.get, request_context)
            finally:
                task.cancel()
            await asyncio.wait([task])
    task.result()


async def _let_write_finish(next_message: Callable[[], Awaitable[object]], request_context: RequestContext) -> None:
    """A subscription may wait for ever for its next message, so one that makes no call for a timeout is given up."""
    while request_context.is_writing:
        try:
            async with asyncio.timeout(min(request_context.route_config.timeout, _LONGEST_IDLE_SECONDS)):
                await next_message()
            return
        except TimeoutError:
            if not request_context.is_calling:
                return
