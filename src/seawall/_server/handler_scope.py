"""A handler that is on a thread at its deadline cannot be stopped, but its caller need not wait for it."""

import asyncio
from collections.abc import Callable
from typing import Any

from seawall._calls.cancel_scope import CancelScope

# How long a cancelled handler has to end by itself, and how often one on a thread is looked at.
_GRACE = 0.05


class HandlerCancelScope(CancelScope):
    """Set `if_still_running`, which is called once if the handler has not ended soon after its deadline."""

    __slots__ = ("if_still_running",)
    if_still_running: Callable[[], None] | None

    def expire_now(self) -> None:
        if not self.expired:
            super()._expire()

    def _expire(self) -> None:
        if not _awaits_a_thread(self._task):
            self.expire_now()
        self._handle = self._task.get_loop().call_later(_GRACE, self._look_again)

    def _look_again(self) -> None:
        tell, self.if_still_running = self.if_still_running, None
        if not self.expired:
            self._expire()
        if tell is not None:
            tell()


def _awaits_a_thread(task: "asyncio.Task[Any]") -> bool:
    """Cancelled here, older anyio (such as 4.9) leaves a `def` endpoint's thread running and frees its place in the
    pool, and FastAPI closes the database session that it is using. Newer anyio waits, in a coroutine of its own.
    """
    innermost: Any = task.get_coro()
    while hasattr(inner := getattr(innermost, "cr_await", None), "cr_await"):
        innermost = inner
    return getattr(innermost, "__name__", None) == "run_sync_in_worker_thread"
