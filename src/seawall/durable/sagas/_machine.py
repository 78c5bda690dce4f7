"""What a saga does next, as a pure function of its plan and its history. No I/O, no clock, none of the user's code.

Plans and entries are stored as JSON under their field names, which therefore can never change.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

State = Literal["running", "completed", "compensating", "compensated", "stuck"]
Ending = Literal["completed", "compensated"]
Kind = Literal[
    "began",  # written before an attempt and replaced by its end, so that a crash leaves a trace
    "done",
    "refused",  # StepFailed: this attempt had no effect
    "failed",  # it may have had an effect, and an attempt is used
    "gave_up",  # as failed, and no retry can help
    "postponed",  # as failed, but no attempt is used
    "retrying",  # a transient failure where the saga cannot turn back: it is retried by age, and no attempt is used
    "waiting",  # a wait or a sleep has begun
    "timed_out",  # the wait's signal did not come in time
    "cancelled",
    "expired",
    "retried",  # an operator gave the step its attempts anew
    "completed",  # this and the next: an operator closed the saga
    "compensated",
]

# Postponements use one attempt once they have lasted this many milliseconds, so an open circuit ends a step at last.
_POSTPONED_FOR_AN_ATTEMPT = 300_000
USES_NO_ATTEMPT = ("postponed", "retrying")
_OUTCOME_UNKNOWN = ("began", "failed", "gave_up", *USES_NO_ATTEMPT)


@dataclass(frozen=True, slots=True)
class PlannedStep:
    """A step as it was when its saga began. A wait or a sleep has `waits_for`, and lasts at most `seconds`."""

    name: str
    attempts: int
    undo_attempts: int  # 0 if it has no undo
    pivot: bool = False
    local: bool = False
    waits_for: Literal["signal", "time"] | None = None
    seconds: float | None = None

    @property
    def decides(self) -> bool:
        """Whether it is too late to cancel while it is in flight. A local pivot can still be rolled back."""
        return self.pivot and not self.local


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One thing that happened. `at` is in milliseconds since 1970.

    Failures in a row that use no attempt make one entry, with the time of the first: `times` counts them. A `final`
    refusal says that the earlier attempts had no effect either. A `partial` failure is that of a local step which had
    committed some of its writes by itself.
    """

    kind: Kind
    at: int = 0
    step: str | None = None
    undo: bool = False
    detail: str | None = None
    result: Any = None
    by_hand: bool = False
    times: int = 1
    final: bool = False
    partial: bool = False


Plan = Sequence[PlannedStep]
History = tuple[HistoryEntry, ...]


@dataclass(frozen=True, slots=True)
class Action:
    """What comes next: `step` or its undo, unless the saga is stuck or has ended.

    `committed` says that the saga can no longer turn back. `waiting_since` is when the step's wait began, if it has.
    """

    state: State
    step: PlannedStep | None = None
    undo: bool = False
    attempt: int = 1
    committed: bool = False
    reason: str | None = None
    waiting_since: int | None = None

    @property
    def waits_until(self) -> int | None:
        if self.step is None or self.step.seconds is None or self.waiting_since is None:
            return None
        return self.waiting_since + round(self.step.seconds * 1000)

    @property
    def cannot_turn_back(self) -> bool:
        """Whether the saga would be stuck if this call failed for good."""
        return self.undo or self.committed or bool(self.step and self.step.decides and not self.step.undo_attempts)

    @property
    def is_call(self) -> bool:
        return self.state in ("running", "compensating")

    def entry(self, kind: Kind, at: int = 0, detail: str | None = None, result: object = None) -> HistoryEntry:
        return HistoryEntry(kind, at, self.step.name if self.step else None, self.undo, detail, result)


