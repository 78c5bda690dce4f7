"""Bounds the UNWATCH with which redis-py cleans up a transaction that did not reach EXEC. `redis.py` applies this.

A pipeline's `reset` sends it straight to the connection, so a server that hangs would hold the request for ever. Here
it is a call like any other. If that fails, or a timeout came first, the connection is closed, which unwatches as well.
"""

import sys
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import redis.asyncio.client
import redis.client

from seawall._calls.deadlines import has_time_limit
from seawall._calls.errors import SeawallError
from seawall.auto import _patching, _settings, _work
from seawall.auto._calls.call import HostCall
from seawall.auto._patching import Function

# Makes the call for a pipeline's UNWATCH, or None if that pipeline is to be left alone.
CallFor = Callable[[Any], HostCall | None]

_CUT_OR_REFUSED = (redis.TimeoutError, SeawallError)


def patch(call_for: CallFor) -> None:
    if not _settings.current.observe_only:
        _patching.wrap(redis.client.Pipeline, "reset", partial(_bounded, call_for))
        _patching.wrap(redis.client.Pipeline, "__del__", _closing_first)
        _patching.wrap(redis.asyncio.client.Pipeline, "reset", partial(_bounded_async, call_for))


def _bounded(call_for: CallFor, original: Function) -> Function:
    def reset(pipeline: Any) -> Any:
        if _needs_bounded_unwatch(pipeline) and not _follows_timeout():
            if (call := call_for(pipeline)) is None:
                return original(pipeline)
            with suppress(*_CUT_OR_REFUSED):
                return call.run(original, (pipeline,), {})
        if (connection := _give_up_watch(pipeline)) is not None:
            connection.disconnect()
        return original(pipeline)

    return reset


def _bounded_async(call_for: CallFor, original: Function) -> Function:
    async def reset(pipeline: Any) -> Any:
        if _needs_bounded_unwatch(pipeline) and not _follows_timeout():
            if (call := call_for(pipeline)) is None:
                return await original(pipeline)
            with suppress(*_CUT_OR_REFUSED):
                return await call.arun(original, (pipeline,), {})
        if (connection := _give_up_watch(pipeline)) is not None:
            await connection.disconnect(nowait=True)
        return await original(pipeline)

    return reset


def _closing_first(original: Function) -> Function:
    """The garbage collector can run in the middle of another call, so a finalizer must not make one."""

    def finalize(pipeline: Any) -> None:
        if (connection := _give_up_watch(pipeline)) is not None:
            connection.disconnect()
        original(pipeline)

    return finalize


def _needs_bounded_unwatch(pipeline: Any) -> bool:
    # A finalizer also gets a pipeline whose constructor failed.
    if not getattr(pipeline, "watching", False) or pipeline.connection is None:
        return False
    return has_time_limit() or _work.under_way() is not None


def _follows_timeout() -> bool:
    """After a cut, an UNWATCH would wait for the same server again. Older versions even reconnect to send it."""
    return isinstance(sys.exception(), (*_CUT_OR_REFUSED, CancelledError))


def _give_up_watch(pipeline: Any) -> Any:
    """The connection that the caller must close in place of an UNWATCH, or None."""
    if not _needs_bounded_unwatch(pipeline):
        return None
    pipeline.watching = False
    return pipeline.connection
