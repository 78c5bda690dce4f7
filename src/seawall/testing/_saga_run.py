"""One run of a saga under one schedule of faults. `_sagas.py` chooses the schedules."""

import asyncio
import contextvars
import inspect
import itertools
import json
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from seawall._calls.deadlines import deadline
from seawall._util.exports import export_errors
from seawall._util.extras import needs_extra
from seawall.durable import Saga, SagaRecord, StepContext, Store
from seawall.durable._db.sql import Write
from seawall.durable._message import dump_data
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction
from seawall.durable.sagas import _machine, attempts
from seawall.durable.sagas._definition import StepFunction, context_for, is_async, plan_of
from seawall.durable.sagas._machine import Action, History, HistoryEntry, PlannedStep
from seawall.durable.sagas._records import sagas

with needs_extra("durable"):
    import sqlalchemy as sa

FAULTS = {
    "refusal": "is refused, with no effect",
    "outage": "fails every attempt, with no effect",
    "timeout": "has its effect, but every attempt times out",
    "crash_before": "is cut off by a crash before its effect",
    "crash_after": "is cut off by a crash after its effect",
    "duplicate": "is delivered twice",
    "late": "times out every attempt, and lands only after its undo",
    "straggler": "is retried, and the first attempt lands only after its undo, or at the end",
    "cancel": "is in flight when the saga is cancelled",
}
WAIT_FAULTS = {
    "early": "is signalled before the step ahead of it has ended",
    "twice": "is signalled twice",
    "late": "is signalled only after its timeout",
    "never": "is never signalled",
    "cancel": "is still waiting when the saga is cancelled",
}
_FOR_UNDOS = ("outage", "crash_before", "crash_after", "duplicate")
_NOT_FOR_LOCAL_STEPS = ("duplicate", "late", "straggler")  # the transaction's fence rules them out

Schedule = Mapping[str, str]  # from "charge" or "undo charge" to a key of FAULTS, or of WAIT_FAULTS
Signals = Mapping[str, object]  # from a wait's name to the signal's data, or to a function that returns it
Invariant = Callable[[SagaRecord], object]


class BrokenSaga(AssertionError):
    """`schedule` holds the faults that broke it. Pass it as `only=` to run that one alone."""

    def __init__(self, message: str, schedule: Schedule | None = None) -> None:
        super().__init__(message)
        self.schedule = dict(schedule or {})


class Caller:
    """Calls the user's functions from an async test."""

    def __init__(self, store: Store | None) -> None:
        # A Django project's store moves plain functions off the event loop, where the ORM refuses to run.
        self._to_async = getattr(store, "to_async", None)

    async def call(self, function: Callable[[], Any]) -> Any:
        """The result of a plain or an async function."""
        if self._to_async is None or inspect.iscoroutinefunction(function):
            result = function()
        else:
            result = await self._to_async(function)()
        return await self._wait_for(result) if inspect.isawaitable(result) else result

    async def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return await awaitable


class BlockingCaller(Caller):
    """Calls the user's functions from a plain test. The event loop runs only while an async one does."""

    def __init__(self, runner: asyncio.Runner) -> None:
        super().__init__(None)
        self._runner = runner

    async def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        return self._runner.run(super()._wait_for(awaitable), context=contextvars.copy_context())


