"""Celery's workers. A task gets no deadline, which could stop it half-way, but none of its calls may hang."""

from types import ModuleType
from typing import Any

from celery import signals
from kombu import Producer

from seawall.auto import _patching, _process, _settings, _work
from seawall.auto._patching import Function


def patch(module: ModuleType) -> None:
    for signal, receiver in (
        (signals.worker_init, _begin_worker),
        (signals.worker_process_init, _begin_child),
        (signals.task_prerun, _begin_task),
        (signals.task_postrun, _end_task),
    ):
        signal.connect(receiver)
        _patching.on_undo(lambda signal=signal, receiver=receiver: signal.disconnect(receiver))  # type: ignore[misc]
    _patching.wrap(Producer, "publish", _outside_task)


def _outside_task(original: Function) -> Function:
    """Sending a task from a task is never cut. Celery would send it again, and the broker might then have both."""

    def publish(*arguments: Any, **keywords: Any) -> Any:
        if (work := _work.under_way()) is None or work.idle_timeout is None:
            return original(*arguments, **keywords)
        token = _work.current.set(None)
        try:
            return original(*arguments, **keywords)
        finally:
            _work.current.reset(token)

    return publish


def _begin_worker(sender: Any, **signal: Any) -> None:
    if any(name in str(sender.pool_cls) for name in ("prefork", "processes")):
        _process.leave_work_to_children()
    else:
        _process.begin_work()


def _begin_child(**signal: Any) -> None:
    _process.begin_work(is_child=True)


def _begin_task(task: Any, **signal: Any) -> None:
    # A task that runs eagerly belongs to the request or task that called it.
    if _work.under_way() is None:
        _process.begin_work()
        task.request.seawall_work = _work.Work(idle_timeout=_settings.current.timeout).__enter__()


def _end_task(task: Any, **signal: Any) -> None:
    if (work := vars(task.request).pop("seawall_work", None)) is not None:
        work.__exit__(None, None, None)
