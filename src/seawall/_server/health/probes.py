"""`Health`: the answers to an orchestrator's probes, free of any framework.

A failed liveness probe restarts the process and a failed readiness probe takes it out of service. If either followed a
shared database, one outage would take every replica with it. So they speak of this instance alone unless told to.
"""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, overload

from seawall._calls.dependency import dependencies
from seawall._server.health.checks import HealthCheck
from seawall._util import clock, validation
from seawall._util.forks import after_fork
from seawall._util.pauses import Latch, Pause, Until
from seawall._util.registry import Registry

F = TypeVar("F", bound=Callable[[], object])

# Kubernetes gives a probe one second by default. A check that cannot fail readiness must not make it late either.
_WAIT_FOR_OTHER_CHECKS = 0.5
_BEST_TO_WORST = ("closed", "half_open", "open")


class ProbeReport(NamedTuple):
    """The answer to one probe: 200 or 503, and the JSON as `data` or encoded as `body`."""

    status: int
    data: dict[str, Any]

    @property
    def body(self) -> bytes:
        return json.dumps(self.data).encode()

    @property
    def headers(self) -> list[tuple[str, str]]:
        return [("Content-Type", "application/json"), ("Cache-Control", "no-store")]


class Heartbeat:
    """Liveness fails while the last `beat()` is older than `max_age`. Making it is the first beat."""

    def __init__(self, max_age: float) -> None:
        self._max_age = max_age
        self.beat()

    def beat(self) -> None:
        self._last: float | None = clock.now()

    def stop(self) -> None:
        """The work has ended on purpose, so its silence is no fault."""
        self._last = None

    def _describe(self) -> dict[str, Any]:
        if (last := self._last) is None:
            return {"status": "stopped"}
        age = clock.now() - last
        return {"status": "stale" if age > self._max_age else "ok", "age": round(age, 3), "max_age": self._max_age}