@dataclass(slots=True)
class _StepTally:
    """What the history says of one step, or of its undo."""

    done: bool = False
    refused: bool = False
    gave_up: bool = False
    in_doubt: bool = False
    is_partial: bool = False
    failures: int = 0
    retries: int = 0
    waiting_since: int | None = None
    error: str | None = None

    @property
    def attempt(self) -> int:
        return self.failures + self.retries + 1

    def add(self, entry: HistoryEntry) -> None:
        if entry.kind == "retried":
            self.refused, self.gave_up, self.failures, self.retries, self.waiting_since = False, False, 0, 0, None
            self.is_partial = False
            return
        self.is_partial = entry.partial or (self.is_partial and not entry.final)
        self.done |= entry.kind == "done"
        self.refused |= entry.kind == "refused"
        self.gave_up |= entry.kind in ("gave_up", "timed_out")
        # A plain refusal does not clear the doubt: an earlier attempt may have happened, or be on its way.
        self.in_doubt = not entry.final and (self.in_doubt or entry.kind in _OUTCOME_UNKNOWN)
        self.failures += entry.kind == "failed"
        if entry.kind == "retrying":
            self.retries += entry.times
        elif entry.kind == "waiting":
            self.waiting_since = entry.at
        self.error = entry.detail or self.error

    def are_retries_exhausted(self, attempts: int) -> bool:
        return self.refused or self.gave_up or self.failures >= attempts


def decide(plan: Plan, history: History) -> Action:
    tallies: defaultdict[tuple[str, bool], _StepTally] = defaultdict(_StepTally)
    stopped: str | None = None
    for entry in history:
        if entry.kind == "completed" or entry.kind == "compensated":
            return Action(entry.kind, reason=f"closed by hand: {entry.detail}")
        if entry.kind in ("cancelled", "expired"):
            stopped = stopped or entry.detail or entry.kind
        elif entry.step is not None:
            tallies[entry.step, entry.undo].add(entry)

    done = [step for step in plan if tallies[step.name, False].done]
    past_pivot = any(step.pivot for step in done)
    if len(done) == len(plan):
        return Action("completed", committed=True) if past_pivot or not stopped else _back(done, tallies, stopped)

    step = plan[len(done)]
    tally = tallies[step.name, False]
    if tally.is_partial:
        # A retry would repeat its writes, and its undo is meant for all of them.
        return Action("stuck", step, committed=past_pivot or step.pivot, reason=f"{step.name} failed: {tally.error}")
    # A local step's writes commit with its "done" entry, so without that entry it had no effect.
    in_doubt = tally.in_doubt and not step.local
    maybe_past_pivot = step.pivot and in_doubt and not step.undo_attempts
    committed, spent = past_pivot or maybe_past_pivot, tally.are_retries_exhausted(step.attempts)
    if not spent and (committed or not stopped):
        return Action("running", step, attempt=tally.attempt, committed=committed, waiting_since=tally.waiting_since)
    failed = "timed out" if step.waits_for else "failed"
    if committed:
        what = f"{failed} after the pivot" if past_pivot else "is the pivot, and nobody knows whether it happened"
        return Action("stuck", step, committed=True, reason=f"{step.name} {what}: {tally.error}")
    reason = stopped or f"{step.name} {'was refused' if tally.refused else failed}: {tally.error}"
    return _back([*done, step] if in_doubt else done, tallies, reason)


def _back(steps: Plan, tallies: defaultdict[tuple[str, bool], _StepTally], reason: str) -> Action:
    for step in reversed(steps):
        tally = tallies[step.name, True]
        if step.undo_attempts and not tally.done:
            if tally.are_retries_exhausted(step.undo_attempts):
                return Action("stuck", step, undo=True, reason=f"the undo of {step.name} failed: {tally.error}")
            return Action("compensating", step, undo=True, attempt=tally.attempt, reason=reason)
    return Action("compensated", reason=reason)


def in_flight(history: History) -> HistoryEntry | None:
    return next((entry for entry in reversed(history) if entry.kind == "began"), None)


def ended(history: History, outcome: HistoryEntry | None) -> History:
    """The history with the attempt in flight replaced by its outcome. Like failures in a row may share an entry."""
    rest = tuple(entry for entry in history if entry.kind != "began")
    if outcome is None:
        return rest
    last = rest[-1] if rest and outcome.kind in USES_NO_ATTEMPT else None
    if last and (last.kind, last.step, last.undo) == (outcome.kind, outcome.step, outcome.undo):
        if outcome.kind == "postponed" and outcome.at - last.at >= _POSTPONED_FOR_AN_ATTEMPT:
            return (*rest, replace(outcome, kind="failed"))
        return (*rest[:-1], replace(outcome, at=last.at, times=last.times + 1))
    return (*rest, outcome)


def results(history: History) -> dict[str, Any]:
    return {entry.step: entry.result for entry in history if entry.kind == "done" and entry.step and not entry.undo}
