"""Runs the drill: starts the service, finds the dependencies behind each route, and breaks each in turn."""

import asyncio
import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import IO, Protocol

from seawall._drill import load
from seawall._drill.errors import DrillError
from seawall._drill.load import RequestSample
from seawall._drill.measures import HEALTHY, percentile
from seawall._drill.service import scoring
from seawall._drill.service.control import Control
from seawall._drill.service.findings import blocking_call_in
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.process import START_SECONDS, Service
from seawall._drill.service.report import DrillReport
from seawall._drill.service.scoring import DependencyProfile, FaultTrial
from seawall._drill.service.settings import BARE, PROTECTED, DrillSettings
from seawall._drill.service.traffic import Traffic

# The load runs for this long before the first fault, to learn what is usual.
HEALTHY_SECONDS = 3.0
# The service has recovered once every route has been well for this long.
SETTLE_SECONDS = 2.0

_WARMING_REQUESTS, _WARMING_TRIES, _WARMING_PAUSE = 3, 20, 0.5
# A route uses a dependency if this many of its requests, sent one at a time, caused traffic to it.
_DISCOVERY_REQUESTS, _DISCOVERY_HITS = 5, 3
_QUIET_SECONDS = 0.5
_TICK = 0.1
_TOLERABLE_LAG = 0.25


class Watcher(Protocol):
    """Is told how the drill is going."""

    def doing(self, what: str, seconds_left: float | None) -> None: ...

    def found(self, dependencies: Sequence[DependencyProfile], blocked: Sequence[str]) -> None: ...


