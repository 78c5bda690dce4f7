"""Bounds the UNWATCH with which redis-py cleans up a transaction that did not reach EXEC. `redis.py` applies this.

A transaction's `reset` sends it straight to the connection, so a server that hangs would hold the request for ever.
Here it is a call like any other. If that fails, or a timeout came first, the connection is closed, which unwatches too.
"""

import sys
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from seawall._calls.deadlines import has_time_limit
from seawall._calls.errors import SeawallError
from seawall.auto import _private_names, _work
from seawall.auto._calls.call import HostCall
from seawall.auto._patching import Function

# Makes the call for a transaction's UNWATCH, or None if that transaction is to be left alone.
CallFor = Callable[[Any], HostCall | None]

_CUT_OR_REFUSED = (redis.TimeoutError, SeawallError)


def bounded_reset(call_for: CallFor, original: Function) -> Function:
    def reset(transaction: Any) -> Any:
        if _would_unwatch(transaction) and not _follows_timeout():
            if (call := call_for(transaction)) is None:
                return original(transaction)
            with suppress(*_CUT_OR_REFUSED):
                return call.run(original, (transaction,), {})
        if _would_unwatch(transaction):
            _private_names.redis_forget_watch(transaction).disconnect()
        return original(transaction)

    return reset


def bounded_async_reset(call_for: CallFor, original: Function) -> Function:
    async def reset(transaction: Any) -> Any:
        if _would_unwatch(transaction) and not _follows_timeout():
            if (call := call_for(transaction)) is None:
                return await original(transaction)
            with suppress(*_CUT_OR_REFUSED):
                return await call.arun(original, (transaction,), {})
        if _would_unwatch(transaction):
            await _private_names.redis_forget_watch(transaction).disconnect(nowait=True)
        return await original(transaction)

    return reset


def closing_finalizer(original: Function) -> Function:
    """The garbage collector can run in the middle of another call, so a pipeline's finalizer must not make one."""

    def finalize(pipeline: Any) -> None:
        if _would_unwatch(transaction := _private_names.redis_transaction_of(pipeline)):
            _private_names.redis_forget_watch(transaction).disconnect()
        original(pipeline)

    return finalize


def _would_unwatch(transaction: Any) -> bool:
    """Whether `reset` would send an UNWATCH that needs a limit. In background work, it needs none."""
    return _private_names.redis_is_watching(transaction) and (has_time_limit() or _work.under_way() is not None)


def _follows_timeout() -> bool:
    """After a cut, an UNWATCH would wait for the same server again. Older versions even reconnect to send it."""
    return isinstance(sys.exception(), (*_CUT_OR_REFUSED, CancelledError))
