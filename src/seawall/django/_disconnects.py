"""Under ASGI, Django cancels the view of a client who has left. This passes that on only if it cannot split a write.

The ORM runs on a thread, which cannot be cancelled. So a query that is under way may still commit, and the decision has
to wait until the view is back from its thread.
"""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync

from seawall._server.context import RequestContext

T = TypeVar("T")

_POLL_SECONDS = 0.01


async def shielded(handler: Coroutine[Any, Any, T], request_context: RequestContext) -> T:
    task = asyncio.create_task(handler, context=(context := contextvars.copy_context()))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await _cancel_unless_writing(task, request_context)
        await task
        request_context.leave(measured=False)  # Django will not close this response, so a stream would keep its slot.
        raise
    # Middleware further out may read what the view has set, such as the active language.
    for variable in context:
        variable.set(context[variable])
    return task.result()


async def _cancel_unless_writing(task: "asyncio.Task[Any]", request_context: RequestContext) -> None:
    try:
        while _awaits_sync_code(task):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
    finally:
        if not request_context.is_writing:
            task.cancel()


def _awaits_sync_code(task: "asyncio.Task[Any]") -> bool:
    awaited: Any = None if task.done() else task.get_coro()
    while hasattr(awaited, "cr_code"):
        if awaited.cr_code is SyncToAsync.__call__.__code__:
            return True
        awaited = awaited.cr_await
    return False
