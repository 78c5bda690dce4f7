"""The private names of Celery that we rely on. With them the outbox prepares a call as `apply_async` would."""

from typing import Any

from celery import Task

from seawall.private_hooks import require

require("celery", Task, "_get_exec_options")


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
