"""`RedisLimits`: one limit for all machines. While Redis is down, each process applies the limit by itself."""

import logging
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import redis

from seawall._calls import deadlines, serving, trail
from seawall._calls.per_process import PerProcess
from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.rate_limiter.limiter import fingerprint
from seawall._calls.rate_limiter.storage import LocalStorage, RateLimitStorage
from seawall._policies.rate_limit.buckets import Bucket
from seawall._policies.rate_limit.rates import RateLimit
from seawall._util import events, validation
from seawall._util.text import describe_error
from seawall.redis._client.pools import checked_url
from seawall.redis._rate_limits.node import Node
from seawall.redis._rate_limits.scripts import ClusterRouter, LuaScript

SOURCE = files(__package__).joinpath("limits.lua").read_text(encoding="utf-8")

_STORE_ERRORS = (redis.RedisError, OSError)


@dataclass(frozen=True)
class LimitStoreDown(events.Event):
    """Redis gave no answer, so this process made one decision from its own counts."""

    limiter: str
    cause: str

    @property
    def _log_group(self) -> Hashable:
        return self.limiter

    def __str__(self) -> str:
        return f"rate limiter {self.limiter}: Redis gave no answer, so this process limits alone; {self.cause}"


@dataclass(frozen=True)
class LimitStoreRecovered(events.Event):
    limiter: str

    level = logging.INFO

    def __str__(self) -> str:
        return f"rate limiter {self.limiter}: Redis answers again, and the limit is shared"


class RedisLimits(PerProcess):
    """A `store=` for `RateLimiter`. `url` is a Redis, or any node of a Redis Cluster. It connects on first use.

    Other keyword arguments go to redis-py's connections, as `ssl_ca_certs=` does.
    """

    def __init__(
        self, url: str, *, timeout: validation.Duration = 0.25, prefix: str = "seawall", **settings: Any
    ) -> None:
        if not isinstance(prefix, str) or "{" in prefix or "}" in prefix:
            raise ValueError(f"prefix must be text without braces, which choose a key's cluster slot, not {prefix!r}")
        self._prefix = prefix
        new_node = partial(Node, "rate-limit-store", validation.seconds("timeout", timeout), checked_url(url), settings)
        self._script = LuaScript(SOURCE, ClusterRouter(new_node))
        self._remember_arguments(url=url, timeout=timeout, prefix=prefix, **settings)

    def storage(self, local: LocalStorage) -> RateLimitStorage:
        return _SharedStorage(self._script, self._prefix, local)

    def close(self) -> None:
        """Close the connections of sync calls. A later call connects again."""
        for node in self._script.routes.nodes():
            node.close()

    async def aclose(self) -> None:
        """Close this event loop's connections, and those of sync calls."""
        self.close()
        for node in self._script.routes.nodes():
            await node.aclose()


class _OutsideRequest:
    """Hides the request from the call to Redis.

    Otherwise a client could skip the shared limit by sending a short deadline, a failure of Redis would be reported
    in the response, and counting the request would pass for its first write.
    """

    def __enter__(self) -> None:
        self._tokens = deadlines.current.set(None), trail.current.set(None), serving.current.set(None)

    def __exit__(self, *exception: object) -> None:
        deadlines.current.reset(self._tokens[0])
        trail.current.reset(self._tokens[1])
        serving.current.reset(self._tokens[2])


class _SharedStorage:
    def __init__(self, script: LuaScript, prefix: str, local: LocalStorage) -> None:
        self._script, self._local = script, local
        self._prefix = prefix.encode()
        # A changed limit starts afresh under a new key, since the old state would mean something else to it.
        self._suffixes = [f"{x.algorithm}:{x.count}/{x.microseconds}:{x.burst}".encode() for x in local.limits]
        self._limits = b"".join(map(_for_script, local.limits))
        self._is_down = False

    def decide(self, key: str, cost: int, ahead: int, slack: int) -> Decision:
        try:
            with _OutsideRequest():
                reply = self._script.run(*self._script_arguments(key, cost, ahead, slack))
        except _STORE_ERRORS as error:
            return self._decide_locally(error, key, cost, ahead, slack)
        return self._decision(reply, key, cost, slack)

    async def adecide(self, key: str, cost: int, ahead: int, slack: int) -> Decision:
        try:
            with _OutsideRequest():
                reply = await self._script.arun(*self._script_arguments(key, cost, ahead, slack))
        except _STORE_ERRORS as error:
            return self._decide_locally(error, key, cost, ahead, slack)
        return self._decision(reply, key, cost, slack)

    def _script_arguments(self, key: str, cost: int, ahead: int, slack: int) -> tuple[list[bytes], bytes]:
        # Hashed, since a key may be a secret. The braces keep all limits of one key on one cluster node.
        start = b"%b:{%b}:" % (self._prefix, fingerprint(f"{self._local.name}\n{key}").encode())
        return [start + suffix for suffix in self._suffixes], struct.pack("<ddd", cost, ahead, slack) + self._limits

    def _decision(self, reply: bytes | str, key: str, cost: int, slack: int) -> Decision:
        wait, left, reset, place = map(int, reply.split())
        if not wait:
            # Count it locally too. Otherwise an outage of Redis would give every client a fresh allowance.
            self._local.decide(key, cost, 0, slack, quiet=True)
        if self._is_down:
            self._is_down = False
            events.emit(LimitStoreRecovered(self._local.name))
        return Decision((None, wait, left, reset, self._local.limits[place - 1]), self._local.limits)

    def _decide_locally(self, error: Exception, key: str, cost: int, ahead: int, slack: int) -> Decision:
        self._is_down = True
        events.emit(LimitStoreDown(self._local.name, describe_error(error)))
        decision = self._local.decide(key, cost, ahead, slack)
        decision.degraded = True
        return decision


def _for_script(limit: RateLimit) -> bytes:
    """The algorithm's first letter, and its three figures."""
    figures = limit.count, limit.microseconds, 0
    if limit.algorithm.endswith("bucket"):
        bucket = Bucket(limit)
        figures = limit.burst, bucket.ticks_per_microsecond, bucket.ticks_per_unit
    return struct.pack("<cddd", limit.algorithm[0].encode(), *figures)
