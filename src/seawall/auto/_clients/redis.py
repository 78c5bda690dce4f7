"""redis-py's commands and pipelines, blocking and async. Commands that wait, such as BLPOP, are left alone."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import redis.asyncio.retry
import redis.retry

from seawall._calls.errors import SeawallError
from seawall.auto import _patching
from seawall.auto._calls import backoff, hosts
from seawall.auto._calls.call import HostCall
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function
from seawall.redis._client.commands import Command, name_of, wait_of, writes
from seawall.redis._client.errors import as_redis_error

_HOST = "_seawall_host"


def patch(module: ModuleType) -> None:
    backoff.patch(redis.retry)
    backoff.patch(redis.asyncio.retry)
    for client, protected in ((redis.client, _protected), (redis.asyncio.client, _protected_async)):
        _patching.wrap(client.Redis, "execute_command", partial(protected, _call_for_command))
        _patching.wrap(client.Pipeline, "immediate_execute_command", partial(protected, _call_for_command))
        _patching.wrap(client.Pipeline, "execute", partial(protected, _call_for_pipeline))


class _Call(HostCall):
    retries_inside = True


def _protected(call_for: Function, original: Function) -> Function:
    def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        call = None if is_exempt() else call_for(client, arguments)
        if call is None:
            return original(client, *arguments, **keywords)
        try:
            return call.run(original, client, *arguments, **keywords)
        except SeawallError:
            if call_for is _call_for_pipeline:
                # redis-py empties a pipeline that fails. The commands of a refused one must not go out with the next.
                client.reset()
            raise

    return execute


def _protected_async(call_for: Function, original: Function) -> Function:
    async def execute(client: Any, *arguments: Any, **keywords: Any) -> Any:
        call = None if is_exempt() else call_for(client, arguments)
        if call is None:
            return await original(client, *arguments, **keywords)
        try:
            return await call.arun(original, client, *arguments, **keywords)
        except SeawallError:
            if call_for is _call_for_pipeline:
                await client.reset()
            raise

    return execute


def _call_for_command(client: Any, command: Command) -> HostCall | None:
    name = name_of(command)
    if wait_of(name, command) is not None:
        return None
    return _call(client, name, [command])


def _call_for_pipeline(pipeline: Any, arguments: Sequence[Any]) -> HostCall | None:
    commands = [command for command, _ in pipeline.command_stack]
    if not commands or any(wait_of(name_of(command), command) for command in commands):
        return None
    return _call(pipeline, "pipeline", commands)


def _call(client: Any, operation: str, commands: Sequence[Command]) -> HostCall | None:
    pool = client.connection_pool
    # Seawall's own clients make some calls outside an attempt, and bound those themselves.
    if type(client).__module__.startswith("seawall."):
        return None
    if (host := getattr(pool, _HOST, None)) is None:
        settings = getattr(pool, "connection_kwargs", {})
        name = getattr(pool, "service_name", None) or settings.get("path")
        host = name or hosts.name_of(settings.get("host", "localhost"), settings.get("port", 6379))
        setattr(pool, _HOST, host)
    return _Call(host, operation, "", as_redis_error, is_read=not writes(commands))
