"""Celery's workers. A task gets no deadline, which could stop it half-way, but none of its calls may hang."""

from types import ModuleType
from typing import Any

from celery import signals

from seawall.auto import _hook, _patching, _process, _work


def patch(module: ModuleType) -> None:
    for signal, receiver in (
        (signals.worker_init, _print_report),
        (signals.task_prerun, _begin_task),
        (signals.task_postrun, _end_task),
    ):
        signal.connect(receiver)
        _patching.on_undo(lambda signal=signal, receiver=receiver: signal.disconnect(receiver))  # type: ignore[misc]


def _print_report(**signal: Any) -> None:
    _hook.print_report()


def _begin_task(task: Any, **signal: Any) -> None:
    # A task that runs eagerly belongs to the request or task that called it.
    if _work.under_way() is None:
        _process.begin_work()
        task.request.seawall_work = _work.Task().__enter__()


def _end_task(task: Any, **signal: Any) -> None:
    if (work := vars(task.request).pop("seawall_work", None)) is not None:
        work.__exit__(None, None, None)
