"""The settings of the circuit breaker. Its state machine is in `admission/circuit.py`."""

from dataclasses import dataclass
from typing import Literal

from seawall._policies.trips import Consecutive, FailureCount, FailureRate, Trip
from seawall._util import validation

State = Literal["closed", "open", "half_open"]

# Restarts and failovers last up to about two seconds, and a probe must then notice that they are over.
AUTOMATIC_WAIT = 4.0


@dataclass(frozen=True, init=False)
class Breaker:
    """When to stop calling (`trip`), for how long (`open_for`), and how many `probes` may then try at once.

    For the first `wait` seconds of an outage, calls wait for it to end. With `wait=0` they fail at once, as they do
    with an explicit `trip` or `open_for`.
    """

    trip: Trip
    open_for: float | Literal["auto"]
    probes: int
    wait: float | Literal["auto"]

    def __init__(
        self,
        trip: Trip = "auto",
        open_for: validation.Duration | Literal["auto"] = "auto",
        probes: int = 1,
        wait: validation.Duration | Literal["auto"] = "auto",
    ) -> None:
        if trip != "auto" and not isinstance(trip, Consecutive | FailureCount | FailureRate):
            raise ValueError(f'Breaker trip must be "auto", Consecutive, FailureCount or FailureRate, not {trip!r}')
        validation.set_fields(
            self,
            trip=trip,
            open_for="auto" if open_for == "auto" else validation.seconds("Breaker open_for", open_for),
            probes=validation.count("Breaker probes", probes),
            wait="auto" if wait == "auto" else validation.seconds("Breaker wait", wait, allow_zero=True),
        )
        if self.wait not in ("auto", 0) and not self._is_automatic:
            raise ValueError("a Breaker with trip= or open_for= refuses at once while it is open, so it takes no wait=")

    @property
    def _is_automatic(self) -> bool:
        return self.trip == "auto" and self.open_for == "auto"

    @property
    def _longest_wait(self) -> float:
        """How long into an outage calls go on waiting for it to end."""
        if not self._is_automatic:
            return 0.0
        return AUTOMATIC_WAIT if self.wait == "auto" else self.wait
