"""redis-py's commands and pipelines, blocking and async. Commands that wait, such as BLPOP, are not bounded."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import redis.asyncio.cluster
import redis.asyncio.retry
import redis.cluster
import redis.retry

from seawall._calls.errors import DeadlineExceeded, SeawallError
from seawall.auto import _patching, _private_names, _settings, _work
from seawall.auto._calls import backoff, hosts
from seawall.auto._calls.call import Arguments, HostCall, Keywords
from seawall.auto._calls.endpoints import new_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._clients import redis_cluster, redis_unwatch
from seawall.auto._patching import Function
from seawall.redis._client.commands import Command, name_of, wait_of, writes
from seawall.redis._client.errors import as_redis_error

R = TypeVar("R")

_HOST = "_seawall_host"
# A client that retries for ever with no backoff would spin once each of its waits ends at once.
_MOST_ENDED_WAITS = 200

# Makes a call from a client, the operation, whether that only reads, and the arguments of the client's method.
CallFor = Callable[[Any, str, bool, Sequence[Any]], HostCall]


def patch(module: ModuleType) -> None:
    backoff.patch(redis.retry, is_inside_call=True)
    backoff.patch(redis.asyncio.retry, is_inside_call=True)
    for client, protected in ((redis.client, _protected), (redis.asyncio.client, _protected_async)):
        _patching.wrap(client.Redis, "execute_command", partial(protected, _command, _call))
        _patching.wrap(client.Pipeline, "immediate_execute_command", partial(protected, _command, _call))
        _patching.wrap(client.Pipeline, "execute", partial(protected, _queued_commands, _call))
    _patch_cluster()
    if not _settings.current.observe_only:
        _patch_unwatch()


def _patch_cluster() -> None:
    blocking = redis.cluster
    backoff.patch(blocking, is_inside_call=True)
    _patching.wrap(blocking.RedisCluster, _private_names.redis_node_method(blocking), redis_cluster.marking_commands)
    if (watching := _private_names.redis_watching_method(blocking)) is not None:
        _patching.wrap(*watching, partial(_protected, _command, redis_cluster.call_for))
    for cluster, protected in ((blocking, _protected), (redis.asyncio.cluster, _protected_async)):
        _patching.wrap(cluster.RedisCluster, "execute_command", partial(protected, _command, redis_cluster.call_for))
        _patching.wrap(cluster.ClusterPipeline, "execute", partial(protected, _queued_commands, redis_cluster.call_for))


def _patch_unwatch() -> None:
    call_for = partial(_unwatch_call, _call)
    _patching.wrap(redis.client.Pipeline, "reset", partial(redis_unwatch.bounded_reset, call_for))
    _patching.wrap(redis.client.Pipeline, "__del__", redis_unwatch.closing_finalizer)
    _patching.wrap(redis.asyncio.client.Pipeline, "reset", partial(redis_unwatch.bounded_async_reset, call_for))
    if (watching := _private_names.redis_watching_method(redis.cluster)) is not None:
        call_for = partial(_unwatch_call, redis_cluster.call_for)
        _patching.wrap(watching[0], "reset", partial(redis_unwatch.bounded_reset, call_for))
        _patching.wrap(redis.cluster.ClusterPipeline, "__del__", redis_unwatch.closing_finalizer)


class _RedisCall(HostCall):
    retries_inside = True
    _ended_waits = 0

    def _attempt(self, send: Callable[..., R], arguments: Arguments, keywords: Keywords) -> R:
        try:
            return super()._attempt(send, arguments, keywords)
        except (redis.WatchError, redis_cluster.OutOfTime) as error:
            if not self.is_late:
                raise
            # Callers take a WatchError for a conflict and run the transaction again, though it may take effect.
            raise as_redis_error(DeadlineExceeded(f"{self.target} did not answer in time")) from error

    def ran_out_of_time(self) -> SeawallError:
        error = super().ran_out_of_time()
        self._ended_waits += 1
        is_spinning = self.is_late and self._ended_waits > _MOST_ENDED_WAITS
        return redis_cluster.OutOfTime(*error.args) if is_spinning else error


class _Kind(NamedTuple):
    """What a command or a pipeline does."""

    operation: str
    is_read: bool
    waits: bool = False


def _protected(kind_of: Function, call_for: CallFor, original: Function) -> Function:
    def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        kind = kind_of(client, arguments)
        if kind is None or _is_left_alone(client):
            return original(client, *arguments, **keywords)
        if kind.waits:
            _note_effect(kind)
            return original(client, *arguments, **keywords)
        call = call_for(client, kind.operation, kind.is_read, arguments)
        if call.idle_timeout is not None and _socket_timeout_of(client):
            call.leave_waiting_to_client()
        try:
            return call.run(original, (client, *arguments), keywords)
        except SeawallError:
            if kind_of is _queued_commands:
                # redis-py empties a pipeline that fails. The commands of a refused one must not go out with the next.
                client.reset()
            raise

    return execute


def _protected_async(kind_of: Function, call_for: CallFor, original: Function) -> Function:
    async def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        kind = kind_of(client, arguments)
        if kind is None or _is_left_alone(client):
            return await original(client, *arguments, **keywords)
        if kind.waits:
            _note_effect(kind)
            return await original(client, *arguments, **keywords)
        call = call_for(client, kind.operation, kind.is_read, arguments)
        if call.idle_timeout is not None and _socket_timeout_of(client):
            call.leave_waiting_to_client()
        try:
            return await call.arun(original, (client, *arguments), keywords)
        except SeawallError:
            if kind_of is _queued_commands:
                # In redis-py 5 a cluster's pipeline has no `reset`, and `initialize` empties it.
                await (client.reset() if hasattr(client, "reset") else client.initialize())
            raise

    return execute


@lru_cache(maxsize=256)
def _kind_of(name: str | bytes) -> _Kind:
    """The name alone tells whether a command writes."""
    return _Kind(name_of([name]), not writes([[name]]))


def _command(client: Any, command: Command) -> _Kind:
    kind = _kind_of(command[0])
    return kind if wait_of(kind.operation, command) is None else kind._replace(waits=True)


def _queued_commands(pipeline: Any, arguments: Sequence[Any]) -> _Kind | None:
    if not (kinds := [_command(pipeline, command) for command in _private_names.redis_queued_commands(pipeline)]):
        return None
    return _Kind(redis_cluster.PIPELINE, all(kind.is_read for kind in kinds), any(kind.waits for kind in kinds))


def _is_left_alone(client: Any) -> bool:
    # Seawall's own clients make some calls outside an attempt, and bound those themselves.
    return is_exempt() or type(client).__module__.startswith("seawall.")


def _note_effect(kind: _Kind) -> None:
    """What BLPOP takes is gone from its list, so the request must be free to finish its work on it."""
    if not kind.is_read:
        _work.note_write()


def _call(client: Any, operation: str, is_read: bool, arguments: Sequence[Any]) -> HostCall:
    pool = client.connection_pool
    if (host := getattr(pool, _HOST, None)) is None:
        settings = _settings_of(pool)
        name = getattr(pool, "service_name", None) or settings.get("path")
        host = name or hosts.name_of(settings.get("host", "localhost"), settings.get("port", 6379))
        setattr(pool, _HOST, host)
    return new_call(_RedisCall, host, operation, as_redis_error, is_read=is_read)


def _unwatch_call(call_for: CallFor, transaction: Any) -> HostCall | None:
    if _is_left_alone(transaction):
        return None
    call = call_for(transaction, "UNWATCH", True, ["UNWATCH"])
    if call.idle_timeout is not None and _socket_timeout_of(transaction):
        call.leave_waiting_to_client()
    return call


def _socket_timeout_of(client: Any) -> Any:
    pool = getattr(client, "connection_pool", None) or _private_names.redis_cluster_client(client).nodes_manager
    return _settings_of(pool).get("socket_timeout")


def _settings_of(pool: Any) -> dict[str, Any]:
    return getattr(pool, "connection_kwargs", {})
