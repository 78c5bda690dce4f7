"""A dependency's settings, checked and with "auto" worked out."""

from dataclasses import dataclass
from typing import Literal

from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.retry import Retry
from seawall._util import validation


def checked_name(name: object) -> str:
    return validation.label("a dependency's name", name)


@dataclass(frozen=True, init=False)
class Settings:
    name: str
    timeout: float
    total_timeout: float
    retry: Retry | None
    breaker: Breaker | None
    bulkhead: Bulkhead | None
    observe_only: bool
    hedge: bool
    total_is_automatic: bool

    def __init__(
        self,
        name: str,
        timeout: validation.Duration,
        total_timeout: validation.Duration | Literal["auto"] | None,
        retry: Retry | None,
        breaker: Breaker | None,
        bulkhead: Bulkhead | None,
        observe_only: bool,
        hedge: bool = False,
    ) -> None:
        checked_name(name)
        for value, kind in ((retry, Retry), (breaker, Breaker), (bulkhead, Bulkhead)):
            if value is not None and not isinstance(value, kind):
                setting = kind.__name__.lower()
                raise TypeError(f"{name}: {setting} must be seawall.{kind.__name__}(...) or None, not {value!r}")
        timeout = validation.seconds(f"{name}: timeout", timeout)
        # Every wait has a bound, so None cannot lift this one.
        if total_timeout in ("auto", None):
            total = timeout * (retry.attempts if retry else 1)
            total += (retry._room_for_waits() if retry else 0) + (bulkhead._longest_wait(timeout) if bulkhead else 0)
        else:
            total = validation.seconds(f"{name}: total_timeout", total_timeout)
        validation.set_fields(
            self,
            name=name,
            timeout=timeout,
            total_timeout=total,
            hedge=validation.flag(f"{name}: hedge", hedge),
            total_is_automatic=total_timeout in ("auto", None),
            retry=retry,
            breaker=breaker,
            bulkhead=bulkhead,
            observe_only=validation.flag(f"{name}: observe_only", observe_only),
        )
