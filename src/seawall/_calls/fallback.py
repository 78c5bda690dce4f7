"""`Fallback`: what to answer when a call has failed, and the wrappers that apply it around an executor.

A fallback can save a page during an outage. It must never hide a bug, pass for a fresh answer, or fake a write.
"""

import copy
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from seawall._calls import serving, trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.call_events import FellBack
from seawall._calls.cancel_scope import cancellations, is_cancellation_in_disguise
from seawall._calls.classify.retry_info import outcome_unknown, retry_info_of
from seawall._calls.classify.verdicts import UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER, ExtensibleScope, most_time_left, time_to_deadline, within
from seawall._calls.waiting import FallbackReady
from seawall._policies.stale import StaleResults
from seawall._util import clock, events, validation
from seawall._util.text import describe_error


class _Unset:
    def __repr__(self) -> str:
        return "unset"

    def __reduce__(self) -> str:
        return "_UNSET"  # a copy of it would pass for a default, and be given as an answer


_UNSET: Any = _Unset()
_MOST_STALE_STORES = 1000
# This share of the time until the deadline is kept for a fallback function, up to the dependency's timeout.
_SHARE_FOR_THE_FALLBACK = 1 / 3


@dataclass(frozen=True, init=False, eq=False)
class Fallback:
    """What to answer when the dependency fails: a result up to `stale_for` old, then `default` or `call`.

    `key` and `call` get the protected function's arguments. For a write, `call` runs only if the write certainly did
    not happen, unless `even_if_unknown` says that it is safe beside one that did.
    """

    stale_for: float | None
    key: Callable[..., Hashable] | None
    default: Any
    call: Callable[..., Any] | None
    max_entries: int
    even_if_unknown: bool

    # A default may be anything, so it cannot be compared or hashed.

    def __init__(
        self,
        *,
        stale_for: validation.Duration | None = None,
        key: Callable[..., Hashable] | None = None,
        default: Any = _UNSET,
        call: Callable[..., Any] | None = None,
        max_entries: int = 1000,
        even_if_unknown: bool = False,
    ) -> None:
        if stale_for is not None:
            stale_for = validation.seconds("Fallback stale_for", stale_for)
        if (stale_for is None) != (key is None):
            raise ValueError("Fallback stale_for= and key= go together: the key keeps one user's result from another")
        if default is not _UNSET and call is not None:
            raise ValueError("Fallback takes default= or call=, not both")
        if stale_for is None and default is _UNSET and call is None:
            raise ValueError("Fallback needs stale_for=, default= or call=")
        for name, function in (("key", key), ("call", call)):
            if function is not None and not callable(function):
                raise TypeError(f"Fallback {name} must be a function, not {function!r}")
        validation.set_fields(
            self,
            stale_for=stale_for,
            key=key,
            default=default if default is _UNSET else copy.deepcopy(default),
            call=call,
            max_entries=validation.count("Fallback max_entries", max_entries),
            even_if_unknown=validation.flag("Fallback even_if_unknown", even_if_unknown),
        )

    def _check_fits(self, *, idempotent: bool, is_async: bool) -> None:
        if not idempotent and (self.stale_for is not None or self.default is not _UNSET):
            raise ValueError("a stale or default value would report a write that did not happen: use Fallback(call=)")
        if not is_async and inspect.iscoroutinefunction(self.call):
            raise TypeError("a plain function cannot fall back to an async one")


