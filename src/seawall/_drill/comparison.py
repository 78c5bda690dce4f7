"""What a trial showed: its figures against their targets, a timeline, and anything that casts doubt on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from seawall._drill.figures import Figure, Target, in_words
from seawall._drill.measures import HEALTHY, Measures, StackRun, percentile
from seawall._drill.scale import CAPACITY, USUAL_RATE
from seawall._drill.scenarios import SEAWALL, Trial

TIMELINE_POINTS = 60

_MOST_LOAD = Target("at most", 1.15)
_MOST_FLAKY_LOAD = Target("at most", 1.25)
_RECOVERY = Target("at most", 3.0)
# In a brownout or under a quota, the dependency can serve 50 of the 80 requests a second, which is 62.5%.
_SUCCESS = {
    "flaky": Target("at least", 0.98),
    "blip": Target("at least", 0.95),
    "brownout": Target("at least", 0.55),
    "quota": Target("at least", 0.55),
}
_NEVER = Target("at most", 0)
_GOODPUT = Target("at least", 0.9)
_FIRST_SECONDS = 5.0

# As shares of the shortest timeout: delays of the drill's own, past which they could change the result.
_TOLERABLE_LAG = 0.1
_TOLERABLE_STALL = 0.5
_WHOLE_CORE = 0.9

Values = Callable[[Callable[[Measures], float | None]], dict[str, float | None]]


@dataclass(frozen=True)
class Point:
    """A slice of the run that begins `at` seconds after the onset. Rates are a second.

    A latency of None is longer than the sender waited, or else no request was `timed`.
    """

    at: float
    success: float | None
    load: float
    goodput: float
    timed: bool
    p50: float | None
    p99: float | None


@dataclass(frozen=True)
class Comparison:
    trial: Trial
    figures: list[Figure]
    timelines: dict[str, list[Point]]
    doubts: list[str]

    def missed(self, stack: str = SEAWALL) -> list[Figure]:
        return [figure for figure in self.figures if figure.met(stack) is False]

    def verdict(self, stack: str) -> str:
        targets = sum(figure.met(stack) is not None for figure in self.figures)
        return f"{stack} met {targets - len(self.missed(stack))} of {targets} targets"

    def as_json(self) -> dict[str, Any]:
        trial = self.trial
        return {
            "name": trial.name,
            "scenario": trial.scenario,
            "stacks": trial.stacks,
            "scale": asdict(trial.scale) | {"timeout": trial.scale.timeout, "rate": trial.rate, "capacity": CAPACITY},
            "met": not self.missed(),
            "figures": {
                figure.key: {
                    "label": figure.label,
                    "unit": figure.unit,
                    "values": figure.values,
                    "target": figure.target and asdict(figure.target),
                    "met": {stack: figure.met(stack) for stack in figure.values} if figure.target else None,
                }
                for figure in self.figures
            },
            "doubts": self.doubts,
            "timelines": {stack: list(map(asdict, points)) for stack, points in self.timelines.items()},
        }


def compare(trial: Trial, runs: Sequence[StackRun]) -> Comparison:
    measures = {run.stack: Measures(run, trial.in_time) for run in runs}

    def values(measure: Callable[[Measures], float | None]) -> dict[str, float | None]:
        return {stack: measure(of_stack) for stack, of_stack in measures.items()}

    figures = _overload_figures(trial, values) if trial.is_overload else _fault_figures(trial, values, runs)
    return Comparison(
        trial,
        list(figures),
        {stack: list(_timeline(trial, of_stack)) for stack, of_stack in measures.items()},
        [doubt for run in runs for doubt in _doubts(trial, run, measures[run.stack])],
    )


def _fault_figures(trial: Trial, values: Values, runs: Sequence[StackRun]) -> Iterator[Figure]:
    fault, after = (trial.onset, trial.watch_from), (trial.watch_from, trial.end)
    is_flaky = trial.scenario == "flaky"
    load = values(lambda run: run.load(*fault) / USUAL_RATE)
    yield Figure("load", "Dependency's load in the fault", "times", load, _MOST_FLAKY_LOAD if is_flaky else _MOST_LOAD)
    peak = values(lambda run: run.peak_load(*fault) / USUAL_RATE)
    yield Figure("peak_load", "... in its busiest second", "times", peak)
    success = values(lambda run: run.success(*fault))
    yield Figure("success", "Success in the fault", "share", success, _SUCCESS.get(trial.scenario))
    wait = values(lambda run: run.latency(*fault, 0.5))
    yield Figure("wait", "Median wait in the fault", "seconds", wait, when_none=f"over {trial.longest_wait:g} s")
    if not is_flaky:
        recovery, never = values(lambda run: run.recovery(*after)), f"not in {trial.scale.watch_for:g} s"
        # Too short a watch could not tell a recovery that is just in time from none.
        target = _RECOVERY if trial.scale.watch_for >= _RECOVERY.limit + 1 else None
        yield Figure("recovery", f"Recovery to {HEALTHY:.0%} success", "seconds", recovery, target, never)
    yield Figure("failed_after", "Failures after the fault", "count", values(lambda run: run.failures(*after)))
    openings: dict[str, float | None] = {run.stack: run.breaker_openings for run in runs if run.stack == SEAWALL}
    yield Figure("breakers", "Times a breaker opened", "count", openings, _NEVER if is_flaky else None)


def _overload_figures(trial: Trial, values: Values) -> Iterator[Figure]:
    first, settled = (trial.onset, min(trial.onset + _FIRST_SECONDS, trial.end)), (trial.watch_from, trial.end)
    from_then = f"from {trial.watch_from - trial.onset:g} s on"
    early = values(lambda run: run.goodput(*first) / CAPACITY)
    yield Figure("early_goodput", f"Goodput in the first {first[1] - first[0]:g} s", "share", early)
    goodput = values(lambda run: run.goodput(*settled) / CAPACITY)
    yield Figure("goodput", f"Goodput {from_then}", "share", goodput, _GOODPUT)
    # Quick refusals are left out, or they would make any percentile look good.
    p99, in_time = values(lambda run: run.latency(*settled, 0.99, refusals=False)), Target("under", trial.in_time)
    yield Figure("p99", "... p99 wait, unless refused", "seconds", p99, in_time, f"over {trial.longest_wait:g} s")
    refused = values(lambda run: run.refused(*settled))
    yield Figure("refused", "... refused with 503", "share", refused)


def _timeline(trial: Trial, run: Measures) -> Iterator[Point]:
    step, refusals = trial.end / TIMELINE_POINTS, not trial.is_overload
    for number in range(TIMELINE_POINTS):
        span = number * step, (number + 1) * step
        yield Point(
            at=round(span[0] - trial.onset, 6),
            success=run.success(*span),
            load=run.load(*span),
            goodput=run.goodput(*span),
            timed=any(refusals or not sample.refused for sample in run.due_in(*span)),
            p50=run.latency(*span, 0.5, refusals=refusals),
            p99=run.latency(*span, 0.99, refusals=refusals),
        )


def _doubts(trial: Trial, run: StackRun, measures: Measures) -> Iterator[str]:
    timeout, during = trial.scale.timeout, f"In the {run.stack} run"
    lag = percentile((sample.lag for sample in measures.due_in(0, trial.end)), 0.99) or 0.0
    if lag > _TOLERABLE_LAG * timeout:
        yield (
            f"{during} the sender itself fell behind: 1% of requests left {in_words(lag, 'seconds')} late or more. "
            "That delay counts as waiting."
        )
    if run.busiest > _WHOLE_CORE:
        yield f"{during} the {run.busiest_role} process used a whole core, so a faster machine may show other figures."
    elif run.longest_stall > _TOLERABLE_STALL * timeout:
        yield (
            f"{during} the {run.stalled_role} process stood still for {in_words(run.longest_stall, 'seconds')}, "
            "short of processor time. An idle or faster machine may show other figures."
        )
    # Requests that were still under way at the onset may fail for good reason.
    calm = measures.success(0, trial.onset - min(trial.scale.timeout, trial.onset / 2))
    if calm is not None and calm < HEALTHY:
        yield f"{during} only {in_words(calm, 'share')} of requests succeeded before the {trial.trouble} began."
