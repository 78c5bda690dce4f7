"""All that a drill found, as JSON and in the words that the terminal and the page share."""

from dataclasses import asdict, dataclass, field
from typing import Any

from seawall._drill.figures import in_words
from seawall._drill.service.findings import Finding, findings_of
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.scoring import GOOD, OUTCOMES, DependencyProfile, FaultTrial, RouteScore
from seawall._drill.service.settings import BARE, PROTECTED, DrillSettings

_STACK_KEYS = {BARE: "bare", PROTECTED: "protected"}


@dataclass
class DrillReport:
    settings: DrillSettings
    routes: list[PlannedRoute]
    dependencies: list[DependencyProfile] = field(default_factory=list)
    trials: list[FaultTrial] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Only `seawall run` sees them, but they are the service's own, and so count in each run.
    blocking_calls: list[Finding] = field(default_factory=list)

    def trials_of(self, dependency: DependencyProfile, fault: str) -> list[FaultTrial]:
        """One for each run."""
        return [trial for trial in self.trials if trial.dependency == dependency and trial.fault == fault]

    def findings(self, stack: str | None = None) -> list[Finding]:
        """The last run is the one that is judged: with `--timeout`, that is the one under `seawall run`."""
        stack = stack or self.settings.stacks[-1]
        measured = findings_of((trial for trial in self.trials if trial.stack == stack), self.settings)
        # A blocking call is the likely cause of other advice, so it comes before that.
        return sorted([*self.blocking_calls, *measured], key=lambda finding: not finding.fails)

    @property
    def met(self) -> bool:
        return not any(finding.fails for finding in self.findings())

    @property
    def verdict(self) -> str:
        def failures(stack: str) -> str:
            count = sum(finding.fails for finding in self.findings(stack))
            return {0: "no failure", 1: "1 failure"}.get(count, f"{count} failures")

        word = "Passed" if self.met else "Failed"
        if self.settings.timeout is None:
            return f"{word}: the service has {failures(BARE)}."
        return f"{word}: the service has {failures(PROTECTED)} under seawall run, and {failures(BARE)} as it is."

    @property
    def next_step(self) -> str | None:
        if self.met or self.settings.timeout is not None:
            return None
        return f"To see what seawall run fixes with no edit, drill again with --timeout {self.settings.within:g}."

    @property
    def all_notes(self) -> list[str]:
        blocked = [
            f"{name} is not on this machine, so it got no traffic. To drill it, add --allow {name}"
            for name in self.blocked
        ]
        return [*blocked, *self.notes]

    def as_json(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "met": self.met,
            "within": settings.within,
            "timeout": settings.timeout,
            "routes": [{"name": route.name, "rate": route.rate, "probe": route.is_probe} for route in self.routes],
            "dependencies": list(map(asdict, self.dependencies)),
            "blocked": self.blocked,
            "runs": {
                _STACK_KEYS[stack]: {
                    "trials": [self._trial_as_json(trial) for trial in self.trials if trial.stack == stack],
                    "findings": list(map(asdict, self.findings(stack))),
                }
                for stack in settings.stacks
            },
            "notes": self.notes,
        }

    def _trial_as_json(self, trial: FaultTrial) -> dict[str, Any]:
        return {
            "dependency": trial.dependency.name,
            "fault": trial.fault,
            "seconds": self.settings.length(trial.fault),
            "load": trial.load,
            "load_is_exact": trial.dependency.is_counted_exactly,
            "recovery": trial.recovery,
            "probes_stayed_right": trial.probes_stayed_right,
            "routes": {
                cell.route: {
                    "uses_dependency": cell.uses_dependency,
                    "served": round(cell.share(GOOD), 4),
                    "outcomes": cell.counts,
                    "worst_wait": cell.worst_wait,
                    "gave_up": cell.gave_up,
                    "probe_misses": cell.probe_misses and asdict(cell.probe_misses),
                }
                for cell in trial.cells
            },
        }

    def totals(self, trial: FaultTrial) -> dict[str, tuple[str, bool]]:
        """The figures of a whole trial: for each label, its words and whether it is a failure."""
        about = "" if trial.dependency.is_counted_exactly else "about "
        load = "-" if trial.load is None else about + in_words(trial.load, "times")
        recovery = f"not in {self.settings.longest_watch:g} s" if trial.recovery is None else f"{trial.recovery:g} s"
        totals = {"Load on it": (load, False), "Recovery": (recovery, trial.recovery is None)}
        if (right := trial.probes_stayed_right) is not None:
            has_misses = any(cell.probe_misses and cell.probe_misses.count for cell in trial.cells)
            totals["Probes"] = (("right, with misses" if has_misses else "right") if right else "wrong", not right)
        return totals


def wait_in_words(cell: RouteScore) -> str:
    seconds = in_words(cell.worst_wait if cell.worst_wait < 1 else round(cell.worst_wait, 1), "seconds")
    return f"over {seconds}" if cell.gave_up else seconds


def failures_in_words(cell: RouteScore) -> list[str]:
    return [f"{cell.share(name):.0%} {words}" for name, words in OUTCOMES.items() if name != GOOD and cell.counts[name]]
