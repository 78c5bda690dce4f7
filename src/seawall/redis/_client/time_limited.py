"""Time limits for commands that bypass the breaker and the retries: blocking commands, and UNWATCH."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import redis

from seawall._calls import serving
from seawall._calls.classify.retry_info import record_unsent
from seawall._calls.deadlines import time_left
from seawall._calls.dependency import Dependency
from seawall._calls.errors import AttemptTimeout, DeadlineExceeded
from seawall._util import clock
from seawall._util.text import duration
from seawall.redis._client import errors
from seawall.redis._client.command_state import CommandState
from seawall.redis._client.commands import Command, ServerWait, name_of, starts_from_now

R = TypeVar("R")

# Redis checks its timeouts ten times a second. We wait this much longer, or an element popped for us could be lost.
_MARGIN_FOR_A_WAIT = 0.15


class TimeLimitedCommand:
    """It may take the dependency's timeout plus `extra` seconds, or until the deadline if that is sooner."""

    def __init__(self, dependency: Dependency, target: str, extra: float = 0.0) -> None:
        self._dependency, self._target = dependency, target
        self._left = math.inf if (left := time_left()) is None else left
        self._seconds = min(self._left, dependency.timeout + extra)

    @contextmanager
    def bounded(self) -> Iterator[None]:
        try:
            with CommandState(self._dependency, clock.now() + self._seconds):
                yield
        except (redis.TimeoutError, TimeoutError) as error:
            raise self._timeout(by_deadline=self._seconds == self._left) from error

    @asynccontextmanager
    async def abounded(self) -> AsyncIterator[None]:
        with self.bounded():
            async with asyncio.timeout(None if self._seconds == math.inf else self._seconds):
                yield

    def _timeout(self, *, by_deadline: bool) -> Exception:
        name = self._dependency.name
        if by_deadline and self._left < math.inf:
            message = f"{name}: {self._target} got nothing in the {duration(self._left)} that the deadline left"
            return errors.as_redis_error(DeadlineExceeded(message, dependency=name))
        return errors.as_redis_error(AttemptTimeout(f"{name}: {self._target} did not answer in time", dependency=name))


class BlockingCommand(TimeLimitedCommand):
    """A command such as BLPOP. Its long wait is no sign of trouble, so it holds no slot and bypasses the breaker."""

    def __init__(self, dependency: Dependency, command: Command, wait: ServerWait) -> None:
        super().__init__(dependency, name_of(command), wait.seconds + _MARGIN_FOR_A_WAIT)
        self._whole, self._wait, self._began = command, wait, clock.now()
        self._was_lifted = serving.seconds_per_call() is not None
        if self._left <= 0:
            raise self._nothing_happened()
        room = self._left - min(_MARGIN_FOR_A_WAIT, self._left / 2)
        self._is_shortened = room < wait.seconds
        self.command = wait.shortened(command, room) if self._is_shortened else command

    def rest(self, reply: object) -> tuple[Command, ServerWait] | None:
        """The rest of a wait that got nothing, if it was shortened for a deadline that has been lifted since."""
        if reply or not self._is_shortened or self._was_lifted or serving.seconds_per_call() is None:
            return None
        if starts_from_now(self._whole):
            return None
        seconds = self._wait.seconds - (clock.now() - self._began)
        command = self._whole if seconds == math.inf else self._wait.shortened(self._whole, seconds)
        return command, self._wait._replace(seconds=max(0.0, seconds))

    def checked(self, reply: R) -> R:
        """Raise if the deadline cut the wait short and nothing came, since an empty reply implies the full wait."""
        if self._is_shortened and not reply:
            raise self._nothing_happened()
        return reply

    def _nothing_happened(self) -> Exception:
        error = self._timeout(by_deadline=True)
        record_unsent(error, self._dependency._state)
        return error