class SagaRun:
    """One run of the saga. Where a fault leaves it stuck, this plays the operator who mends the fault and retries."""

    def __init__(
        self, saga: Saga, input: object, schedule: Schedule, store: Store | None, signals: Signals, calls: Caller
    ) -> None:
        self._calls, self._signals = calls, signals
        self._signalled: dict[str, object] = {}
        self._late_signals: list[PlannedStep] = []
        self._saga, self._input, self._schedule, self._store = saga, input, schedule, store
        self._id, self._faults = uuid.uuid4().hex, dict(schedule)
        self._history: History = ()
        self._met: dict[str, Sequence[str]] = {}
        self._late_calls: list[tuple[Action, StepContext]] = []
        self._story: list[str] = []
        self._last_error: Exception | None = None
        self._happened: dict[str, HistoryEntry] = {}

    @property
    def possible(self) -> set[tuple[str, str]]:
        return {(call, fault) for call, faults in self._met.items() for fault in faults}

    def with_one_more_fault(self) -> Iterator[Schedule]:
        """Only on calls after the last that has one, so that each schedule comes up once."""
        calls = list(self._met)
        for call in calls[max((calls.index(each) + 1 for each in self._schedule), default=0) :]:
            yield from ({**self._schedule, call: fault} for fault in self._met[call])

    async def run(self) -> SagaRecord:
        plan = plan_of(self._saga)
        while (action := _machine.decide(plan, self._history)).step is not None:
            if action.step.waits_for:
                await self._wait(action, action.step)
            elif action.is_call:
                await self._attempt(action)
            elif action.step.pivot and not action.undo and self._history[-1].kind == "refused":
                await self._land(action.step.name)
                truth = self._happened.get(_name(action), replace(action.entry("refused"), final=True))
                self._note(truth, f"stuck on {_name(action)}; an operator finds that it was {truth.kind}")
            elif self._faults.pop(_name(action), None):
                self._note(action.entry("retried"), f"stuck on {_name(action)}; an operator mends that, and retries")
            else:
                raise self.broken(f"the saga is stuck, and not by the fault: {action.reason}") from self._last_error
        await self._land(None)
        for wait in self._late_signals:
            await self._send_signal(wait, self._history, "after the saga has ended")
        meant = action.state == "completed" or any(entry.kind == "refused" for entry in self._history)
        if not self._schedule and not meant:
            raise self.broken(
                f"the saga turned back, though no step was refused: {action.reason}"
            ) from self._last_error
        now = datetime.now(UTC)
        return SagaRecord(
            id=self._id,
            name=self._saga.name,
            version=self._saga.version,
            state=action.state,
            reason=action.reason,
            input=self._input,
            results=_machine.results(self._history),
            plan=plan,
            history=self._history,
            started_at=now,
            deadline=None,
            ended_at=now,
            key_prefix=self._id,
        )

    async def check(self, invariant: Invariant, record: SagaRecord) -> None:
        try:
            holds = await self._calls.call(partial(invariant, record))
        except Exception as error:
            raise self.broken(f"the saga is {record.state}, and the invariant raised {error!r}") from error
        if holds is not None and not holds:
            raise self.broken(f"the saga is {record.state}, and the invariant returned {holds!r}")

    def broken(self, what: str) -> BrokenSaga:
        waits = {step.name for step in plan_of(self._saga) if step.waits_for}
        faults = [
            f"{call} {(WAIT_FAULTS if call in waits else FAULTS)[fault]}" for call, fault in self._schedule.items()
        ]
        lines = [f"{self._saga.name} breaks when {', and '.join(faults) or 'nothing fails'}:", *self._story, what]
        return BrokenSaga("\n  ".join(lines) + f"\nTo run it alone: only={dict(self._schedule)!r}", self._schedule)

    async def _wait(self, action: Action, wait: PlannedStep) -> None:
        possible = [*WAIT_FAULTS] if wait.waits_for == "signal" else ["cancel"]
        # After the pivot a timeout leaves the saga stuck until the signal comes, so it always has to come.
        self._met[wait.name] = [each for each in possible if not (action.committed and each in ("never", "cancel"))]
        fault = self._faults.get(wait.name)
        if fault == "cancel":
            self._note(HistoryEntry("cancelled"), f"cancelled during {wait.name}")
        elif wait.waits_for == "time":
            self._note(action.entry("done"), f"{wait.name}: slept")
        elif fault in ("late", "never") and action.is_call:
            self._note(action.entry("timed_out", detail="no signal came"), f"{wait.name}: timed out")
            self._late_signals += [wait] * (fault == "late" and not action.committed)
        else:
            if wait.name not in self._signalled:
                await self._send_signal(wait, self._history, "late" if fault == "late" else "in time")
            if fault == "twice":
                await self._send_signal(wait, self._history, "again")
            self._note(action.entry("done", result=self._signalled[wait.name]), f"{wait.name}: done")

    async def _offer_early_signal(self, done: HistoryEntry) -> None:
        """A step has had its effect. If a wait comes next, its signal may come before the saga hears of that effect."""
        plan = plan_of(self._saga)
        for step, wait in itertools.pairwise(plan):
            if step.name == done.step and wait.waits_for == "signal" and wait.name not in self._signalled:
                self._met.setdefault(wait.name, ["early"])
                if self._faults.get(wait.name) == "early":
                    await self._send_signal(wait, (*self._history, done), "early")

    async def _send_signal(self, wait: PlannedStep, history: History, when: str) -> None:
        data = self._signals.get(wait.name)
        hint = "" if wait.name in self._signals else ", with no data since signals= has none"
        self._story.append(f"{wait.name} is signalled {when}{hint}")
        if callable(data):
            context = context_for(self._saga.name, self._id, self._id, self._input, history, Action("running", wait))
            try:
                data = await self._calls.call(partial(data, context))
            except Exception as error:
                raise self.broken(f"the sender of {wait.name} raised {error!r}") from error
        self._signalled.setdefault(wait.name, json.loads(dump_data(data, attempts.MAX_RESULT_BYTES)))

    async def _attempt(self, action: Action) -> None:
        assert action.step is not None
        name, first = _name(action), _name(action) not in self._met
        ruled_out = (
            *_NOT_FOR_LOCAL_STEPS * action.step.local,
            *("cancel",) * (action.committed or action.step.decides),
        )
        self._met.setdefault(name, [each for each in (_FOR_UNDOS if action.undo else FAULTS) if each not in ruled_out])
        fault = self._faults.get(name)
        if fault not in ("refusal", "outage", "timeout", "late"):
            fault = fault if first else None  # the others strike only the first attempt
        context = self._context(action)
        rolled_back = fault == "cancel" and action.step.local
        if fault in ("timeout", "crash_after", "duplicate") or rolled_back:
            await self._call(action, context, commit=False)
        elif fault in ("late", "straggler") and first:
            self._late_calls.append((action, context))
        if fault == "cancel":
            self._note(HistoryEntry("cancelled"), f"cancelled during {name}")
        if rolled_back:
            return

        if fault in (None, "duplicate", "cancel"):
            outcome = await self._call(action, self._context(action), commit=True)
        elif fault == "refusal":
            outcome = action.entry("refused", detail="by the schedule")
        else:
            # More than two attempts that end alike would tell nothing new.
            outcome = action.entry("gave_up" if action.attempt > 1 else "failed", detail=fault)
        detail = f" ({outcome.detail})" if outcome.detail else f" ({fault})" if fault else ""
        self._note(outcome, f"{name}: {outcome.kind.replace('_', ' ')}{detail}")
        if action.undo and outcome.kind == "done":
            await self._land(action.step.name)

    def _context(self, action: Action) -> StepContext:
        return context_for(self._saga.name, self._id, self._id, self._input, self._history, action)

    async def _land(self, step: str | None) -> None:
        for late in [each for each in self._late_calls if step in (None, each[1].step)]:
            self._late_calls.remove(late)
            outcome = await self._call(*late, commit=False)
            self._story.append(f"{late[1].step} lands late: {outcome.kind.replace('_', ' ')}")

    async def _call(self, action: Action, context: StepContext, *, commit: bool) -> HistoryEntry:
        step = self._saga._steps[context.step]
        function, local = step.function(action.undo), None
        if step.planned.local and self._store is not None:
            transaction = _transaction_for(self._store, self._saga, function, step.timeout)
            local = attempts.Local(transaction, lambda _: _commit(transaction) if commit else None)
        try:
            with deadline(step.timeout):
                call = partial(_call_async, step.timeout) if is_async(function) else attempts.call
                result = await self._calls.call(partial(call, function, context, local))
        except AssertionError as error:  # a fake's own check, which must not pass for a failure of the step
            raise self.broken(f"{_name(action)} raised {error!r}") from error
        except Exception as error:
            self._last_error, (outcome, _) = error, attempts.judge(action, error)
            # No time passes here, so a circuit would never close.
            return replace(outcome, kind="failed") if outcome.kind == "postponed" else outcome
        self._happened[_name(action)] = done = action.entry("done", result=result)
        if not action.undo and (commit or local is None):
            await self._offer_early_signal(done)
        return done

    def _note(self, entry: HistoryEntry, line: str) -> None:
        self._history += (entry,)
        if self._story[-1:] != [line]:
            self._story.append(line)


def _name(action: Action) -> str:
    return f"{'undo ' * action.undo}{action.step.name if action.step else ''}"


async def _call_async(timeout: float, function: Any, context: StepContext, local: attempts.Local | None) -> object:
    async with asyncio.timeout(timeout):
        return await attempts.call_async(function, context, local)


def _transaction_for(store: Store, saga: Saga, function: StepFunction, timeout: float) -> HandlerTransaction:
    """The kind of transaction in which a worker would run this local step."""
    runner = store.sagas._runners.get(saga.name)
    _, factory = runner.versions.get(saga.version, (None, None)) if runner else (None, None)
    if factory := factory or getattr(store, "local_step_transaction", None):
        return factory(timeout)
    return SessionTransaction(store.async_engine.sync_engine if is_async(function) else store.engine, timeout)


def _commit(transaction: HandlerTransaction) -> None:
    """As a worker does, it writes the progress last. Here that changes no row, and only flushes the session."""
    transaction.execute(Write(sa.update(sagas).where(sa.false()), {"revision": 0}))
    transaction.commit()


export_errors("seawall.testing", BrokenSaga)
