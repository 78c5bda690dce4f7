"""The two retry loops. They only wait and call: every decision is the attempt's or the call's."""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from seawall._calls.adapter import CallAdapter
from seawall._calls.admission import admission
from seawall._calls.attempt import attempt_at
from seawall._calls.call import Call

P = ParamSpec("P")
R = TypeVar("R")


def execute_sync(adapter: CallAdapter, function: Callable[P, R]) -> Callable[P, R]:
    """`function` is one attempt. Nothing interrupts it, so it must end by `time_left()`."""

    def protected(*args: P.args, **kwargs: P.kwargs) -> R:
        call: Call | None = None
        run: Callable[..., R] = function
        while True:
            if call is not None and call.is_over:
                return call.conclude()  # type: ignore[no-any-return]
            attempt = attempt_at(adapter, call)
            try:
                try:
                    if not attempt.start():
                        if (pauses := admission(attempt, call := attempt.call)) is None:
                            continue
                        for pause in pauses:
                            pause.block()
                        run = attempt.intercepted(function, is_async=False)
                    result = run(*args, **kwargs) if kwargs else run(*args)
                except Exception as error:
                    attempt.raised(error)
                else:
                    if attempt.returned(result):
                        return result
                for pause in (call := attempt.call).pauses_before_retry():
                    pause.block()
            except BaseException:
                attempt.abandon()
                raise

    return protected


def execute_async(adapter: CallAdapter, function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    """`function` is one attempt, and is cancelled when its time is up."""

    async def protected(*args: P.args, **kwargs: P.kwargs) -> R:
        call: Call | None = None
        run: Callable[..., Awaitable[R]] = function
        while True:
            if call is not None and call.is_over:
                return call.conclude()  # type: ignore[no-any-return]
            attempt, armed = attempt_at(adapter, call), False
            try:
                try:
                    if not attempt.start():
                        if (pauses := admission(attempt, call := attempt.call)) is None:
                            continue
                        for pause in pauses:
                            await pause.wait()
                        run = attempt.intercepted(function, is_async=True)
                    attempt.arm()
                    armed = True
                    try:
                        result = await (run(*args, **kwargs) if kwargs else run(*args))
                    finally:
                        attempt.disarm()
                except (Exception, CancelledError) as error:
                    if armed and attempt.expired and not attempt.cancelled_by_others:
                        attempt.interrupted(error)
                    elif isinstance(error, Exception) and not (armed and attempt.is_cancellation_in_disguise(error)):
                        attempt.raised(error)
                    else:
                        raise
                else:
                    if attempt.returned(result):
                        return result
                for pause in (call := attempt.call).pauses_before_retry():
                    await pause.wait()
            except BaseException:
                attempt.abandon()
                raise

    return protected
