"""A hook that runs after the commit cannot fail a task, or `link_error` would run as well as `link`."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from seawall.celery._deduplication import logger
from seawall.durable._queue.failure_history import summarize
from seawall.durable._worker.transactions import SessionTransaction


class CommitHooks:
    """A transaction commits through `run`, and calls `reached` between the commit and the first hook."""

    def __init__(self, task: Any) -> None:
        self._task, self._are_reached = task, False

    def reached(self) -> None:
        self._are_reached = True

    def run(self, commit: Callable[[], None]) -> None:
        try:
            commit()
        except Exception as error:
            if not self._are_reached:
                raise
            name, id = self._task.name, self._task.request.id
            logger.error("%s[%s]: committed, but a hook after the commit failed: %s", name, id, summarize(error))


class DeliveredTransaction(SessionTransaction):
    """The transaction of a task that a worker runs. Any other task has a caller, who gets the hook's error."""

    def __init__(self, engine: sa.Engine, timeout: float, task: Any) -> None:
        super().__init__(engine, timeout)
        self._hooks = CommitHooks(task)

    def commit(self) -> None:
        self._hooks.run(super().commit)

    def session_committed(self) -> bool:
        if has_committed := super().session_committed():
            self._hooks.reached()
        return has_committed
