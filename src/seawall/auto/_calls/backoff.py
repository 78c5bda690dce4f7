"""Keeps an SDK's own retries within the time of its first try.

A sleep that does not fit is skipped, and the retries after it are refused without being sent. The SDK then runs out of
tries at once, and raises its usual error. After a write that was cut, no sleep fits.
"""

import inspect
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any

from seawall._calls.classify.verdicts import UNAVAILABLE
from seawall._calls.deadlines import NEVER, time_left, time_to_deadline
from seawall._calls.errors import DeadlineExceeded
from seawall._util import clock
from seawall.auto import _patching, _private_names, _work
from seawall.auto._calls.call import HostCall, latest
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

# A loop that retries for ever would spin once its sleeps are skipped.
_MOST_SKIPPED_SLEEPS = 50


def patch(module: ModuleType, *, is_inside_call: bool = False) -> None:
    """Patch the sleeps of the module that holds an SDK's retry loop, and those of no other code.

    A loop `is_inside_call` if one of our calls covers all its tries. Otherwise each try is a call.
    """
    shorten = partial(_seconds_to_sleep, is_inside_call=is_inside_call)
    for name, value in _private_names.sleepers_of(module).items():
        if inspect.iscoroutinefunction(value):
            _patching.replace(module, name, _async_sleep(value, shorten))
        elif name == "sleep":
            _patching.replace(module, name, _sleep(shorten))
        else:
            sleep = _sleep(shorten) if name == "time" else _async_sleep(value.sleep, shorten)
            _patching.replace(module, name, _WithOwnSleep(value, sleep))


def patch_stripe(module: ModuleType) -> None:
    patch(module)
    for client in (getattr(module, name, None) for name in ("HTTPXClient", "AIOHTTPClient")):
        if client is not None:
            _patching.wrap(client, "sleep_async", _async_sleep_method)


def patch_tenacity(module: ModuleType) -> None:
    """These retries are the service's own. After a write they may be what completes it, and are left alone."""

    def sleep(seconds: float) -> None:
        time.sleep(seconds if time_to_deadline() is None else _seconds_to_sleep(seconds))

    for name in _private_names.sleepers_of(module).keys() & {"time"}:
        _patching.replace(module, name, _WithOwnSleep(time, sleep))


class _WithOwnSleep:
    """Stands for the module `time` or `anyio` in one other module."""

    def __init__(self, module: ModuleType, sleep: Function) -> None:
        self._module, self.sleep = module, sleep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _sleep(shorten: Callable[[float], float]) -> Function:
    return lambda seconds: time.sleep(shorten(seconds))


def _async_sleep(sleep: Callable[[float], Awaitable[None]], shorten: Callable[[float], float]) -> Function:
    return lambda seconds: sleep(shorten(seconds))


def _async_sleep_method(original: Function) -> Function:
    return lambda client, seconds: original(client, _seconds_to_sleep(seconds))


def _seconds_to_sleep(seconds: float, *, is_inside_call: bool = False) -> float:
    call = latest.get()
    if call is None or call.work is not _work.under_way() or not (call.is_cut_write or _has_failed_under_limit(call)):
        return seconds
    if call.attempt is None and (is_inside_call or is_exempt()):
        return seconds  # this retry is of a later call, which was left alone
    call.will_be_retried = call.attempt is None
    if clock.now() + seconds < call.retries_end_at:
        return seconds
    call.retries_end_at, call.is_late = -math.inf, True
    call.skipped_sleeps += 1
    if call.skipped_sleeps > _MOST_SKIPPED_SLEEPS:
        error = DeadlineExceeded(f"{call.host}: there is no time for another try", dependency=call.dependency.name)
        raise error if call.attempt is None else call.client_error(error)
    return 0.0


def _has_failed_under_limit(call: HostCall) -> bool:
    if call.retries_end_at == NEVER or (call.attempt is None and time_left() is None):
        return False
    return call.verdict is None or call.verdict.outcome in UNAVAILABLE
