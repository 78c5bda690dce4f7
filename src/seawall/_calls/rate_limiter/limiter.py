"""`RateLimiter`: limits for each key, decided now or waited for in turn."""

import hashlib
import math
from collections.abc import Sequence

from seawall._calls.deadlines import time_left
from seawall._calls.per_process import PerProcess
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.rate_limiter.storage import LimitStore, LocalStorage, RateLimitStorage
from seawall._calls.rate_limiter.wait_queue import Waiter, WaitQueues
from seawall._policies.rate_limit.rates import RateLimit, own_burst
from seawall._util import validation
from seawall._util.forks import after_fork
from seawall._util.registry import Registry

__all__ = ["Decision", "Key", "RateLimiter"]

Key = str | int | bytes

_LONGEST_KEY = 64
_MAX_WAIT = 60.0


class RateLimiter(PerProcess):
    """Several limits are taken all or none. It may be used at once from threads and event loops.

    The counts are this process's own, unless a `store` shares them. Limiters share counts in a store if they have the
    same `name` and limit, so a store needs a name. `max_keys` bounds the memory.
    """

    def __init__(
        self,
        limits: RateLimit | str | Sequence[RateLimit | str],
        *,
        store: LimitStore | None = None,
        name: str | None = None,
        max_keys: int = 200_000,
    ) -> None:
        if store is not None and not isinstance(store, LimitStore):
            raise TypeError(f"store must be seawall.redis.RedisLimits(url) or None, not a {type(store).__name__}")
        if name is None and store is not None:
            raise ValueError(
                'a rate limiter with a store needs a name, such as name="logins", to keep its counts apart'
            )
        name = "default" if name is None else name
        validation.label("a rate limiter's name", name)
        self._store, self._max_keys = store, max_keys
        self._local = LocalStorage(name, _as_limits(limits), validation.count("max_keys", max_keys))
        self._storage: RateLimitStorage = self._local if store is None else store.storage(self._local)
        self._narrowest = min(self.limits, key=lambda limit: limit.largest_cost)
        self._largest_cost = self._narrowest.largest_cost
        self._queues = WaitQueues()
        self._remember_arguments(limits=self.limits, store=store, name=name, max_keys=max_keys)
        _all.add(self)

    @property
    def limits(self) -> tuple[RateLimit, ...]:
        return self._local.limits

    def __repr__(self) -> str:
        return f"RateLimiter({list(self.limits)!r}, name={self._local.name!r})"

    def hit(self, key: Key = "", *, cost: int = 1) -> Decision:
        """Decide now. A refused call uses nothing up, and no call takes what others are waiting for."""
        if type(cost) is not int or cost != 1 or type(key) is not str or len(key) > _LONGEST_KEY:
            key = self._checked(key, cost)
        return self._storage.decide(key, cost, self._queues.units(key) if self._queues.by_key else 0, 0)

    async def ahit(self, key: Key = "", *, cost: int = 1) -> Decision:
        if self._store is None:
            return self.hit(key, cost=cost)
        key = self._checked(key, cost)
        return await self._storage.adecide(key, cost, self._queues.units(key), 0)

    def acquire(self, key: Key = "", *, cost: int = 1, max_wait: validation.Duration = _MAX_WAIT) -> Decision:
        """Wait in turn. Raises `RateLimited` at once if the turn would come after `max_wait` or the deadline."""
        waiter = self._waiter(key, cost, max_wait)
        try:
            while not (decision := self._storage.decide(waiter.key, cost, waiter.ahead(), waiter.slack)):
                if (pause := waiter.pause(decision)) is not None:
                    pause.block()
            return decision
        finally:
            waiter.leave()

    async def aacquire(self, key: Key = "", *, cost: int = 1, max_wait: validation.Duration = _MAX_WAIT) -> Decision:
        waiter = self._waiter(key, cost, max_wait)
        try:
            while not (decision := await self._storage.adecide(waiter.key, cost, waiter.ahead(), waiter.slack)):
                if (pause := waiter.pause(decision)) is not None:
                    await pause.wait()
            return decision
        finally:
            waiter.leave()

    def _reset(self) -> None:
        """Forget what this process has counted, as a forked child does. A store's counts stay."""
        self._local.reset()
        self._queues = WaitQueues()

    def _waiter(self, key: Key, cost: int, max_wait: validation.Duration) -> Waiter:
        seconds, left = validation.seconds("max_wait", max_wait, allow_zero=True), time_left()
        return Waiter(self._queues, self._checked(key, cost), cost, seconds if left is None else min(seconds, left))

    def _checked(self, key: object, cost: int) -> str:
        """Check the cost, and return the key as text of bounded length."""
        if validation.count("cost", cost) > self._largest_cost:
            raise ValueError(f"a cost of {cost} can never pass {self._narrowest!r}: the most is {self._largest_cost}")
        text = key_text(key)
        return text if len(text) <= _LONGEST_KEY else fingerprint(text)


def at_rates(limiter: RateLimiter, rates: Sequence[RateLimit]) -> RateLimiter:
    """A limiter like this one at other rates. Each takes the algorithm and burst of the limit nearest it in period."""
    limits = []
    for rate in rates:
        model = min(limiter.limits, key=lambda limit: abs(math.log(limit.period / rate.period)))
        limits.append(RateLimit(rate.count, per=rate.period, algorithm=model.algorithm, burst=own_burst(model)))
    return RateLimiter(limits, store=limiter._store, name=limiter._local.name, max_keys=limiter._max_keys)


def key_text(key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return key.decode("latin-1")
    if isinstance(key, int) and not isinstance(key, bool):
        return str(key)
    raise TypeError(f"a rate limit's key must be text, bytes or a whole number, not a {type(key).__name__}")


def fingerprint(text: str) -> str:
    """Stands for a key where the key itself is too long, or may be a secret."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _as_limits(limits: RateLimit | str | Sequence[RateLimit | str]) -> tuple[RateLimit, ...]:
    given = limits if isinstance(limits, Sequence) and not isinstance(limits, str | bytes) else [limits]
    if not given:
        raise ValueError("a rate limiter needs at least one limit")
    for limit in given:
        if not isinstance(limit, RateLimit | str):
            raise TypeError(f'a rate limit must be a RateLimit or text such as "100/minute", not {limit!r}')
    return tuple(dict.fromkeys(RateLimit(limit) if isinstance(limit, str) else limit for limit in given))


_all: Registry[RateLimiter] = Registry()


def reset_all() -> None:
    for limiter in _all.living():
        limiter._reset()


# A forked child has none of its parent's threads, so it must drop their locks and their places in the wait queues.
after_fork(reset_all)
