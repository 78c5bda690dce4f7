"""Judges the trials, and says what to fix first. A finding that `fails` sets the drill's exit status."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from seawall._drill.measures import HEALTHY
from seawall._drill.service.scoring import ERROR, GOOD, UNANSWERED, WRONG, DependencyProfile, FaultTrial, RouteScore
from seawall._drill.service.settings import DrillSettings

_MOST_LOAD = 1.5
# Outside plain HTTP, a new connection's handshake is counted too.
_MOST_ESTIMATED_LOAD = 3.0
_SLOW_RECOVERY = 5.0
_ROUTES_NAMED = 3
_BLOCKING_CALL = re.compile(r"(?P<place>.+): a blocking call to (?P<host>\S+) runs on the event loop")


@dataclass(frozen=True)
class Finding:
    """One kind of trouble with one dependency. `problem` tells of the first of the `faults` that showed it."""

    kind: str
    fails: bool
    dependency: str
    faults: tuple[str, ...]
    problem: str
    fix: str


def is_harmed_bystander(cell: RouteScore) -> bool:
    return not (cell.uses_dependency or cell.is_probe) and cell.share(GOOD) < HEALTHY


def is_left_waiting(cell: RouteScore) -> bool:
    return cell.uses_dependency and not cell.is_probe and _is_common(cell, UNANSWERED)


def fails(cell: RouteScore) -> bool:
    return is_harmed_bystander(cell) or is_left_waiting(cell) or cell.is_wrong_probe


def _is_common(cell: RouteScore, outcome: str) -> bool:
    return 1 - cell.share(outcome) < HEALTHY


def _names(cells: Sequence[RouteScore]) -> str:
    names = [cell.route for cell in cells]
    if len(names) > _ROUTES_NAMED:
        names[_ROUTES_NAMED - 1 :] = [f"{len(names) - _ROUTES_NAMED + 1} more routes"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _needing(trial: FaultTrial, outcome: str) -> list[RouteScore]:
    return [cell for cell in trial.cells if cell.uses_dependency and not cell.is_probe and _is_common(cell, outcome)]


def _spread(trial: FaultTrial, settings: DrillSettings) -> str | None:
    if not (cells := list(filter(is_harmed_bystander, trial.cells))):
        return None
    worst = min(cell.share(GOOD) for cell in cells)
    if len(cells) == 1:
        return f"{_names(cells)}, which does not use it, served {worst:.0%} of its requests"
    return f"{_names(cells)}, which do not use it, served as few as {worst:.0%} of their requests"


def _no_recovery(trial: FaultTrial, settings: DrillSettings) -> str | None:
    return f"the service had not recovered {settings.longest_watch:g} s after it" if trial.recovery is None else None


def _probe(trial: FaultTrial, settings: DrillSettings) -> str | None:
    if not (cells := [cell for cell in trial.cells if cell.is_wrong_probe]):
        return None
    misses = [cell.probe_misses for cell in cells if cell.probe_misses]
    if any(each.persist for each in misses):
        what = "kept missing until the fault ended. If it lasted, Kubernetes would restart or unlist"
    else:
        what = f"missed for {max(each.longest for each in misses):.0f} s. Kubernetes would restart or unlist"
    return f"{_names(cells)} {what} the instance"


def _probe_misses(trial: FaultTrial, settings: DrillSettings) -> str | None:
    cells = [cell for cell in trial.cells if cell.probe_misses and cell.probe_misses.count and not cell.is_wrong_probe]
    if not cells:
        return None
    longest = max(cell.probe_misses.longest for cell in cells if cell.probe_misses)
    return f"{_names(cells)} missed for up to {max(1, math.ceil(longest))} s at a time, and came back"


def _waiting(trial: FaultTrial, settings: DrillSettings) -> str | None:
    if not (cells := _needing(trial, UNANSWERED)):
        return None
    worst = max(cell.worst_wait for cell in cells)
    return f"{_names(cells)} gave no answer within {settings.within:g} s, and kept a user waiting for {worst:.1f} s"


def _wrong_text(trial: FaultTrial, settings: DrillSettings) -> str | None:
    cells = _needing(trial, WRONG)
    return f"{_names(cells)} gave a good status without the text of a good answer" if cells else None


def _hidden_failure(trial: FaultTrial, settings: DrillSettings) -> str | None:
    cells = [cell for cell in _needing(trial, GOOD) if not cell.checks_text]
    is_out_of_reach = trial.fault in ("hang", "outage")
    return f"{_names(cells)} gave a good status with no answer from it" if cells and is_out_of_reach else None


def _retries(trial: FaultTrial, settings: DrillSettings) -> str | None:
    most = _MOST_LOAD if trial.dependency.is_counted_exactly else _MOST_ESTIMATED_LOAD
    # Retrying through a blip is what saves its requests.
    if trial.fault == "blip" or trial.load is None or trial.load <= most:
        return None
    return f"the service sent it {trial.load:.1f} times its usual load"


def _blip(trial: FaultTrial, settings: DrillSettings) -> str | None:
    cells = [cell for cell in trial.cells if cell.uses_dependency and not cell.is_probe and cell.share(GOOD) < HEALTHY]
    return (
        f"{_names(cells)} lost requests that a short wait would have saved" if cells and trial.fault == "blip" else None
    )


def _errors(trial: FaultTrial, settings: DrillSettings) -> str | None:
    cells = _needing(trial, ERROR)
    return f"{_names(cells)} failed with something other than 503 or 504" if cells else None


def _slow_recovery(trial: FaultTrial, settings: DrillSettings) -> str | None:
    is_slow = trial.recovery is not None and trial.recovery > _SLOW_RECOVERY
    return f"the service took {trial.recovery:g} s to recover after it" if is_slow else None


# The most harmful come first. Each has its kind, whether it fails the drill, how to see it, and what to do about it.
_RULES: list[tuple[str, bool, Callable[[FaultTrial, DrillSettings], str | None], str]] = [
    (
        "spread",
        True,
        _spread,
        "Calls to it hold the workers, the event loop or a pool that other routes need. Give them a timeout, limit "
        "how many may wait at once, and move blocking calls off the event loop.",
    ),
    (
        "no_recovery",
        True,
        _no_recovery,
        "Look for a pool that keeps dead connections, a client that never reconnects, or a queue with no limit.",
    ),
    (
        "probe",
        True,
        _probe,
        "A probe should report on this instance alone, and needs a free worker to answer. Otherwise one dependency "
        "takes every instance out of service together.",
    ),
    ("waiting", True, _waiting, "Give the request a deadline, and make each call to it stop by then."),
    (
        "probe_misses",
        False,
        _probe_misses,
        "Kubernetes' defaults allow that, since they act on three misses in a row, 10 s apart. Check yours if they "
        "are stricter.",
    ),
    ("wrong_text", False, _wrong_text, "Unless that is a fallback, answer 503, so that callers and monitors can tell."),
    (
        "hidden_failure",
        False,
        _hidden_failure,
        "That is a fallback, or a failure that callers and monitors cannot see. To tell which, give the route a "
        "`contains` in a plan file.",
    ),
    ("retries", False, _retries, "Retry in one layer only, with a budget, and stop calling it while it is down."),
    ("blip", False, _blip, "Retry calls that are safe to repeat, with backoff, for a few seconds."),
    ("errors", False, _errors, "Answer 503 or 504 when a dependency fails, so that callers know to try again."),
    ("slow_recovery", False, _slow_recovery, "Look for a queue of stale requests, or a breaker that stays open."),
]


def findings_of(trials: Iterable[FaultTrial], settings: DrillSettings) -> list[Finding]:
    by_dependency: dict[str, list[FaultTrial]] = {}
    for trial in trials:
        by_dependency.setdefault(trial.dependency.name, []).append(trial)
    findings = []
    for kind, is_failure, problem_of, fix in _RULES:
        for name, its_trials in by_dependency.items():
            problems = {trial.fault: problem for trial in its_trials if (problem := problem_of(trial, settings))}
            if problems:
                first, *others = problems
                also = f" Also seen in: {', '.join(others)}." if others else ""
                fault = "slowdown" if first == "slow" else first
                problem = f"In the {fault} of {name}, {problems[first]}.{also}"
                findings.append(Finding(kind, is_failure, name, tuple(problems), problem, fix))
    return findings


def blocking_call_in(warning: str, dependencies: Iterable[DependencyProfile]) -> Finding | None:
    """The finding for a line that `seawall run` printed, if that line reports a blocking call."""
    if (match := _BLOCKING_CALL.match(warning)) is None:
        return None
    # `seawall run` leaves ports 80 and 443 out of a name, and the drill does not.
    host = match["host"]
    name = next((each.name for each in dependencies if each.name in (f"{host}:80", f"{host}:443")), host)
    problem = f"At {match['place']}, a blocking call to {name} runs on the event loop."
    fix = (
        "When it hangs, every route and probe waits with it, and calls to it may still be refused for a while after "
        "it is back. Use an async client, or asyncio.to_thread()."
    )
    return Finding("blocking_call", False, name, (), problem, fix)
