"""The backend that Django calls to enqueue a task and to read its result."""

import math
import time
import uuid
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from seawall._util import validation
from seawall.django import _conf
from seawall.django._stores import DjangoStore, get_store
from seawall.django._tasks import framework, results
from seawall.django._tasks.handler import TaskHandler
from seawall.durable._queue.retries import DEFAULT_RETRY_FOR

if TYPE_CHECKING:
    from django.tasks.backends.base import BaseTaskBackend
else:
    BaseTaskBackend = framework.backends.BaseTaskBackend

_OPTIONS = {
    "ATTEMPTS": 3,
    "RETRY_FOR": DEFAULT_RETRY_FOR,
    "BACKOFF": 1,
    "TIMEOUT": 300,
    "CONCURRENCY": 10,
    "KEEP_RESULTS": timedelta(days=30),
}


class Backend(BaseTaskBackend):
    """A task runs if and only if the transaction that enqueued it commits. `manage.py seawall worker` runs it."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = False

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        for key in self.options:
            _conf.check_known(key, _OPTIONS, f"TASKS[{alias!r}] has the unknown option")

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        self._add_consumers(store := get_store())
        run_after = task.run_after and math.ceil(task.run_after.timestamp() * 1000)
        call = {"task": task.module_path, "queue": task.queue_name, "run_after": run_after}
        call |= {"args": framework.normalize_json(args), "kwargs": framework.normalize_json(kwargs)}
        id, delay = str(uuid.uuid4()), max(0, run_after / 1000 - time.time()) if run_after else 0
        message = store._addressed(
            self._subscription(task.queue_name), task.module_path[:255], call, id=id, delay=delay
        )
        row = results.new_row(id, self.alias, call)
        store._commit_with_caller(results.insert(row), message)
        framework.signals.task_enqueued.send(type(self), task_result=(result := results.task_result(row, task)))
        return result

    def get_result(self, result_id: str) -> Any:
        row = results.load(result_id) if isinstance(result_id, str) and result_id.isprintable() else None
        if row is None or row["backend"] != self.alias:
            raise framework.exceptions.TaskResultDoesNotExist(result_id)
        return results.task_result(row)

    def _subscription(self, queue: str) -> str:
        """With `"QUEUES": []`, any name is allowed, and all share one subscription."""
        prefix = "tasks" if self.alias == "default" else f"tasks/{self.alias}"
        return f"{prefix}:{queue}" if self.queues else prefix

    def _add_consumers(self, store: DjangoStore) -> None:
        with store._adding_consumers:
            names = {self._subscription(queue) for queue in self.queues or [""]} - store._consumers.keys()
            if not names:
                return
            settings: dict[str, Any] = {key.lower(): value for key, value in (_OPTIONS | self.options).items()}
            try:
                keep = validation.seconds("keep_results", settings.pop("keep_results"))
                for name in sorted(names):
                    store._add_consumer(TaskHandler(store._database, name, self, **settings))
            except (TypeError, ValueError) as error:
                raise ImproperlyConfigured(f"TASKS[{self.alias!r}]: {error}") from error
            store._maintenance_tasks.append(partial(results.purge, store._database, self.alias, keep))
