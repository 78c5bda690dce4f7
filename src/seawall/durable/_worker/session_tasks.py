"""Keeps an async handler's own tasks from using `tx` while the worker ends it.

`asyncio.gather` raises the first error and lets its other tasks run on. One that was connecting would open a
transaction that nobody closes, and one in the middle of a statement would share the connection with the rollback.
"""

import asyncio
from typing import Any

import greenlet  # type: ignore[import-untyped]
import sqlalchemy as sa

USED_TOO_LATE = "tx was used after its handler had ended"


class SessionTasks:
    def __init__(self) -> None:
        # SQLAlchemy runs each call of an `AsyncSession` in a greenlet, which lives until that call returns.
        self._calls: dict[Any, asyncio.Task[Any] | None] = {}
        self._ending_task: asyncio.Task[Any] | None = None

    def admit(self, *_: object) -> None:
        """Note the current call. Once the handler has ended, only the worker and its commit hooks may begin one."""
        task = asyncio.current_task()
        if self._ending_task not in (None, task) and greenlet.getcurrent() not in self._calls:
            raise RuntimeError(USED_TOO_LATE)
        self._calls = {call: its_task for call, its_task in self._calls.items() if not call.dead}
        self._calls[greenlet.getcurrent()] = task

    def follow(self, connection: sa.Connection) -> None:
        """The handler has asked for the connection itself, and calls on that pass the session by."""
        for name in "before_execute", "before_cursor_execute":  # `exec_driver_sql` has only the later one
            sa.event.listen(connection, name, self.admit)

    def shut_out(self) -> set[asyncio.Task[Any]]:
        """Admit only the current task from now on. Returns the others that are in the middle of a call."""
        self._ending_task = asyncio.current_task()
        self._calls.pop(greenlet.getcurrent(), None)  # a call that needs no `await` runs in the loop's own greenlet
        return {task for call, task in self._calls.items() if task and not call.dead}


async def end_tasks(busy: set[asyncio.Task[Any]]) -> None:
    """Cancel the tasks that `shut_out` has returned, and wait for them."""
    for task in busy:
        task.cancel()
    await asyncio.wait(busy)