class _FallbackCall:
    """The fallback's part in one call."""

    def __init__(
        self, fallback: Fallback, adapter: CallAdapter, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._fallback, self._adapter, self._args, self._kwargs = fallback, adapter, args, kwargs
        self._state = adapter.dependency._state
        self._stale: StaleResults | None = None
        if fallback.key is not None and fallback.stale_for is not None:
            self._key = function, fallback.key(*args, **kwargs)
            hash(self._key)  # a bad key fails now, and not after the call has had its effect
            # By the key's code and not by this object, which `call(..., fallback=Fallback(...))` makes anew each time.
            place = getattr(fallback.key, "__code__", type(fallback.key)), fallback.stale_for, fallback.max_entries
            with self._state.lock:
                stores = self._state.stale_results
                if place not in stores:
                    if len(stores) >= _MOST_STALE_STORES:
                        del stores[next(iter(stores))]
                    stores[place] = StaleResults(fallback.stale_for, fallback.max_entries)
                self._stale = stores[place]
            self._began = clock.now()

    def conditions(self) -> ExitStack:
        """With an answer at hand, the call does not wait for recovery, and it leaves time for a fallback function."""
        fallback, conditions = self._fallback, ExitStack()
        if self._has_answer():
            conditions.enter_context(FallbackReady())
        if fallback.call is not None and self._may_cut_short() and (left := time_to_deadline()) is not None:
            scope = ExtensibleScope(self._end_for(left), self._end_for(most_time_left()))
            conditions.enter_context(within(scope))
            if (request := serving.current.get()) is not None:
                request.call_began(scope, is_write=False)
                conditions.callback(request.call_ended, scope, is_write=False, had_effect=False)
        return conditions

    def _end_for(self, left: float | None) -> float:
        """When the call must end, to leave the fallback its part of the time that is left."""
        if left is None:
            return NEVER
        return clock.now() + left - min(_SHARE_FOR_THE_FALLBACK * left, self._state.settings.timeout)

    def answer_for(self, end: Any, *, raised: bool, fresh: bool) -> Callable[[], Any] | None:
        """Take the call's last result or error, and say how to answer in its place, if at all."""
        fallback, adapter = self._fallback, self._adapter
        verdict = adapter.judge_error(end) if raised else adapter.judge_result(end)
        if verdict.outcome not in UNAVAILABLE:
            if verdict.outcome is not Outcome.SUCCESS:
                self._forget()  # after a 403 or a 404, an outage must not bring the old answer back
            elif fresh:
                self._remember(end)
            return None
        if (stale := self._stale_result()) is not None:
            source, answer = "stale", partial(copy.deepcopy, stale[0])
        elif fallback.default is not _UNSET:
            source, answer = "default", partial(copy.deepcopy, fallback.default)
        elif fallback.call is None:
            return None
        elif fallback.even_if_unknown or not self._may_have_written(end):
            source, answer = "call", partial(fallback.call, *self._args, **self._kwargs)
        else:
            if raised:
                self._explain_no_fallback(end)
            return None
        return answer if self._fall_back(source, end if raised else None, verdict) else None

    def _has_answer(self) -> bool:
        fallback = self._fallback
        return fallback.call is not None or fallback.default is not _UNSET or self._stale_result() is not None

    def _may_cut_short(self) -> bool:
        """A write that is cut short may have happened, and then its fallback could not run."""
        return self._adapter.idempotent or self._fallback.even_if_unknown

    def _explain_no_fallback(self, error: Exception) -> None:
        error.add_note(f"{self._adapter.dependency.name}: no fallback, since the write may have happened")

    def _fall_back(self, source: str, error: Exception | None, verdict: Verdict) -> bool:
        """Report the fallback, and return whether the caller is to get its answer."""
        name = self._adapter.dependency.name
        with self._state.lock:
            self._state.fallbacks += 1
        trail.mark_degraded(name)
        events.emit(FellBack(name, self._adapter.target, source, error, verdict.status))
        return True

    def _stale_result(self) -> tuple[Any] | None:
        if self._stale is None:
            return None
        with self._state.lock:
            return self._stale.get(self._key, clock.now())

    def _may_have_written(self, end: object) -> bool:
        """An idempotency key makes a charge safe to repeat at its own provider, but not at a second one."""
        info = retry_info_of(end)
        is_write = not self._adapter.idempotent or (info is not None and info.sent_keyed_write)
        return is_write and outcome_unknown(end)

    def _remember(self, result: object) -> None:
        if self._stale is None:
            return
        try:
            kept = copy.deepcopy(result)
        except Exception as error:
            name = self._adapter.dependency.name
            message = f"{name}: a result of {self._adapter.target} cannot be copied to keep: {describe_error(error)}"
            events.log(logging.ERROR, ("stale", name), message)
            self._forget()
            return
        with self._state.lock:
            self._stale.put(self._key, (kept,), self._began, clock.now())

    def _forget(self) -> None:
        if self._stale is not None:
            with self._state.lock:
                self._stale.put(self._key, None, clock.now(), clock.now())


class _ObservedFallbackCall(_FallbackCall):
    """In observe-only mode, the fallback is counted, and the caller gets the call's own result or error."""

    def _has_answer(self) -> bool:
        return False

    def _may_cut_short(self) -> bool:
        return False

    def _explain_no_fallback(self, error: Exception) -> None:
        pass

    def _fall_back(self, source: str, error: Exception | None, verdict: Verdict) -> bool:
        self._state.would("fall_back", source)
        return False


def _call_type(adapter: CallAdapter) -> type[_FallbackCall]:
    return _ObservedFallbackCall if adapter.dependency.settings.observe_only else _FallbackCall


class _InnerTrail(trail.Trail):
    """Shows whether a result was built on stand-ins or on a failed answer, and so must not be kept as fresh."""

    __slots__ = ()

    @property
    def is_clean(self) -> bool:
        return not (self.degraded or self.retries_exhausted)

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        for name in self.degraded:
            trail.mark_degraded(name)


def fall_back_sync(
    fallback: Fallback, adapter: CallAdapter, function: object, executed: Callable[..., Any]
) -> Callable[..., Any]:
    def protected(*args: Any, **kwargs: Any) -> Any:
        fallback_call = _call_type(adapter)(fallback, adapter, function, args, kwargs)
        try:
            with _InnerTrail() as inner, fallback_call.conditions():
                result = executed(*args, **kwargs)
        except Exception as error:
            if answer := fallback_call.answer_for(error, raised=True, fresh=False):
                return answer()
            raise
        answer = fallback_call.answer_for(result, raised=False, fresh=inner.is_clean)
        return answer() if answer else result

    return protected


def fall_back_async(
    fallback: Fallback, adapter: CallAdapter, function: object, executed: Callable[..., Awaitable[Any]]
) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def awaited(value: Any) -> Any:
        return await value if inspect.isawaitable(value) else value

    async def protected(*args: Any, **kwargs: Any) -> Any:
        fallback_call = _call_type(adapter)(fallback, adapter, function, args, kwargs)
        cancellations_before = cancellations()
        try:
            with _InnerTrail() as inner, fallback_call.conditions():
                result = await executed(*args, **kwargs)
        except Exception as error:
            if is_cancellation_in_disguise(error, cancellations_before):
                raise
            if answer := fallback_call.answer_for(error, raised=True, fresh=False):
                return await awaited(answer())
            raise
        answer = fallback_call.answer_for(result, raised=False, fresh=inner.is_clean)
        return await awaited(answer()) if answer else result

    return protected
