"""Runs a command or a pipeline as one call to a dependency, for both the blocking and the async client."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, TypeVar

import redis
from redis.exceptions import BusyLoadingError

from seawall._calls import trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import current_attempt
from seawall._calls.classify.known_errors import judge_if_known
from seawall._calls.classify.verdicts import UNAVAILABLE, Verdict
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_async, execute_sync
from seawall._calls.extension import Extension
from seawall._util import clock
from seawall.redis._client import errors
from seawall.redis._client.command_state import CommandState
from seawall.redis._client.commands import Command, is_repeatable, name_of, reads_before_writing, writes

R = TypeVar("R")

_SCRIPTS = ("EVAL", "EVALSHA", "FCALL")


class RedisAdapter(CallAdapter):
    """One call. `watching` means that it relies on a WATCH, which a new connection would not have."""

    def __init__(
        self,
        dependency: Dependency,
        target: str,
        commands: Sequence[Command],
        *,
        idempotent: bool = False,
        watching: bool = False,
    ) -> None:
        super().__init__(dependency, target=target, idempotent=idempotent)
        # Only an inbound request's deadline needs `has_effect`, so elsewhere the commands are not inspected.
        self.has_effect = not idempotent and trail.current.get() is not None and writes(commands)
        self._commands, self._watching = commands, watching
        self._command_state: CommandState | None = None

    def run(self, send: Callable[[], R]) -> R:
        return execute_sync(self, self._attempt)(send)

    async def arun(self, send: Callable[[], Awaitable[R]]) -> R:
        return await execute_async(self, self._async_attempt)(send)

    def judge_error(self, error: Exception) -> Verdict:
        verdict, state = super().judge_error(error), self._command_state
        if state is None:  # a scripted fault, or redis-py's own connection
            return verdict
        # If the server refuses part of a pipeline or a script, an earlier part may already have run.
        is_whole = len(self._commands) == 1 and name_of(self._commands[0]) not in _SCRIPTS
        was_refused = is_whole and _was_refused(error)
        was_not_encoded = isinstance(error, redis.DataError) and not state.sent
        return verdict._replace(unsent=state.is_proved_unsent or was_refused or was_not_encoded)

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        if self._watching:
            return "its WATCH ended with the connection"
        if verdict.unsent or self.idempotent:
            return None
        if unsafe := next((command for command in self._commands if not is_repeatable(command)), None):
            return f"{name_of(unsafe)} may have run, and is not safe to repeat"
        if reads_before_writing(self._commands):
            return "it may have run, and its reads would then see its own writes"
        return None

    def prepare_retry(self) -> None:
        self._command_state = None

    def own_error(self, error: SeawallError) -> Exception:
        return errors.as_redis_error(error)

    def connection_error(self, error: ConnectionError) -> Exception:
        return errors.ERRORS.wrap(error)

    def _begin(self) -> CommandState:
        self._command_state = CommandState(self.dependency, current_attempt().ends_at, Extension())
        return self._command_state

    def _attempt(self, send: Callable[[], R]) -> R:
        try:
            with self._begin():
                return send()
        except (redis.TimeoutError, redis.WatchError) as error:
            self._fail(error)

    async def _async_attempt(self, send: Callable[[], Awaitable[R]]) -> R:
        try:
            with self._begin():
                return await send()
        except (redis.TimeoutError, redis.WatchError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        # redis-py raises WatchError when the reply to EXEC is lost, and callers then run the transaction again.
        # So we keep WatchError only for a real conflict, and otherwise raise the connection's error.
        if isinstance(error, redis.WatchError) and not str(error).startswith("Watched variable changed"):
            cause = error.__context__
            error = cause if isinstance(cause, redis.RedisError) else redis.ConnectionError(str(error))
        if isinstance(error, redis.TimeoutError) and clock.now() >= current_attempt().ends_at:
            raise current_attempt().timeout_error() from error
        raise error


class ObservedRedisAdapter(RedisAdapter):
    """For observe-only mode. The command runs with redis-py's own timeouts and errors."""

    def run(self, send: Callable[[], R]) -> R:
        return execute_sync(self, send)()

    async def arun(self, send: Callable[[], Awaitable[R]]) -> R:
        return await execute_async(self, send)()


def _was_refused(error: Exception) -> bool:
    """Whether the server said that it cannot run the command now, as with LOADING, READONLY and OOM."""
    if isinstance(error.__context__, redis.ReadOnlyError) and "previous master" in str(error):
        return True  # a Sentinel connection reports READONLY as a lost connection
    verdict = judge_if_known(error) if isinstance(error, redis.ResponseError | BusyLoadingError) else None
    return verdict is not None and verdict.outcome in UNAVAILABLE
