"""redis-py's commands and pipelines, blocking and async. Commands that wait, such as BLPOP, are not bounded."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import redis.asyncio.retry
import redis.retry

from seawall._calls import serving
from seawall._calls.errors import SeawallError
from seawall.auto import _hook, _patching
from seawall.auto._calls import backoff, hosts
from seawall.auto._calls.call import HostCall
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function
from seawall.redis._client.commands import Command, name_of, wait_of, writes
from seawall.redis._client.errors import as_redis_error

_HOST = "_seawall_host"
_PIPELINE = "pipeline"


def patch(module: ModuleType) -> None:
    backoff.patch(redis.retry)
    backoff.patch(redis.asyncio.retry)
    for client, protected in ((redis.client, _protected), (redis.asyncio.client, _protected_async)):
        _patching.wrap(client.Redis, "execute_command", partial(protected, _command))
        _patching.wrap(client.Pipeline, "immediate_execute_command", partial(protected, _command))
        _patching.wrap(client.Pipeline, "execute", partial(protected, _queued_commands))
    for cluster in (module.RedisCluster, redis.asyncio.RedisCluster):
        _patching.wrap(cluster, "__init__", _reported)


def _reported(original: Function) -> Function:
    def __init__(*arguments: Any, **keywords: Any) -> None:
        _hook.note_not_covered("Redis Cluster")
        original(*arguments, **keywords)

    return __init__


class _Call(HostCall):
    retries_inside = True


def _protected(commands_of: Function, original: Function) -> Function:
    def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        operation, commands = commands_of(client, arguments)
        if not commands or _is_left_alone(client):
            return original(client, *arguments, **keywords)
        if _waits(operation, commands):
            with _noting_effect(commands):
                return original(client, *arguments, **keywords)
        try:
            return _call(client, operation, commands).run(original, client, *arguments, **keywords)
        except SeawallError:
            if commands_of is _queued_commands:
                # redis-py empties a pipeline that fails. The commands of a refused one must not go out with the next.
                client.reset()
            raise

    return execute


def _protected_async(commands_of: Function, original: Function) -> Function:
    async def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        operation, commands = commands_of(client, arguments)
        if not commands or _is_left_alone(client):
            return await original(client, *arguments, **keywords)
        if _waits(operation, commands):
            with _noting_effect(commands):
                return await original(client, *arguments, **keywords)
        try:
            return await _call(client, operation, commands).arun(original, client, *arguments, **keywords)
        except SeawallError:
            if commands_of is _queued_commands:
                await client.reset()
            raise

    return execute


def _command(client: Any, command: Command) -> tuple[str, Sequence[Command]]:
    return name_of(command), [command]


def _queued_commands(pipeline: Any, arguments: Sequence[Any]) -> tuple[str, Sequence[Command]]:
    return _PIPELINE, [command for command, _ in pipeline.command_stack]


def _is_left_alone(client: Any) -> bool:
    # Seawall's own clients make some calls outside an attempt, and bound those themselves.
    return is_exempt() or type(client).__module__.startswith("seawall.")


def _waits(operation: str, commands: Sequence[Command]) -> bool:
    if operation != _PIPELINE:
        return wait_of(operation, commands[0]) is not None
    return any(wait_of(name_of(command), command) for command in commands)


def _noting_effect(commands: Sequence[Command]) -> AbstractContextManager[None]:
    """What BLPOP takes is gone from its list, so the request must be free to finish its work on it."""
    return serving.writing() if writes(commands) else nullcontext()


def _call(client: Any, operation: str, commands: Sequence[Command]) -> HostCall:
    pool = client.connection_pool
    if (host := getattr(pool, _HOST, None)) is None:
        settings = getattr(pool, "connection_kwargs", {})
        name = getattr(pool, "service_name", None) or settings.get("path")
        host = name or hosts.name_of(settings.get("host", "localhost"), settings.get("port", 6379))
        setattr(pool, _HOST, host)
    return _Call(host, operation, "", as_redis_error, is_read=not writes(commands))
