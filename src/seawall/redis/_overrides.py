"""`FleetOverrides`, which shares overrides between processes through Redis.

Each process polls Redis from a thread of its own, so no call ever waits for it.
"""

import codecs
import contextlib
import json
import logging
import threading
from typing import NamedTuple, Self, cast

import redis

from seawall._calls import overrides
from seawall._calls.dependency import dependencies
from seawall._calls.overrides import Action, Override
from seawall._util import events, validation
from seawall._util.forks import after_fork
from seawall._util.text import describe_error
from seawall.redis._client.pools import checked_url

_FORMAT = 1
_MOST_OVERRIDES = 1000
_REDIS_SECONDS = 2.0
_POLL_BEFORE_FORK_SECONDS = 0.1
# How long a dependency's name stays listed after a process has announced it.
_NAME_SECONDS = 120


class _StoredOverride(NamedTuple):
    text: bytes
    override: Override | None  # None if it has expired or cannot be read


class FleetOverrides:
    """`FleetOverrides(url).follow()` in a service applies what `seawall override` sets. Expiry is on Redis's clock."""

    def __init__(self, url: str, *, prefix: str = "seawall", every: validation.Duration = 1.0) -> None:
        timeouts = {"socket_timeout": _REDIS_SECONDS, "socket_connect_timeout": _REDIS_SECONDS}
        self._client = redis.Redis.from_url(checked_url(url), **timeouts)
        # Replies must be bytes. This is set afterwards, since `decode_responses` in the URL would beat an argument.
        self._client.get_connection_kwargs()["decode_responses"] = False
        self._key, self._names_key = f"{prefix}:overrides", f"{prefix}:dependencies"
        self._every = validation.seconds("every", every)
        self._applied: dict[bytes, _StoredOverride] = {}
        self._stop, self._polling = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def set(self, dependency: str, action: Action, *, lasting: validation.Duration, reason: str) -> Override:
        """As `seawall.override`, for every process that follows. It replaces an override that it contradicts."""
        override = overrides.checked_override(dependency, action, lasting, reason, "fleet")
        field, stored = _field(dependency, overrides.subject(action)), self._read()
        if expired := [name for name, each in stored.items() if each.override is None]:
            self._remove_unless_changed({name: stored[name].text for name in expired})
        if len(stored) - len(expired) >= _MOST_OVERRIDES and field not in stored:
            raise ValueError(f"the fleet has {_MOST_OVERRIDES} overrides already")
        ends_at = self._now() + override.seconds_left
        record = {"format": _FORMAT, "dependency": dependency, "action": action, "reason": reason, "ends_at": ends_at}
        pipeline = self._client.pipeline()
        pipeline.hset(self._key, field, json.dumps(record))
        pipeline.expire(self._key, int(overrides.LONGEST) + 1)
        pipeline.execute()
        return override

    def lift(self, dependency: str) -> list[Override]:
        """End a dependency's overrides, and return them."""
        lifted = [override for override in self.in_force() if override.dependency == dependency]
        self._client.hdel(self._key, _field(dependency, "breaker"), _field(dependency, "retries"))
        return lifted

    def in_force(self) -> list[Override]:
        return [each.override for _, each in sorted(self._read().items()) if each.override is not None]

    def known_dependencies(self) -> list[str]:
        """The names that following processes have had in the last two minutes."""
        names = self._client.zrangebyscore(self._names_key, self._now() - _NAME_SECONDS, "+inf")
        return sorted(name.decode(errors="replace") for name in cast(list[bytes], names))

    def follow(self) -> Self:
        """Apply the fleet's overrides to this process and its forks, until `close`. It never waits and never fails."""
        if self._thread is None:
            # A fork while the thread is importing this would leave the child unable to look up any name.
            codecs.lookup("idna")
            self._stop, self._polling = threading.Event(), threading.Lock()
            self._thread = threading.Thread(target=self._follow, name="seawall-overrides", daemon=True)
            self._thread.start()
            _following.add(self)
        return self

    def close(self) -> None:
        """Stop following, and lift what was applied from here."""
        _following.discard(self)
        if self._thread is not None:
            self._stop.set()
            self._thread.join(4 * _REDIS_SECONDS)
            self._thread = None
        self._apply({})
        self._client.connection_pool.disconnect()

    def _follow(self) -> None:
        stop, reachable = self._stop, True
        while not stop.is_set():
            try:
                with self._polling:
                    stored = self._read()
                    if not stop.is_set():
                        self._apply(stored)
                    reachable = True
                    self._announce_names()
            except Exception as error:
                if reachable:
                    message = (
                        f"fleet overrides cannot be read, so those in force run their time: {describe_error(error)}"
                    )
                    events.log(logging.WARNING, "fleet", message)
                reachable = False
            overrides.overrides()  # so that an expiry is logged on time in an idle process too
            stop.wait(self._every)

    def _apply(self, stored: dict[bytes, _StoredOverride]) -> None:
        for field, applied in list(self._applied.items()):
            if field not in stored or stored[field].text != applied.text:
                del self._applied[field]
                if applied.override is not None and (field not in stored or stored[field].override is None):
                    applied.override.lift()
        for field, each in stored.items():
            if field not in self._applied and each.override is not None:
                self._applied[field] = each
                overrides.put(each.override)

    def _announce_names(self) -> None:
        """List our dependencies, so that `seawall override` can spot a misspelt name. It needs write access."""
        if names := {dependency.name for dependency in dependencies()[:_MOST_OVERRIDES]}:
            now, pipeline = self._now(), self._client.pipeline(transaction=False)
            pipeline.zadd(self._names_key, dict.fromkeys(names, now))
            pipeline.zremrangebyscore(self._names_key, "-inf", now - _NAME_SECONDS)
            pipeline.expire(self._names_key, _NAME_SECONDS)
            with contextlib.suppress(redis.ResponseError):
                pipeline.execute()

    def _now(self) -> float:
        seconds, microseconds = self._client.time()
        return seconds + microseconds / 1e6

    def _read(self) -> dict[bytes, _StoredOverride]:
        texts, now = cast(dict[bytes, bytes], self._client.hgetall(self._key)), self._now()
        return {field: _StoredOverride(text, _parse(text, now)) for field, text in texts.items()}

    def _remove_unless_changed(self, texts: dict[bytes, bytes]) -> None:
        script = "if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end"
        for field, text in texts.items():
            self._client.eval(script, 1, self._key, field, text)


def _field(dependency: str, subject: str) -> bytes:
    return f"{subject}:{dependency}".encode()


def _parse(text: bytes, now: float) -> Override | None:
    try:
        record = json.loads(text)
        if record["format"] != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT}, so a newer Seawall may have written it")
        if (left := record["ends_at"] - now) <= 0:
            return None
        left = min(left, overrides.LONGEST)
        return overrides.checked_override(record["dependency"], record["action"], left, record["reason"], "fleet")
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        events.log(logging.WARNING, "fleet record", f"a fleet override cannot be read: {describe_error(error)}")
        return None


_following: set[FleetOverrides] = set()


def _let_polls_end() -> None:
    """Before a fork, wait briefly for polls to end, since the child could never take a lock that one of them holds.

    A poll that takes longer than that is waiting for Redis, and holds no such lock.
    """
    for fleet in list(_following):
        if fleet._polling.acquire(timeout=_POLL_BEFORE_FORK_SECONDS):
            fleet._polling.release()


def _follow_in_child() -> None:
    for fleet in list(_following):
        fleet._thread = None
        fleet.follow()


after_fork(_follow_in_child, before=_let_polls_end)
