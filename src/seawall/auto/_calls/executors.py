"""Carries a request's deadline into `loop.run_in_executor`, which hands a job to a thread without its context.

Only jobs that an event loop submits get it. What a blocking handler submits is often meant to outlive its request.
"""

from asyncio import _get_running_loop
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from seawall._calls import deadlines, serving, trail
from seawall.auto import _patching, _work
from seawall.auto._patching import Function

Values = list[tuple[ContextVar[Any], Any]]

# Only Seawall's variables, since the service may rely on its own staying behind.
_CARRIED: tuple[ContextVar[Any], ...] = (deadlines.current, trail.current, serving.current, _work.current)


def patch() -> None:
    _patching.wrap(ThreadPoolExecutor, "submit", _carrying_deadline)


def _carrying_deadline(original: Function) -> Function:
    def submit(executor: ThreadPoolExecutor, job: Function, /, *arguments: Any, **keywords: Any) -> Any:
        work = _work.under_way()
        if work is not None and _get_running_loop() is not None and not _pickles_jobs(executor):
            work.has_used_executor = True
            job = partial(_run_with, [(variable, variable.get()) for variable in _CARRIED], job)
        return original(executor, job, *arguments, **keywords)

    return submit


def _pickles_jobs(executor: ThreadPoolExecutor) -> bool:
    """A pool of interpreters is a thread pool too, and context variables cannot be sent to it."""
    return any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(executor).__mro__)


def _run_with(values: Values, job: Function, /, *arguments: Any, **keywords: Any) -> Any:
    tokens = [variable.set(value) for variable, value in values]
    try:
        return job(*arguments, **keywords)
    finally:
        for token in tokens:
            token.var.reset(token)
