"""Runs a pipeline as one call, with one time limit. It is retried only if every command in it is safe to repeat."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import redis
import redis.asyncio.client
import redis.client

from seawall._calls.dependency import Dependency
from seawall.redis._client.adapter import ObservedRedisAdapter, RedisAdapter
from seawall.redis._client.commands import Command, name_of
from seawall.redis._client.private_names import is_connected
from seawall.redis._client.time_limited import TimeLimitedCommand


class _PipelineMixin:
    """What the blocking and the async pipeline share."""

    # These are redis-py's own attributes.
    command_stack: Any
    scripts: Any
    connection: Any
    watching: bool
    explicit_transaction: bool

    _executing = _watch_is_lost = False

    def __init__(self, dependency: Dependency, idempotent: bool, *args: Any) -> None:
        self._dependency, self._idempotent = dependency, idempotent
        super().__init__(*args)

    def _adapter(self, target: str, commands: list[Command]) -> RedisAdapter:
        # redis-py would connect again, and go on as if the keys were still watched.
        if self._watch_is_lost or (self.watching and not is_connected(self.connection)):
            self._watch_is_lost = self.watching = False
            raise redis.WatchError("The connection was closed, so the keys are no longer watched")
        return RedisAdapter(self._dependency, target, commands, idempotent=self._idempotent, watching=self.watching)

    @contextmanager
    def _noting_a_lost_watch(self) -> Iterator[None]:
        was_watching = self.watching
        try:
            yield
        except (redis.ConnectionError, redis.TimeoutError):
            self._watch_is_lost = was_watching and not self.watching
            raise

    def _adapter_for_stack(self) -> RedisAdapter:
        self._queued = self.command_stack, self.scripts, self.explicit_transaction
        return self._adapter("pipeline", [command for command, _ in self.command_stack])

    def _refill(self) -> None:
        """Restore the commands before an attempt, since redis-py empties the pipeline and changes their options."""
        stack, self.scripts, self.explicit_transaction = self._queued
        self.command_stack = [(command, dict(options)) for command, options in stack]
        self._executing = True

    def _done(self) -> None:
        self._executing, self._queued = False, ([], set(), False)


class Pipeline(_PipelineMixin, redis.client.Pipeline):
    def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        send = partial(super().immediate_execute_command, *args, **options)
        with self._noting_a_lost_watch():
            return send() if self._executing else self._adapter(name_of(args), [args]).run(send)

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        def send() -> list[Any]:
            self._refill()
            return redis.client.Pipeline.execute(self, raise_on_error)

        try:
            return self._adapter_for_stack().run(send) if self.command_stack or self.watching else []
        finally:
            self._done()
            self.reset()

    def reset(self) -> None:  # type: ignore[override]
        self._watch_is_lost = False
        if self.watching:
            # A failed UNWATCH closes the connection, which unwatches as well.
            with suppress(redis.TimeoutError), TimeLimitedCommand(self._dependency, "UNWATCH").bounded():
                super().reset()
        super().reset()


class AsyncPipeline(_PipelineMixin, redis.asyncio.client.Pipeline):  # type: ignore[misc]
    async def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        send = partial(super().immediate_execute_command, *args, **options)
        with self._noting_a_lost_watch():
            return await (send() if self._executing else self._adapter(name_of(args), [args]).arun(send))

    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        async def send() -> list[Any]:
            self._refill()
            return await redis.asyncio.client.Pipeline.execute(self, raise_on_error)

        try:
            return await self._adapter_for_stack().arun(send) if self.command_stack or self.watching else []
        finally:
            self._done()
            await self.reset()

    async def reset(self) -> None:  # type: ignore[override]
        self._watch_is_lost = False
        reset: Any = super().reset
        if self.watching:
            with suppress(redis.TimeoutError):
                async with TimeLimitedCommand(self._dependency, "UNWATCH").abounded():
                    await reset()
        await reset()


class _ObservedPipelineMixin(_PipelineMixin):
    """For observe-only mode. A lost WATCH is left to redis-py, and UNWATCH has no time limit."""

    def _adapter(self, target: str, commands: list[Command]) -> RedisAdapter:
        return ObservedRedisAdapter(
            self._dependency, target, commands, idempotent=self._idempotent, watching=self.watching
        )


class ObservedPipeline(_ObservedPipelineMixin, Pipeline):
    def reset(self) -> None:  # type: ignore[override]
        redis.client.Pipeline.reset(self)


class ObservedAsyncPipeline(_ObservedPipelineMixin, AsyncPipeline):  # type: ignore[misc]
    async def reset(self) -> None:  # type: ignore[override]
        await redis.asyncio.client.Pipeline.reset(self)  # type: ignore[no-untyped-call]
