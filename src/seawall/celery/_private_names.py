"""The private names of Celery that we rely on, and the places where its releases from 5.4 on differ."""

from typing import Any

from celery import Task
from celery.app import task as celerys_tasks

from seawall._util.version_checks import require

require("celery", Task, "_get_exec_options")

# Older releases can only put back a task whose process has died, and do not count how often.
CAN_RETRY_ON_WORKER_LOST = hasattr(Task, "retry_on_worker_lost")


def ignores_result(task: Any) -> bool:
    """Whether Celery will drop the running task's result. Older releases go by the task alone, and not the call."""
    decide = getattr(celerys_tasks, "get_actual_ignore_result", None)
    return bool(task.ignore_result if decide is None else decide(task, task.request))


def check_arguments(task: Any, args: Any, kwargs: Any) -> None:
    """Raise `TypeError` if the arguments do not fit. As in Celery, a task that is written as a class is not checked."""
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)


def default_options(task: Any) -> dict[str, Any]:
    """What the task's definition says of its queue, priority, time limits and so on."""
    return {**task._get_exec_options(), "ignore_result": task.ignore_result}


def dump_models(task: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments with Pydantic models as plain data, in the releases whose `apply_async` does that too."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return (args, kwargs) if dump is None else dump(args, kwargs)
