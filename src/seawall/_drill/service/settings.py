"""The faults that a dependency can be given, how long each lasts, and everything else that the user chose."""

from dataclasses import dataclass

from seawall._drill.errors import DrillError
from seawall._drill.scenarios import BLIP_SECONDS, SECONDS_PAST_THE_TIMEOUT

FAULTS = {
    "hang": "takes connections and answers nothing",
    "outage": "drops its connections and refuses new ones",
    "blip": "is down for a moment, as in a restart",
    "slow": "sends every reply late",
}
BARE, PROTECTED = "as it is", "seawall run"

USUAL_RATE = 4.0
USUAL_WAIT = 5.0
USUAL_DELAY = 0.25

# How long a fault lasts, in multiples of the user's wait. A hang needs time to use up the workers.
_FAULT_LENGTHS = {"hang": 4, "outage": 2, "slow": 3}
_LEAST_WATCH = 10.0
# Long enough to hold a request to the slowest route.
_LEAST_SCORED = 1.0


@dataclass(frozen=True)
class DrillSettings:
    """`within` is how long a user waits. With a `timeout`, a second run goes under `seawall run`."""

    command: tuple[str, ...]
    faults: tuple[str, ...] = tuple(FAULTS)
    within: float = USUAL_WAIT
    timeout: float | None = None
    slow_by: float = USUAL_DELAY
    fault_for: float | None = None
    watch_for: float | None = None
    allow: tuple[str, ...] = ()
    allow_libraries: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if any(round(self.scored_for(fault, self.in_time), 6) < _LEAST_SCORED for fault in self.faults):
            raise DrillError(
                f"--fault-for must be at least {self.in_time + _LEAST_SCORED:g} s, since the last {self.in_time:g} s "
                "of a fault are not scored. Or lower --within."
            )

    @property
    def stacks(self) -> tuple[str, ...]:
        return (BARE,) if self.timeout is None else (BARE, PROTECTED)

    @property
    def in_time(self) -> float:
        """A little over `within`, so that an answer which is given at a deadline of `within` counts."""
        return self.within + SECONDS_PAST_THE_TIMEOUT

    @property
    def longest_watch(self) -> float:
        """How long the service gets to recover."""
        return self.watch_for or max(_LEAST_WATCH, 3 * self.within)

    def length(self, fault: str) -> float:
        if fault == "blip":
            return BLIP_SECONDS
        return self.fault_for or max(_FAULT_LENGTHS[fault] * self.within, self.in_time + 2 * _LEAST_SCORED)

    def scored_for(self, fault: str, wait: float) -> float:
        """A request that is due near the end of a fault is saved by the mend, and so says nothing of the service.

        `wait` is how long its sender waits. A blip is the exception: there, lasting until the mend is what is tested.
        """
        return self.length(fault) - (0 if fault == "blip" else wait)

    def describe(self, fault: str) -> str:
        what = f"sends every reply {self.slow_by:g} s late" if fault == "slow" else FAULTS[fault]
        return f"the dependency {what}, for {self.length(fault):g} s"
