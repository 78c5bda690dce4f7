"""The two retry loops, one blocking and one async. They only wait and call: the attempt and the call decide."""

# The annotations of the inner functions would otherwise be worked out again for every call.
from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar

from seawall._calls.adapter import CallAdapter
from seawall._calls.admission import admit
from seawall._calls.attempt import Attempt
from seawall._calls.call import Call
from seawall._calls.hedging import hedged
from seawall._calls.observing import ObservedAttempt, admit_observed

P = ParamSpec("P")
R = TypeVar("R")

# By `observe_only`: the kind of attempt to make, and its way in.
_MODES = {False: (Attempt, admit), True: (ObservedAttempt, admit_observed)}


def execute_sync(adapter: CallAdapter, function: Callable[P, R]) -> Callable[P, R]:
    """`function` is one attempt. Nothing interrupts it, so it must end by `time_left()`."""
    new_attempt, pauses_before = _MODES[adapter.dependency._state.settings.observe_only]

    def protected(*args: P.args, **kwargs: P.kwargs) -> R:
        call: Call | None = None
        run: Callable[..., R] = function
        while True:
            attempt = new_attempt(adapter, call)
            try:
                try:
                    if not attempt.start_quickly():
                        for pause in pauses_before(attempt, partial(adapter.cost, args, kwargs), False):
                            pause.block()
                        run = attempt.intercepted(function, is_async=False)
                    result = run(*args, **kwargs) if kwargs else run(*args)
                except Exception as error:
                    attempt.raised(error)
                else:
                    if attempt.returned(result):
                        return result
                call = attempt.call
                for pause in call.pauses_before_retry(is_async=False):
                    pause.block()
            except BaseException:
                attempt.abandon()
                raise
            if call.is_over:
                return call.conclude()  # type: ignore[no-any-return]

    return protected


def execute_async(adapter: CallAdapter, function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    """`function` is one attempt, and is cancelled when its time is up."""
    new_attempt, pauses_before = _MODES[adapter.dependency._state.settings.observe_only]
    if adapter.can_hedge and adapter.dependency.settings.hedge and new_attempt is Attempt:
        function = hedged(function)

    async def protected(*args: P.args, **kwargs: P.kwargs) -> R:
        call: Call | None = None
        run: Callable[..., Awaitable[R]] = function
        while True:
            attempt, armed = new_attempt(adapter, call), False
            try:
                try:
                    if not attempt.start_quickly():
                        for pause in pauses_before(attempt, partial(adapter.cost, args, kwargs), True):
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
                call = attempt.call
                for pause in call.pauses_before_retry(is_async=True):
                    await pause.wait()
            except BaseException:
                attempt.abandon()
                raise
            if call.is_over:
                return call.conclude()  # type: ignore[no-any-return]

    return protected
