"""Keeps the cancellation of a view under ASGI from splitting its writes.

The ORM runs on a thread, which cannot be cancelled, so a query that is under way may still commit. When a client
leaves, the decision to cancel therefore waits until the view and its tasks are back from their threads. The deadline
does not wait, and so a thread that it leaves behind must have its queries refused.
"""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async

from seawall._server.context import RequestContext
from seawall._server.shielding import in_own_task
from seawall._server.tasks import Task

T = TypeVar("T")

_POLL_SECONDS = 0.01
_SYNC_CALL = SyncToAsync.__call__.__code__
_CALLS_ON_A_THREAD = (_SYNC_CALL, asyncio.to_thread.__code__)


async def shielded(handler: Coroutine[Any, Any, T], request_context: RequestContext) -> T:
    async def end_early(task: asyncio.Task[T]) -> None:
        await _cancel_unless_writing(task, request_context)
        await task
        request_context.leave(measured=False)  # Django will not close this response, so a stream would keep its slot.

    return await in_own_task(handler, end_early)


def shielded_from_thread(handler: Callable[[], T], request_context: RequestContext) -> T:
    """For when Django runs the middleware on a thread, because one further in is sync only.

    asgiref cancels the first task that the thread starts. That must be ours, and not the view's.
    """
    return async_to_sync(shielded)(sync_to_async(handler)(), request_context)


def has_left_a_thread_running(error: BaseException) -> bool:
    """Whether this error is a cancellation that came while the view awaited sync code."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, asyncio.CancelledError) and any(frame.f_code is _SYNC_CALL for frame, _ in frames)


async def _cancel_unless_writing(task: Task, request_context: RequestContext) -> None:
    def is_undecided() -> bool:
        return not task.done() and not request_context.is_writing

    def cancel() -> None:
        if is_undecided():
            _innermost(task).cancel()

    def cancel_unless_on_threads(tasks: list[Task]) -> list[Task]:
        if not (on_threads := list(filter(_is_on_a_thread, {task, *tasks}))):
            cancel()
        return on_threads

    try:
        while is_undecided() and (on_threads := await request_context.with_tasks(cancel_unless_on_threads)):
            while is_undecided() and any(map(_is_on_a_thread, on_threads)):
                await asyncio.wait([task], timeout=_POLL_SECONDS)
    except BaseException:
        cancel()
        raise


def _is_on_a_thread(task: Task) -> bool:
    return _awaited_sync_call(_innermost(task)) is not None


def _innermost(task: Task) -> Task:
    """Behind a middleware that is sync only, the rest of the request runs in another task."""
    # If asgiref renames this variable, the middleware's whole call is waited for, which splits nothing.
    while (call := _awaited_sync_call(task)) is not None and (inner := call.f_locals.get("task_context")):
        task = inner[0]
    return task


def _awaited_sync_call(task: Task) -> FrameType | None:
    awaited: Any = None if task.done() else task.get_coro()
    while hasattr(awaited, "cr_code"):
        if awaited.cr_code in _CALLS_ON_A_THREAD:
            frame: FrameType = awaited.cr_frame
            return frame
        awaited = awaited.cr_await
    return None
