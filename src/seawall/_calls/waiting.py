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
    if (fallback := _fallback.get()) is not None and fallback.is_active:
        return False
    return is_async or _may_block()


def _may_block() -> bool:
    """A blocking call that waits holds its thread. Its server must have others, and it must not be an event loop's."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return serving.has_spare_workers()
    return False


# For tests in real time. The calls of the dependencies named here, or of all if it holds None, try at once where they
# would have waited.
skipped: list[str | None] = []


def are_skipped(dependency: str) -> bool:
    return bool(skipped) and (None in skipped or dependency in skipped)
