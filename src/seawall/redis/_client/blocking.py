"""`redis.Redis` under a dependency. redis-py's own retries are off, since they repeat any command, even INCR."""

from functools import partial
from typing import Any, Self

import redis

from seawall._calls.dependency import Dependency
from seawall._util import validation
from seawall.redis._client.client_setup import setup_for
from seawall.redis._client.command_state import current_state
from seawall.redis._client.commands import name_of, wait_of
from seawall.redis._client.connections import locked_in_time
from seawall.redis._client.failover import disconnect_if_demoted
from seawall.redis._client.pipelines import Pipeline
from seawall.redis._client.pool_gauge import measure
from seawall.redis._client.pools import checked_url
from seawall.redis._client.private_names import get_connection


class Redis(redis.Redis):
    """Takes redis-py's keyword arguments. `idempotent=True` declares every command of this client safe to repeat."""

    def __init__(self, dependency: Dependency, *, idempotent: bool = False, **settings: Any) -> None:
        self.dependency, self._idempotent = dependency, validation.flag("idempotent", idempotent)
        self._setup = setup_for(dependency)
        settings = self._setup.client_arguments(settings)
        self._connection_lock = self._setup.take_single_connection(settings)
        super().__init__(**settings)
        self._setup.prepare_pool(self.connection_pool)
        measure(self.connection_pool, dependency)

    @classmethod
    def from_url(cls, dependency: Dependency, url: str, *, idempotent: bool = False, **settings: Any) -> Self:  # type: ignore[override]
        is_single = settings.pop("single_connection_client", False)
        pool = redis.ConnectionPool.from_url(checked_url(url), **setup_for(dependency).client_arguments(settings))
        return cls.from_pool(dependency, pool, idempotent=idempotent, single_connection_client=is_single)

    @classmethod
    def from_pool(cls, dependency: Dependency, pool: redis.ConnectionPool, **settings: Any) -> Self:  # type: ignore[override]
        """The client owns the pool, and closes it."""
        client = cls(dependency, connection_pool=pool, **settings)
        client.auto_close_connection_pool = True
        return client

    def client(self) -> Self:
        pool = self.connection_pool
        return type(self)(
            self.dependency, idempotent=self._idempotent, connection_pool=pool, single_connection_client=True
        )

    def pipeline(self, transaction: bool = True, shard_hint: Any = None, *, idempotent: bool = False) -> Pipeline:
        shared = self.connection_pool, self.response_callbacks, transaction, shard_hint
        idempotent = validation.flag("idempotent", idempotent) or self._idempotent
        return self._setup.pipeline_type(self.dependency, idempotent, *shared)

    def execute_command(self, *args: Any, **options: Any) -> Any:
        name = name_of(args)
        if (wait := wait_of(name, args)) is None:
            adapter = self._setup.adapter_type(self.dependency, name, [args], idempotent=self._idempotent)
            return adapter.run(partial(self._send, options, *args))
        return self._setup.run_blocking(partial(self._send, options), args, wait)

    def _send(self, options: dict[str, Any], *command: Any) -> Any:
        send = partial(super().execute_command, *command, **options)
        if self._connection_lock is None or (state := current_state.get()) is None:
            return send()
        with locked_in_time(self._connection_lock, state):
            self.connection = self.connection or get_connection(self.connection_pool)
            disconnect_if_demoted(self.connection_pool, self.connection)
            return send()
