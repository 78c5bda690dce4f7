"""`Dependency`: one thing that the service calls, and all the protection that goes with it."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, TypeVarTuple, cast, overload

from seawall._calls.adapter import CostSetting, FunctionAdapter
from seawall._calls.classify.classifier import Classifier, Classify, Transient
from seawall._calls.executor import execute_async, execute_sync
from seawall._calls.fallback import Fallback, fall_back_async, fall_back_sync
from seawall._calls.observing import ObservedFunctionAdapter
from seawall._calls.offload import on_thread, on_thread_async
from seawall._calls.per_process import PerProcess
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._calls.settings import Settings
from seawall._calls.state import DependencyState
from seawall._calls.stats import Stats
from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.rate_limit.rates import RateLimit
from seawall._policies.retry import Retry
from seawall._util import validation
from seawall._util.forks import after_fork
from seawall._util.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")
Args = TypeVarTuple("Args")

_RETRY, _BREAKER, _BULKHEAD = Retry(), Breaker(), Bulkhead()

_NEEDS_THREAD = (
    "Python cannot interrupt the plain function {target}, so choose: thread=True runs it on another thread and "
    "releases the caller on time; thread=False runs it in place, and it must hand seawall.time_left() to its client"
)


class Dependency(PerProcess):
    """Give it a `timeout` for one attempt. Retry, budget, breaker and bulkhead are on; `None` switches one off.

    With `hedge`, a slow async attempt that is idempotent gets a second one beside it.
    With `observe_only`, it changes nothing and counts what it would have done.
    It may be used at once from threads and event loops, and after a fork. Its limits are per process.
    """

    _has_own_timeout = True

    def __init__(
        self,
        name: str,
        *,
        timeout: validation.Duration,
        total_timeout: validation.Duration | Literal["auto"] | None = "auto",
        retry: Retry | None = _RETRY,
        breaker: Breaker | None = _BREAKER,
        bulkhead: Bulkhead | None = _BULKHEAD,
        rate_limit: RateLimit | str | Sequence[RateLimit | str] | RateLimiter | None = None,
        transient: Iterable[Transient] | Transient = (),
        classify: Classify | None = None,
        observe_only: bool = False,
        hedge: bool = False,
    ) -> None:
        arguments: dict[str, Any] = {
            "timeout": timeout,
            "total_timeout": total_timeout,
            "retry": retry,
            "breaker": breaker,
            "bulkhead": bulkhead,
            "observe_only": observe_only,
            "hedge": hedge,
        }
        # The code's own settings are checked even where others override them, as those may be taken away.
        self._settings_in_code = Settings(name, **arguments)
        arguments |= {"rate_limit": _limiter(rate_limit), "transient": Classifier(name, transient, classify).transient}
        in_code = arguments | {"name": name, "classify": classify, "rate_limit": rate_limit}
        # For each setting that a file or a variable overrides, which one.
        self._sources = _configure(name, arguments)
        self._limiter = _limiter(arguments.pop("rate_limit"))
        self._classifier = Classifier(name, arguments.pop("transient"), classify)
        self._settings = Settings(name, **arguments)
        self.reset()
        self._remember_arguments(**in_code)
        _all.add(self)

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def timeout(self) -> float:
        return self._settings.timeout

    @property
    def total_timeout(self) -> float:
        return self._settings.total_timeout

    def __repr__(self) -> str:
        return f"Dependency({self.name!r}, timeout={self.timeout})"

    def stats(self) -> Stats:
        return self._state.stats()

    def reset(self) -> None:
        """Start afresh, as in a new process. Calls under way end against the state that they began with."""
        self._state = DependencyState(self._settings, self._limiter)

    def protect(
        self, *, idempotent: bool, thread: bool | None = None, fallback: Fallback | None = None, cost: CostSetting = 1
    ) -> Callable[[F], F]:
        """Decorate a function that calls the dependency. Only an `idempotent` one is retried.

        A plain `def` needs `thread=`: True to run on the dependency's threads, False to run in place.
        `cost` is what each attempt takes from the rate limit: a number, or a function of the same arguments.
        """

        def decorate(function: F) -> F:
            is_async = _is_async(function)
            if is_async and thread is not None:
                raise TypeError(f"thread= is for plain functions, and {_target(function)} is async")
            protected = self._wrap(function, is_async, idempotent, thread, fallback, cost)
            return cast(F, functools.wraps(function)(protected))

        return decorate

    def call(
        self,
        function: Callable[[*Args], R],
        /,
        *args: *Args,
        idempotent: bool,
        thread: bool,
        fallback: Fallback | None = None,
        **kwargs: Any,
    ) -> R:
        """Call a plain function that you cannot decorate. Other arguments are passed on to it."""
        if _is_async(function):
            raise TypeError(f"{_target(function)} is async: use `await {self.name}.acall(...)`")
        _refuse_if_never_stale(function, fallback)
        return cast(R, self._wrap(function, False, idempotent, thread, fallback)(*args, **kwargs))

    @overload
    async def acall(
        self,
        function: Callable[[*Args], Awaitable[R]],
        /,
        *args: *Args,
        idempotent: bool,
        thread: None = None,
        fallback: Fallback | None = None,
        **kwargs: Any,
    ) -> R: ...

    @overload
    async def acall(
        self,
        function: Callable[[*Args], R],
        /,
        *args: *Args,
        idempotent: bool,
        thread: Literal[True],
        fallback: Fallback | None = None,
        **kwargs: Any,
    ) -> R: ...

    async def acall(  # type: ignore[misc]
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        idempotent: bool,
        thread: bool | None = None,
        fallback: Fallback | None = None,
        **kwargs: Any,
    ) -> Any:
        """Await an async function that you cannot decorate, or with `thread=True` a plain one."""
        if thread is False or (thread and _is_async(function)):
            raise TypeError("acall takes thread=True for a plain function, and no thread= for an async one")
        _refuse_if_never_stale(function, fallback)
        return await self._wrap(function, True, idempotent, thread, fallback)(*args, **kwargs)

    def _wrap(
        self,
        function: Callable[..., Any],
        is_async: bool,
        idempotent: bool,
        thread: bool | None,
        fallback: Fallback | None,
        cost: CostSetting = 1,
    ) -> Callable[..., Any]:
        target = _target(function)
        _refuse_if_unfit(function, target)
        if thread is not None:
            validation.flag("thread", thread)
        elif not is_async:
            raise TypeError(_NEEDS_THREAD.format(target=target))
        validation.flag("idempotent", idempotent)
        adapter_type = ObservedFunctionAdapter if self.settings.observe_only else FunctionAdapter
        adapter = adapter_type(
            self, target=target, endpoint=_endpoint(function), idempotent=idempotent, thread=thread, cost=cost
        )
        executed: Callable[..., Any]
        if is_async:
            executed = execute_async(adapter, on_thread_async(function) if thread else function)
        else:
            executed = execute_sync(adapter, on_thread(function) if thread else function)
        if fallback is None:
            return executed
        if not isinstance(fallback, Fallback):
            raise TypeError(f"fallback must be seawall.Fallback(...), not {fallback!r}")
        fallback._check_fits(idempotent=idempotent, is_async=is_async)
        return (fall_back_async if is_async else fall_back_sync)(fallback, adapter, function, executed)


def _limiter(rate_limit: Any) -> RateLimiter | None:
    if rate_limit is None:
        return None
    return rate_limit if isinstance(rate_limit, RateLimiter) else RateLimiter(rate_limit)


def outside_settings() -> tuple[str, tuple[tuple[str, str], ...]]:
    """The path of the settings file, and the variables that hold settings."""
    names = (name for name in os.environ if name.upper().startswith("SEAWALL_"))
    return os.environ.get("SEAWALL_CONFIG", "").strip(), tuple((name, os.environ[name]) for name in names)


def _configure(name: str, arguments: dict[str, Any]) -> dict[str, str]:
    path, variables = outside_settings()
    if not path and not variables:
        return {}
    from seawall._calls import config  # late, since most programs never need its TOML parser

    return config.configure(name, arguments, path, variables)


def _without_partials(function: object) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _endpoint(function: object) -> str:
    """Tells apart functions that share a name, as lambdas do. It is the same each time that one is defined."""
    function = _without_partials(function)
    line = getattr(getattr(function, "__code__", None), "co_firstlineno", "")
    return f"{getattr(function, '__module__', '')}:{line}:{_target(function)}"


def _target(function: object) -> str:
    function = _without_partials(function)
    name = getattr(function, "__qualname__", None)
    return name.rpartition("<locals>.")[2] if isinstance(name, str) else type(function).__qualname__


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _refuse_if_never_stale(function: object, fallback: Fallback | None) -> None:
    made_for_this_call = isinstance(function, functools.partial) or _target(function) == "<lambda>"
    if made_for_this_call and getattr(fallback, "stale_for", None) is not None:
        raise TypeError(
            "stale results are kept for each function, and a lambda or partial is a new one each time: "
            "pass the function itself and its arguments, or use protect"
        )


def _refuse_if_unfit(function: Callable[..., Any], target: str) -> None:
    if isinstance(function, staticmethod | classmethod):
        raise TypeError(f"put @{type(function).__name__} above protect, not below it")
    if not callable(function):
        raise TypeError(f"a function is needed, not a {target}: pass the function and its arguments, uncalled")
    original = inspect.unwrap(function)
    if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in (function, original)):
        raise TypeError(
            f"{target} is a generator: its body runs after the call has returned, where nothing can time or retry it. "
            "Protect the call that fetches each item, or use a client's stream()"
        )


_all: Registry[Dependency] = Registry()


def dependencies() -> list[Dependency]:
    """Every dependency alive in this process, oldest first."""
    return _all.living()


def reset_all() -> None:
    for dependency in dependencies():
        dependency.reset()


# A child has none of its parent's threads, so their slots, locks and probes would never be given back.
after_fork(reset_all)
