"""Lays a saga out for its page: where each step stands, and each entry of its history on one time axis."""

from dataclasses import dataclass
from datetime import datetime

import humanize

from seawall._util.text import duration
from seawall.durable import SagaRecord
from seawall.durable._db.sql import to_datetime, to_milliseconds
from seawall.durable.sagas._machine import HistoryEntry, PlannedStep

# For each kind of entry, what is said of it and its colour.
_KINDS = {
    "began": ("in flight", "info"),
    "done": ("done", "ok"),
    "refused": ("refused", "warn"),
    "failed": ("failed", "bad"),
    "gave_up": ("gave up", "bad"),
    "postponed": ("postponed", "warn"),
    "retrying": ("failed, to be retried", "warn"),
    "waiting": ("began to wait", "info"),
    "timed_out": ("timed out", "bad"),
    "cancelled": ("cancelled", "warn"),
    "expired": ("ran out of time", "warn"),
    "retried": ("retried", "info"),
    "completed": ("closed as completed", "ok"),
    "compensated": ("closed as compensated", "ok"),
}
_NARROWEST_BAR = 0.8


@dataclass(frozen=True)
class StepView:
    step: PlannedStep
    label: str
    level: str
    is_current: bool


@dataclass(frozen=True)
class EntryView:
    """Its bar covers the time since the entry before. `left` and `width` are in percent of the whole history."""

    entry: HistoryEntry
    label: str
    level: str
    time: datetime
    after: str
    left: float
    width: float


def steps_of(saga: SagaRecord) -> list[StepView]:
    return [StepView(step, *_standing(saga, step), step.name == saga.step) for step in saga.plan]


def entries_of(saga: SagaRecord) -> list[EntryView]:
    start = before = to_milliseconds(saga.started_at)
    span = max([1, *(entry.at - start for entry in saga.history)])
    views = []
    for entry in saga.history:
        at = max(before, entry.at)
        width = max(_NARROWEST_BAR, 100 * (at - before) / span)
        left = min(100 - width, 100 * (before - start) / span)
        seconds = (at - start) / 1000
        after = duration(seconds) if seconds < 120 else humanize.naturaldelta(seconds)
        views.append(EntryView(entry, *_KINDS[entry.kind], to_datetime(at), after, round(left, 2), round(width, 2)))
        before = at
    return views


def _standing(saga: SagaRecord, step: PlannedStep) -> tuple[str, str]:
    if step.name == saga.step:
        if saga.state == "stuck":
            return "stuck", "bad"
        if saga.state == "compensating":
            return "being undone", "warn"
        return "waiting" if saga.waiting_for else "running", "info"
    last = next((entry for entry in reversed(saga.history) if entry.step == step.name), None)
    if last is None:
        return "not run", "none"
    label, level = _KINDS[last.kind]
    if last.undo:
        return ("undone", "undone") if last.kind == "done" else (f"undo {label}", level)
    return ("stopped", "none") if last.kind == "waiting" else (label, level)