class Health:
    """Answers `path` and its `/live`, `/ready` and `/startup`. Give it to the middleware as `health=`.

    A check has `timeout` seconds, and its result serves every probe for `cache_for` seconds.
    """

    def __init__(
        self, *, path: str = "/health", timeout: validation.Duration = 1.0, cache_for: validation.Duration = 1.0
    ) -> None:
        if not isinstance(path, str) or not path.startswith("/") or not path.strip("/"):
            raise ValueError(f'path must be like "/health", not {path!r}')
        path = path.rstrip("/")
        self._probes = {path: "all"} | {f"{path}/{probe}": probe for probe in ("live", "ready", "startup")}
        self._timeout = validation.seconds("timeout", timeout)
        self._cache_for = validation.seconds("cache_for", cache_for, allow_zero=True)
        # Replaced whole, never changed, so probes read it without a lock.
        self._checks: tuple[HealthCheck, ...] = ()
        self._heartbeats: dict[str, Heartbeat] = {}
        self._started = self._draining = False
        # The process was told to stop. A warm-up that ends after that must not bring traffic back.
        self.is_terminating = False
        _all.add(self)

    @overload
    def check(
        self, name: str, *, critical: bool = False, timeout: validation.Duration | None = None
    ) -> Callable[[F], F]: ...
    @overload
    def check(
        self, name: str, function: F, *, critical: bool = False, timeout: validation.Duration | None = None
    ) -> F: ...
    def check(
        self,
        name: str,
        function: F | None = None,
        *,
        critical: bool = False,
        timeout: validation.Duration | None = None,
    ) -> F | Callable[[F], F]:
        """Add a check, sync or async; also a decorator. It fails by raising, returning False or taking too long.

        Only a `critical` check can fail readiness. No check can fail liveness.
        """
        validation.label("a check's name", name)
        validation.flag("critical", critical)
        seconds = self._timeout if timeout is None else validation.seconds("timeout", timeout)

        def add(function: F) -> F:
            if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError(f"the check {name!r} must be a plain or async function, uncalled")
            if any(check.name == name for check in self._checks):
                raise ValueError(f"there is already a check named {name!r}")
            self._checks += (
                HealthCheck(name, function, critical=critical, timeout=seconds, cache_for=self._cache_for),
            )
            return function

        return add if function is None else add(function)

    def heartbeat(self, name: str, *, max_age: validation.Duration) -> Heartbeat:
        """Watch a loop that must keep turning. A restarted worker may use its name again, and replaces the old beat."""
        validation.label("a heartbeat's name", name)
        heartbeat = self._heartbeats[name] = Heartbeat(validation.seconds("max_age", max_age))
        return heartbeat

    def started(self) -> None:
        """Start-up is over: begin to serve, also after a `drain()`, but not after SIGTERM."""
        self._started, self._draining = True, False
        if self.is_terminating:  # asked afterwards, since the signal can come between any two lines
            self._draining = True

    def drain(self) -> None:
        """Fail readiness, so that traffic moves away. It takes no lock, so a signal handler may call it."""
        self._draining = True

    @property
    def is_started(self) -> bool:
        return self._started

    @property
    def is_draining(self) -> bool:
        return self._draining

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self._probes)

    def handles(self, path: str) -> bool:
        return path.removesuffix("/") in self._probes

    def probe(self, path: str) -> ProbeReport:
        probe = self._probe_at(path)
        for pause in self._run_checks(probe, None):
            pause.block()
        return self._report(probe)

    async def aprobe(self, path: str) -> ProbeReport:
        probe = self._probe_at(path)
        for pause in self._run_checks(probe, asyncio.get_running_loop()):
            await pause.wait()
        return self._report(probe)

    def _probe_at(self, path: str) -> str:
        if not self.handles(path):
            raise ValueError(f"{path!r} is no probe: the paths are {', '.join(self._probes)}")
        return self._probes[path.removesuffix("/")]

    def _run_checks(self, probe: str, loop: asyncio.AbstractEventLoop | None) -> Iterator[Pause]:
        # Before start-up and during a drain the answer is known, and what the checks use may not be open.
        if probe in ("live", "startup") or not self._started or self._draining:
            return
        began, waits = clock.now(), []
        for check in self._checks:
            latch = Latch()
            until = check.refresh(latch, loop)
            if probe == "ready" and not check.critical:
                until = min(until, began + _WAIT_FOR_OTHER_CHECKS)
            waits.append((latch, until))
        for latch, until in waits:
            while not latch.is_open and (seconds := until - clock.now()) > 0:
                yield Until(latch, seconds)

    def _report(self, probe: str) -> ProbeReport:
        data: dict[str, Any] = {}
        passes: dict[str, bool] = {}
        degraded = False
        if probe in ("live", "all"):
            beats = data["heartbeats"] = {name: beat._describe() for name, beat in self._heartbeats.copy().items()}
            passes["live"] = all(beat["status"] != "stale" for beat in beats.values())
        if probe != "live":
            passes["startup"] = data["started"] = self._started
        if probe in ("ready", "all"):
            results = [(check, check.result()) for check in self._checks]
            failing = [check for check, result in results if result != "ok"]
            data["draining"] = self._draining
            data["checks"] = {check.name: {"status": result, "critical": check.critical} for check, result in results}
            data["dependencies"] = breakers = _breakers()
            passes["ready"] = self._started and not self._draining and not any(check.critical for check in failing)
            degraded = bool(failing) or any(each["breaker"] != "closed" for each in breakers.values())
        if probe == "all":
            data = {"probes": {name: "ok" if passed else "failed" for name, passed in passes.items()}, **data}
        if not all(passes.values()):
            return ProbeReport(503, {"status": "failed", **data})
        return ProbeReport(200, {"status": "degraded" if degraded else "ok", **data})

    def _after_fork(self) -> None:
        for check in self._checks:
            check.reset()
        for heartbeat in self._heartbeats.values():
            if heartbeat._describe()["status"] != "stopped":
                heartbeat.beat()


def _breakers() -> dict[str, dict[str, str]]:
    """Of dependencies that share a name, the worst state shows."""
    states = sorted(
        (dependency.stats() for dependency in dependencies()),
        key=lambda stats: (stats.name, _BEST_TO_WORST.index(stats.state)),
    )
    return {stats.name: {"breaker": stats.state} for stats in states}


_all: Registry[Health] = Registry()


def _after_fork() -> None:
    for health in _all.living():
        health._after_fork()


# A child has none of its parent's threads, so a check that was running there would never end here.
after_fork(_after_fork)
