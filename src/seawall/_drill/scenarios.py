"""What can be drilled, and the plan of each run: who is started, what is sent, and when things go wrong."""

from dataclasses import dataclass

from seawall._drill.scale import CALM_SECONDS, CAPACITY, USUAL_RATE, Scale

SLOWDOWN = 10
FLAKY_SHARE = 0.1
BLIP_SECONDS = 1.0
REDUCED_CAPACITY = CAPACITY // 2  # in a brownout, and under a quota
OVERLOAD_FACTORS = (2, 5)
TIMEOUTS_TO_SETTLE = 10
SECONDS_PAST_THE_TIMEOUT = 0.5

SEAWALL, TENACITY, UNPROTECTED = "Seawall", "tenacity", "unprotected"

SCENARIOS = {
    "slow": f"the dependency runs {SLOWDOWN} times slower",
    "outage": "the dependency answers every request with 503",
    "hang": "the dependency takes requests and answers none",
    "flaky": f"the dependency answers {FLAKY_SHARE:.0%} of requests with 503",
    "blip": "the dependency answers 503 while it restarts",
    "brownout": "the dependency's capacity halves",
    "quota": f"the dependency answers 429 beyond {REDUCED_CAPACITY} requests/s",
    "overload": f"a service gets {' and '.join(map(str, OVERLOAD_FACTORS))} times the load that it can serve",
}


@dataclass(frozen=True)
class Trial:
    """One comparison of two stacks. Times are seconds after measuring begins."""

    scenario: str
    scale: Scale
    overload_factor: int = 0

    @property
    def is_overload(self) -> bool:
        return self.scenario == "overload"

    @property
    def name(self) -> str:
        return f"overload {self.overload_factor}x" if self.is_overload else self.scenario

    @property
    def stacks(self) -> tuple[str, str]:
        return UNPROTECTED if self.is_overload else TENACITY, SEAWALL

    @property
    def rate(self) -> float:
        """Requests sent each second, from the onset."""
        return self.overload_factor * CAPACITY if self.is_overload else USUAL_RATE

    @property
    def onset(self) -> float:
        return min(CALM_SECONDS, self.scale.watch_for / 2)  # a brief drill has a brief lead-in

    @property
    def fault_for(self) -> float:
        """A blip is short enough that a request could wait for its end and still be served."""
        if self.scenario == "blip":
            return min(BLIP_SECONDS, self.scale.service_timeout / 2, self.scale.fault_for)
        return self.scale.fault_for

    @property
    def watch_from(self) -> float:
        """When the fault is mended, or when an overloaded service should have settled."""
        return self.onset + (TIMEOUTS_TO_SETTLE * self.scale.timeout if self.is_overload else self.fault_for)

    @property
    def end(self) -> float:
        return self.watch_from + self.scale.watch_for

    @property
    def trouble(self) -> str:
        return "overload" if self.is_overload else "fault"

    @property
    def trouble_ends(self) -> float:
        return self.end if self.is_overload else self.watch_from

    @property
    def in_time(self) -> float:
        """A 200 that takes longer than this is no success."""
        return self.scale.timeout if self.is_overload else self.scale.gateway_timeout

    @property
    def longest_wait(self) -> float:
        """The sender waits past `in_time`, to see the answers that come at the timeout and after it."""
        return self.in_time + SECONDS_PAST_THE_TIMEOUT

    @property
    def headline(self) -> str:
        if self.is_overload:
            return f"a service gets {self.overload_factor} times the load that it can serve"
        return f"{SCENARIOS[self.scenario]} for {self.fault_for:g} s"

    @property
    def setup(self) -> str:
        scale = self.scale
        serves = f"serves {CAPACITY}/s from a plain queue, in {1000 * scale.call_time:g} ms each"
        if self.is_overload:
            processes = f" It runs as {scale.callers} processes." if scale.callers > 1 else ""
            return (
                f"The load steps from {USUAL_RATE} to {self.rate:g} requests/s. The service {serves}.{processes} "
                f"Goodput is the answers that come within the timeout of {scale.timeout:g} s, as a share of capacity."
            )
        processes = f" The gateway and the service run as {scale.callers} processes each." if scale.callers > 1 else ""
        return (
            f"{USUAL_RATE} requests/s pass through a gateway and a service to a dependency that {serves}.{processes} "
            f"Both stacks have the same timeouts: {scale.gateway_timeout:g} s for the gateway, "
            f"{scale.service_timeout:g} s for the service, {scale.timeout:g} s for the dependency. "
            "With tenacity, the gateway and the service each make up to 3 attempts, and have no breaker. "
            "Seawall has its defaults: 3 attempts in one layer only, a retry budget and a breaker. "
            f"A load of 1x is the {USUAL_RATE}/s that are sent."
        )


def trials(scenario: str, scale: Scale) -> list[Trial]:
    if scenario == "overload":
        return [Trial(scenario, scale, factor) for factor in OVERLOAD_FACTORS]
    return [Trial(scenario, scale)]
