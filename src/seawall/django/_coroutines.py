"""Runs a coroutine from inside a Django transaction, and lets it postpone work until it has returned.

The coroutine runs on another thread, where Django shows it no transaction. Postponed work runs on the original thread,
and so inside the transaction.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from asgiref.sync import async_to_sync

from seawall.django import _enclosing


@dataclass
class _Postponed:
    jobs: list[Callable[[], object]] = field(default_factory=list)
    # A task that the coroutine has started may outlive it.
    is_open: bool = True


_postponed: ContextVar[_Postponed | None] = ContextVar("seawall.postponed", default=None)


def run_here(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The ORM's async calls come back to this thread, and so to its transaction. So does what is postponed."""
    if not _enclosing.is_open():
        return async_to_sync(function)(*args, **kwargs)
    token = _postponed.set(postponed := _Postponed())
    try:
        result = async_to_sync(function)(*args, **kwargs)
    finally:
        postponed.is_open = False
        _postponed.reset(token)
    for job in postponed.jobs:
        job()
    return result


def postponer() -> Callable[[Callable[[], object]], None] | None:
    """In such a coroutine: what takes a job, to be done in the transaction once the coroutine has returned."""
    postponed = _postponed.get()
    return postponed.jobs.append if postponed is not None and postponed.is_open else None
