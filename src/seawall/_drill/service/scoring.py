"""Turns the requests of one trial into figures. Times are seconds after the fault began."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from seawall._drill.load import RequestSample
from seawall._drill.measures import Measures, StackRun
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.settings import DrillSettings

GOOD, REFUSED, TIMED_OUT, ERROR, WRONG, UNANSWERED = "good", "refused", "timed_out", "error", "wrong", "unanswered"
OUTCOMES = {
    GOOD: "good",
    REFUSED: "refused",
    TIMED_OUT: "timed out",
    ERROR: "error",
    WRONG: "wrong text",
    UNANSWERED: "no answer",
}

# Kubernetes, by default, asks every 10 s, waits a second, and acts on the third miss in a row. That takes 20 s.
PROBE_TIMEOUT, PROBE_PATIENCE = 1.0, 20.0
# A real fault outlasts a drill's. So a probe also fails if it has settled into missing: if it misses most of its
# requests in this last part of the fault.
_SETTLED_PART = 1 / 3

_PROMPT, _PROMPT_FACTOR = 1.0, 3


@dataclass(frozen=True)
class DependencyProfile:
    """`routes` names those that use it. `usual_load` is its attempts a second while all is well."""

    name: str
    protocol: str
    routes: tuple[str, ...]
    usual_load: float

    @property
    def is_counted_exactly(self) -> bool:
        return self.protocol == "HTTP"


@dataclass(frozen=True)
class ProbeMisses:
    """A probe's misses in one trial.

    `longest` is the seconds from the first to the last miss of an unbroken run. With `persist`, they had not stopped
    when the fault ended, and so would have gone on with it.
    """

    count: int
    longest: float
    persist: bool

    @property
    def would_be_acted_on(self) -> bool:
        """Whether an orchestrator would restart or unlist the instance."""
        return self.persist or self.longest >= PROBE_PATIENCE


@dataclass(frozen=True)
class RouteScore:
    """How one route fared while one dependency was broken.

    With `gave_up`, some request was still waiting when the drill stopped watching, so the worst wait is a lower bound.
    """

    route: str
    uses_dependency: bool
    is_probe: bool
    checks_text: bool
    counts: dict[str, int]
    worst_wait: float
    gave_up: bool
    probe_misses: ProbeMisses | None

    def share(self, outcome: str) -> float:
        return self.counts[outcome] / max(1, sum(self.counts.values()))

    @property
    def is_wrong_probe(self) -> bool:
        return self.probe_misses is not None and self.probe_misses.would_be_acted_on


@dataclass(frozen=True)
class FaultTrial:
    """One dependency under one fault. `load` is a multiple of its usual load, and a `recovery` of None never came."""

    stack: str
    dependency: DependencyProfile
    fault: str
    cells: list[RouteScore]
    load: float | None
    recovery: float | None

    @property
    def probes_stayed_right(self) -> bool | None:
        probes = [cell for cell in self.cells if cell.is_probe]
        return not any(cell.is_wrong_probe for cell in probes) if probes else None


def outcome(route: PlannedRoute, sample: RequestSample, in_time: float) -> str:
    if sample.latency > (PROBE_TIMEOUT if route.is_probe else in_time):
        return UNANSWERED
    if sample.ok:
        return GOOD
    if sample.status is not None and route.accepts_status(sample.status):
        return WRONG
    return {429: REFUSED, 503: REFUSED, 504: TIMED_OUT}.get(sample.status or 0, ERROR)


def prompt_limit(healthy: Iterable[RequestSample], in_time: float) -> float:
    """How soon a route must answer to count as recovered. One that is still working off a queue has not."""
    usual = max((sample.latency for sample in healthy), default=0.0)
    return min(in_time, max(_PROMPT, _PROMPT_FACTOR * usual))


def recovery(
    samples: Mapping[str, list[RequestSample]], prompt: Mapping[str, float], mended: float, end: float
) -> float | None:
    """Seconds from the mend until the last route was back for good, or None if one is not back by `end`."""
    slowest = 0.0
    for name, of_route in samples.items():
        seconds = Measures(StackRun(name, of_route), prompt[name]).recovery(mended, end)
        if seconds is None:
            return None
        slowest = max(slowest, seconds)
    return slowest


def score_cell(
    route: PlannedRoute,
    samples: Sequence[RequestSample],
    dependency: DependencyProfile,
    fault: str,
    settings: DrillSettings,
) -> RouteScore:
    # A probe is waited for only briefly, so the mend saves fewer of its requests.
    until = settings.scored_for(fault, PROBE_TIMEOUT if route.is_probe else settings.in_time)
    scored = [sample for sample in samples if sample.due < until]
    outcomes = [outcome(route, sample, settings.in_time) for sample in scored]
    worst, counts = max(scored, key=lambda sample: sample.latency), Counter(outcomes)
    return RouteScore(
        route.name,
        uses_dependency=route.name in dependency.routes,
        is_probe=route.is_probe,
        checks_text=bool(route.contains),
        counts={name: counts[name] for name in OUTCOMES},
        worst_wait=round(worst.latency, 3),
        gave_up=worst.status is None and worst.latency > settings.in_time,
        probe_misses=_probe_misses(route, samples, until, fault) if route.is_probe else None,
    )


def _probe_misses(route: PlannedRoute, samples: Sequence[RequestSample], until: float, fault: str) -> ProbeMisses:
    """A run of misses counts to its end, after the mend too. A blip is short by nature, so its misses never persist."""
    missed = {sample.due: outcome(route, sample, PROBE_TIMEOUT) != GOOD for sample in sorted(samples)}
    runs = [list(dues) for is_miss, dues in groupby(missed, missed.__getitem__) if is_miss]
    longest = max((run[-1] - run[0] for run in runs), default=0.0)
    settled = [is_miss for due, is_miss in missed.items() if (1 - _SETTLED_PART) * until <= due < until]
    persist = fault != "blip" and sum(settled) > len(settled) / 2
    return ProbeMisses(sum(missed.values()), round(longest, 2), persist)


def extra_load(attempts: Sequence[float], dependency: DependencyProfile, length: float) -> float | None:
    """Attempts in the fault, against those that the same requests cause while all is well.

    It is not against the requests that were served, since a service that is stuck serves few and sends few.
    """
    if not dependency.usual_load:
        return None
    return round(sum(0 <= moment < length for moment in attempts) / length / dependency.usual_load, 2)