class Drill:
    """`first_run` keeps the report of the service as it is, in case the run under `seawall run` cannot finish."""

    def __init__(
        self, settings: DrillSettings, routes: Sequence[PlannedRoute], watcher: Watcher, log: IO[bytes]
    ) -> None:
        self._settings, self._routes, self._watcher, self._log = settings, routes, watcher, log
        self._addresses = list(dict.fromkeys(route.address for route in routes))
        self._control = Control(settings, {port for _, port in self._addresses})
        self._report = DrillReport(settings, list(routes))
        self.first_run: DrillReport | None = None
        self._prompt: dict[str, float] = {}
        self._seconds_left: float | None = None

    async def run(self) -> DrillReport:
        async with self._control.serving() as self._control_address:
            for stack in self._settings.stacks:
                await self._drill_stack(stack)
                self._report.blocked = self._control.blocked
                for library in self._control.unhooked_libraries:
                    self._note(f"Connections through {library} were neither broken nor restrained.")
                if stack == BARE:
                    settings, trials = replace(self._settings, timeout=None), list(self._report.trials)
                    self.first_run = replace(self._report, settings=settings, trials=trials)
        return self._report

    async def _drill_stack(self, stack: str) -> None:
        pending: list[tuple[DependencyProfile, str]] | None = None
        # A service that has not recovered is started afresh, so that one fault does not spoil the next.
        while pending is None or pending:
            async with self._started(stack):
                if not self._report.dependencies:
                    await self._discover(stack)
                else:
                    await self._run_healthy(stack)
                if pending is None:
                    pending = list(itertools.product(self._report.dependencies, self._settings.faults))
                while pending:
                    self._report.trials.append(trial := await self._run_trial(stack, *pending.pop(0)))
                    if trial.recovery is None:
                        break

    @contextlib.asynccontextmanager
    async def _started(self, stack: str) -> AsyncIterator[None]:
        command = self._settings.command
        if stack == PROTECTED:
            timeout = f"{self._settings.timeout:g}"
            command = (sys.executable, "-P", "-m", "seawall", "run", "--timeout", timeout, "--", *command)
        self._watcher.doing(f"{stack}: starting the service", self._seconds_left)
        self._log.write(f"seawall drill: starting the service ({stack})\n".encode())
        self._log.flush()
        self._service = Service(command, self._control, self._control_address, self._log)
        async with self._service.running(self._addresses):
            for route in self._routes:
                await self._warm(route)
            try:
                yield
            finally:
                # After Ctrl-C, workers that were left hanging could not stop in order.
                for proxy in self._control.proxies:
                    proxy.mend()
            for warning in self._service.seawall_warnings():
                if (finding := blocking_call_in(warning, self._report.dependencies)) is None:
                    self._note(f"seawall run said: {warning}")
                elif finding not in self._report.blocking_calls:
                    self._report.blocking_calls.append(finding)

    async def _ask_once(self, route: PlannedRoute) -> RequestSample:
        [sample] = await load.send_to([route.target], [0], timeout=START_SECONDS)
        self._service.check()
        return sample

    async def _warm(self, route: PlannedRoute) -> None:
        """Let the service fill its pools and finish its imports, and make sure that the route works at all."""
        good = 0
        for _ in range(_WARMING_TRIES):
            sample = await self._ask_once(route)
            good += sample.ok
            if good == _WARMING_REQUESTS:
                return
            if not sample.ok:
                is_starting = sample.status in (None, 502, 503) and sample.latency < START_SECONDS
                if not is_starting:
                    break
                await asyncio.sleep(_WARMING_PAUSE)
        raise self._service.error(f"before any fault, {route.name} {_why_bad(route, sample)}.")

    def _activity(self) -> Counter[str]:
        return Counter({proxy.name: proxy.activity for proxy in self._control.proxies})

    async def _discover(self, stack: str) -> None:
        self._watcher.doing(f"{stack}: finding the dependencies", None)
        before = self._activity()
        await asyncio.sleep(_QUIET_SECONDS)
        background = self._activity() - before
        used = {route.name: await self._used_by(route, background) for route in self._routes}
        usual_load = await self._run_healthy(stack)
        active, only = self._activity() - before, self._settings.only
        if unknown := set(only) - set(active):
            raise DrillError(f"--only names {', '.join(sorted(unknown))}, but the routes use {', '.join(active)}")
        for proxy in self._control.proxies:
            if not proxy.was_reached:
                self._note(f"{proxy.name} could not be reached even before the faults, so it was not broken.")
            elif proxy.name not in active:
                self._note(f"{proxy.name} was used only while the service started, so it was not broken.")
            elif only and proxy.name not in only:
                self._note(f"{proxy.name} is used too, but --only does not name it, so it was not broken.")
            else:
                routes = tuple(name for name, names in used.items() if proxy.name in names)
                self._report.dependencies.append(
                    DependencyProfile(proxy.name, proxy.protocol, routes, usual_load[proxy.name])
                )
        if not self._report.dependencies:
            raise self._service.error("these routes use no dependency that the drill can break. Name one that does.")
        seconds = sum(map(self._usual_seconds, self._settings.faults))
        self._seconds_left = seconds * len(self._report.dependencies) * len(self._settings.stacks)
        self._watcher.found(self._report.dependencies, self._control.blocked)

    async def _used_by(self, route: PlannedRoute, background: Counter[str]) -> set[str]:
        hits: Counter[str] = Counter()
        for _ in range(_DISCOVERY_REQUESTS):
            before = self._activity()
            sample = await self._ask_once(route)
            # Traffic from the service's own pollers goes on meanwhile, and must not be taken for the route's.
            margin = 2 * sample.latency / _QUIET_SECONDS
            caused = self._activity() - before
            hits.update(name for name, count in caused.items() if count > margin * background[name])
        return {name for name, count in hits.items() if count >= _DISCOVERY_HITS}

    async def _run_healthy(self, stack: str) -> dict[str, float]:
        """Load the service with nothing broken, and return each dependency's attempts a second."""
        self._watcher.doing(f"{stack}: loading it with nothing broken", self._seconds_left)
        for proxy in self._control.proxies:
            proxy.attempts.clear()
        in_time = self._settings.in_time
        async with Traffic(self._routes, last_due=HEALTHY_SECONDS, until=HEALTHY_SECONDS + in_time) as traffic:
            await asyncio.sleep(HEALTHY_SECONDS)
        self._service.check()
        for name, of_route in traffic.samples().items():
            self._prompt[name] = scoring.prompt_limit(of_route, in_time)
            if (good := sum(sample.ok and sample.latency <= in_time for sample in of_route)) < HEALTHY * len(of_route):
                raise self._service.error(
                    f"with nothing broken, {name} served only {good} of {len(of_route)} requests in time ({stack}). "
                    "Lower its rate, or raise --within."
                )
        return {proxy.name: len(proxy.attempts) / HEALTHY_SECONDS for proxy in self._control.proxies}

    def _usual_seconds(self, fault: str) -> float:
        return self._settings.length(fault) + SETTLE_SECONDS + max(self._prompt.values())

    async def _run_trial(self, stack: str, dependency: DependencyProfile, fault: str) -> FaultTrial:
        settings, length = self._settings, self._settings.length(fault)
        proxy = next(proxy for proxy in self._control.proxies if proxy.name == dependency.name)
        # A request can be judged only once it has had the time to be answered promptly.
        judging_delay = max(self._prompt.values())
        last_due = length + settings.longest_watch
        seconds_left, usual_seconds = self._seconds_left or 0.0, self._usual_seconds(fault)
        self._seconds_left = seconds_left - usual_seconds

        proxy.attempts.clear()
        proxy.begin(fault, settings.slow_by)
        asyncio.get_running_loop().call_later(length, proxy.mend)
        recovery, judged_to = None, 0.0
        async with Traffic(self._routes, until=last_due + judging_delay) as traffic:
            while judged_to < last_due and (recovery is None or judged_to - length - recovery < SETTLE_SECONDS):
                await asyncio.sleep(_TICK)
                self._service.check(may_have_ended=True)
                if (status := self._service.exit_status) is not None and traffic.now > length:
                    self._note(f"The service ended with status {status} ({stack}: {dependency.name}, {fault}).")
                    recovery = None
                    break
                phase = fault if traffic.now < length else f"{fault} mended"
                left = seconds_left - min(traffic.now, usual_seconds - 1)
                self._watcher.doing(f"{stack}: {dependency.name}, {phase}", left)
                judged_to = min(traffic.now - judging_delay, last_due)
                if judged_to >= length + 1:
                    recovery = scoring.recovery(traffic.samples(), self._prompt, length, judged_to)

        samples = traffic.samples()
        lag = percentile((sample.lag for of_route in samples.values() for sample in of_route), 0.99) or 0.0
        if lag > _TOLERABLE_LAG:
            self._note("The drill itself fell behind, short of processor time. That delay counts as waiting.")
        cells = [scoring.score_cell(route, samples[route.name], dependency, fault, settings) for route in self._routes]
        attempts = [moment - traffic.origin for moment in proxy.attempts]
        return FaultTrial(stack, dependency, fault, cells, scoring.extra_load(attempts, dependency, length), recovery)

    def _note(self, note: str) -> None:
        if note not in self._report.notes:
            self._report.notes.append(note)


def _why_bad(route: PlannedRoute, sample: RequestSample) -> str:
    if sample.status is None:
        return "gave no answer"
    if route.accepts_status(sample.status):
        return f"answered {sample.status} without the text that the plan says it contains"
    wanted = route.status or "2xx"
    return f"answered {sample.status}, not {wanted}. If that is a good answer, give it as `status` in a plan file"
