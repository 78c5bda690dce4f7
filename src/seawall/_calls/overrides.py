"""The overrides in force in this process, by which an operator forces a breaker or switches retries off.

Each has an expiry, so that none outlives its incident.
"""

import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, get_args

from seawall._calls.settings import checked_name
from seawall._util import clock, events, validation
from seawall._util.forks import after_fork
from seawall._util.text import duration

Action = Literal["open", "closed", "no-retry"]

LONGEST = 7 * 86_400.0
_LONGEST_REASON = 500
_MOST_OVERRIDES = 10_000


@dataclass(frozen=True, kw_only=True)
class Override:
    """`source` is "code" or "fleet"."""

    dependency: str
    action: Action
    reason: str
    ends_at: float
    source: str

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.ends_at - clock.now())

    def lift(self) -> None:
        """End it now. One that has since been replaced or has expired is left alone."""
        _remove(self, "was lifted")


@dataclass(frozen=True)
class OverrideChanged(events.Event):
    """`change` is "is set", "was lifted" or "has expired"."""

    dependency: str
    override: Override
    change: str

    level = logging.WARNING

    @property
    def _log_group(self) -> Hashable:
        return self.dependency, self.override.action, self.change

    def __str__(self) -> str:
        override = self.override
        lasting = f" for {duration(override.seconds_left)}" if self.change == "is set" else ""
        what = f"the {override.source} override '{override.action}' {self.change}{lasting}"
        return f"{self.dependency}: {what}; reason: {override.reason}"


def subject(action: Action) -> str:
    """Overrides of one subject contradict each other, so the newest counts."""
    return "retries" if action == "no-retry" else "breaker"


# By dependency, subject and source. Replaced whole, so it is read without a lock; a healthy call only sees it empty.
active: dict[tuple[str, str, str], Override] = {}
_lock = threading.RLock()


def override(dependency: str, action: Action, *, lasting: validation.Duration, reason: str) -> Override:
    """Force the breaker "open" or "closed", or set "no-retry", for each dependency of this name in this process."""
    return put(checked_override(dependency, action, lasting, reason, "code"))


def checked_override(
    dependency: str, action: Action, lasting: validation.Duration, reason: str, source: str
) -> Override:
    validation.one_of("an override's action", action, get_args(Action))
    if (seconds := validation.seconds("an override's duration", lasting)) > LONGEST:
        raise ValueError("an override lasts at most 7 days: change the settings for anything longer")
    if not isinstance(reason, str) or not reason.strip() or len(reason) > _LONGEST_REASON:
        raise ValueError(f"an override needs a reason, of at most {_LONGEST_REASON} characters")
    return Override(
        dependency=checked_name(dependency), action=action, reason=reason, ends_at=clock.now() + seconds, source=source
    )


def put(new: Override) -> Override:
    global active
    if len(overrides()) >= _MOST_OVERRIDES:
        raise ValueError(f"there are {_MOST_OVERRIDES} overrides already")
    with _lock:
        active = {**{key: old for key, old in active.items() if key != _key(new)}, _key(new): new}
    events.emit(OverrideChanged(new.dependency, new, "is set"))
    return new


def overrides() -> list[Override]:
    """The overrides in force in this process, oldest first."""
    for override in active.values():
        if not override.seconds_left:
            _remove(override, "has expired")
    return list(active.values())


def in_force(dependency: str, about: Literal["breaker", "retries"]) -> Override | None:
    if not active:
        return None
    found = [each for each in overrides() if each.dependency == dependency and subject(each.action) == about]
    return found[-1] if found else None


def _key(override: Override) -> tuple[str, str, str]:
    return override.dependency, subject(override.action), override.source


def _remove(override: Override, change: str) -> None:
    global active
    with _lock:
        if active.get(_key(override)) is not override:
            return
        active = {key: other for key, other in active.items() if other is not override}
    events.emit(OverrideChanged(override.dependency, override, change))


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


after_fork(_renew_lock)
