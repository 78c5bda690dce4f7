"""`faults`, which makes a dependency's next attempts fail as a script says.

It can stage what is hard to cause for real, such as a write that succeeds while its answer is lost.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

from seawall._calls.attempt import Attempt
from seawall._calls.classify.retry_info import record_never_ran
from seawall._calls.dependency import Dependency
from seawall._util import clock
from seawall._util.pauses import Latch
from seawall.testing._waits import waits_skipped

Word = Literal["ok", "refuse", "fail", "hang", "commit_then_time_out"]
Fault = Word | Exception | type[Exception]


@dataclass(frozen=True)
class ScriptedAttempt:
    """`number` counts within its call, and `at` is on Seawall's clock. `ran`: the real function was called."""

    number: int
    at: float
    target: str
    fault: Fault
    ran: bool


class Script:
    """Plays one fault for each attempt at a dependency, and records the attempts."""

    def __init__(self, faults: tuple[Fault, ...], then: Fault) -> None:
        for fault in (*faults, then):
            is_error = isinstance(fault, Exception) or (isinstance(fault, type) and issubclass(fault, Exception))
            if not is_error and fault not in get_args(Word):
                raise ValueError(f"a fault is an exception or one of {', '.join(get_args(Word))}, not {fault!r}")
        self.remaining = deque(faults)
        self.attempts: list[ScriptedAttempt] = []
        self._then = then

    def _intercept(self, attempt: Attempt, function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
        try:
            fault = self.remaining.popleft()
        except IndexError:
            fault = self._then
        ran = fault in ("ok", "commit_then_time_out")
        self.attempts.append(
            ScriptedAttempt(attempt.call.attempts + 1, clock.now(), attempt.adapter.target, fault, ran)
        )
        if fault == "ok":
            return function

        if fault == "hang" and attempt.adapter.is_threaded:
            attempt.call.thread_ended = Latch()  # a thread that hangs does not end, so no retry starts

        def seconds() -> float:
            hangs = fault in ("hang", "commit_then_time_out")
            return max(0.0, attempt.started + attempt.allowed - clock.now()) if hangs else 0.0

        def blocking(*args: Any, **kwargs: Any) -> None:
            if ran:
                with suppress(Exception):  # whatever the answer was, it is lost
                    function(*args, **kwargs)
            clock.sleep(seconds())
            raise _error(fault, attempt)

        async def awaiting(*args: Any, **kwargs: Any) -> None:
            if ran:
                with suppress(Exception):
                    await function(*args, **kwargs)
            await asyncio.sleep(seconds())
            raise _error(fault, attempt)

        return awaiting if is_async else blocking


def _error(fault: Fault, attempt: Attempt) -> Exception | type[Exception]:
    if not isinstance(fault, str):
        return fault
    if fault == "refuse":
        error = attempt.adapter.connection_error(ConnectionRefusedError("a scripted fault: the connection was refused"))
        record_never_ran(error, attempt.state)
        return error
    if fault == "fail":
        return attempt.adapter.connection_error(ConnectionResetError("a scripted fault: the connection was lost"))
    return attempt.timeout_error()


@contextmanager
def faults(dependency: Dependency, *script: Fault, then: Fault = "ok") -> Iterator[Script]:
    """Within the block, the dependency's attempts meet these faults in turn, and after them `then`."""
    playing, before = Script(script, then), dependency._state.intercept
    dependency._state.intercept_with(playing._intercept)
    try:
        # A script moves on with each attempt, and not with time, so there is nothing to gain from really waiting.
        with nullcontext() if clock.is_virtual() else waits_skipped(dependency.name):
            yield playing
    finally:
        dependency._state.intercept_with(before)
