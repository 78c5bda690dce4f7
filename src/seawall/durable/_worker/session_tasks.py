"""Keeps an async handler's own tasks from using `tx` while the worker ends it.

`asyncio.gather` raises the first error and lets its other tasks run on. One that was connecting would open a
transaction that nobody closes, and one in the middle of a statement would share the connection with the rollback.
"""

import asyncio
from typing import Any

import greenlet  # type: ignore[import-untyped]


class SessionTasks:
    def __init__(self) -> None:
        # SQLAlchemy runs each call of an `AsyncSession` in a greenlet, which lives until that call returns.
        self._calls: dict[Any, asyncio.Task[Any] | None] = {}
        self._ending_task: asyncio.Task[Any] | None = None

    def admit(self) -> bool:
        """Note the current call. False if the handler has ended, unless the call is the worker's or a commit hook's."""
        task = asyncio.current_task()
        self._calls = {call: its_task for call, its_task in self._calls.items() if not call.dead}
        self._calls[greenlet.getcurrent()] = task
        return self._ending_task in (None, task)

    def shut_out(self) -> set[asyncio.Task[Any]]:
        """Admit only the current task from now on. Returns the others that are in the middle of a call."""
        self._ending_task = asyncio.current_task()
        calls, self._calls = self._calls, {}
        calls.pop(greenlet.getcurrent(), None)  # a call that needs no `await` runs in the event loop's own greenlet
        return {task for call, task in calls.items() if task and not call.dead}
