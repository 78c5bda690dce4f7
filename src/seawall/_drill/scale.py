"""How big a drill is. Every rate, timeout and phase follows from here, and is the same for both stacks."""

from dataclasses import dataclass

CAPACITY = 100  # requests a second
USUAL_RATE = 80
CALM_SECONDS = 2.0  # measured, before anything goes wrong


@dataclass(frozen=True)
class Scale:
    """In seconds, but for `callers`: how many copies of each calling process run, each with its own state."""

    call_time: float = 0.05
    callers: int = 1
    fault_for: float = 5.0
    watch_for: float = 8.0

    @property
    def timeout(self) -> float:
        """For one attempt at the dependency: ten call times, within what people really set."""
        return round(min(max(10 * self.call_time, 0.1), 2.0), 3)

    @property
    def service_timeout(self) -> float:
        """For a request to the service. It leaves room for three attempts and their backoff."""
        return round(3 * self.timeout + 0.5, 3)

    @property
    def gateway_timeout(self) -> float:
        return round(1.5 * self.service_timeout, 3)
