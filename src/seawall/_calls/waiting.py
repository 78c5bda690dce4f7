"""Whether a call may wait for its dependency to recover, or would do better to fail at once."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar

from seawall._calls import serving


class FallbackReady:
    """`with FallbackReady():` tells the calls in the block that a lesser answer is at hand, so they do not wait."""

    def __enter__(self) -> None:
        self.is_active = True
        self._token = _fallback.set(self)

    def __exit__(self, *exception: object) -> None:
        # Tasks started inside the block keep a reference to this, and must see that the block has ended.
        self.is_active = False
        with suppress(ValueError):  # an abandoned coroutine, closed by the garbage collector in another context
            _fallback.reset(self._token)


_fallback: ContextVar[FallbackReady | None] = ContextVar("seawall.fallback_ready", default=None)


def may_wait(*, is_async: bool) -> bool:
    """A blocking call that waits holds its thread. Its server must have others, and it must not be an event loop's."""
    return not _has_fallback() and (is_async or (not _is_on_event_loop() and serving.has_spare_workers()))


def brief_wait() -> float:
    """For how much of a restart a blocking call may wait although its server has no workers to spare."""
    return 0.0 if _has_fallback() or _is_on_event_loop() else serving.brief_wait()


def _has_fallback() -> bool:
    return (fallback := _fallback.get()) is not None and fallback.is_active


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


# For tests in real time. The calls of the dependencies named here, or of all if it holds None, try at once where they
# would have waited.
skipped: list[str | None] = []


def are_skipped(dependency: str) -> bool:
    return bool(skipped) and (None in skipped or dependency in skipped)
