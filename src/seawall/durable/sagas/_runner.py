"""Takes a saga's message from the queue, and runs its steps until it ends or has to wait.

One write ends a step and begins the next. So a step is on record before it is called, and costs one statement.
"""

import contextlib
import dataclasses
import json
import math
import random
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util.events import emit
from seawall.durable._db.database import Database
from seawall.durable._db.schema import workers
from seawall.durable._db.sql import Now, Row, Write, to_milliseconds
from seawall.durable._message import Message
from seawall.durable._queue import retries
from seawall.durable._queue.consumer import Consumer, Job, LeftToOthers, LostLease, RunnerResources
from seawall.durable._queue.poison import WORKER_LOST
from seawall.durable._queue.rows import digest
from seawall.durable._worker.handlers import TransactionFactory
from seawall.durable._worker.marker import Marker
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction
from seawall.durable.sagas import _machine, _records, attempts
from seawall.durable.sagas._batcher import Batchers, SagaBatcher
from seawall.durable.sagas._definition import Saga, Step, StepFunction, context_for, is_async, plan_of, shape_of
from seawall.durable.sagas._machine import Action, HistoryEntry
from seawall.durable.sagas._records import Change, Receipt, Stored, Timer
from seawall.durable.sagas.events import SagaStepEnded, announce

# After this long a saga goes back to the queue between two steps, so that a stopping worker begins no more of it.
_RUN_SECONDS = 1.0
_POSTPONEMENT = Retry(base=0.25, cap=5.0, jitter="additive")
# How long a saga of a newer version than any that this worker has waits for a deploy to bring a worker that has it.
LEASES_FOR_A_DEPLOY = 20

_PARTLY_COMMITTED = (
    "it committed some of its writes by itself, and did not finish. Another attempt would repeat them: "
    "undo them and retry the saga, or finish its work and resolve it"
)


class _Overtaken(Exception):
    """Somebody changed the saga while a local step ran, so the step was rolled back."""


class SagaRunner(Consumer):
    """All versions of one saga. The queue retries only faults outside the steps, whose attempts are in the history."""

    kind = "saga"
    handles = True

    def __init__(self, database: Database, name: str, concurrency: int) -> None:
        super().__init__(
            _records.subscription_of(name), [], attempts=None, backoff=1, timeout=30, concurrency=concurrency
        )
        self.versions: dict[int, tuple[Saga, TransactionFactory | None]] = {}
        self._database = database
        self._batchers = Batchers(database)

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        batcher = self._batchers.of(resources)
        stored = await batcher.load(message.data["saga"])
        if stored is None:
            return
        if stored.message_id == message.id and stored.state not in _records.ENDINGS:
            saga, transaction = self.versions.get(stored.version, (None, None))
            if saga is not None and shape_of(plan_of(saga)) == shape_of(stored.plan):
                run = _Run(saga, transaction, stored, job.token, batcher, resources)
                stored, job.setback = await run.go(), run.setback
            else:
                stored = await self._turn_down(stored, message, job.token, resources)
        job.receipt = Receipt(stored.id, stored.revision, message.id)

    def lost_commits(self, connection: sa.Connection, jobs: Sequence[Job]) -> Iterable[Job]:
        return _records.lost_commits(connection, jobs)

    def keeps_dead_letter(self, connection: sa.Connection, message: Message, error: str) -> bool:
        its_own = _records.sagas.c.id == message.data["saga"], _records.sagas.c.message_id == message.id
        _records.flag_stuck(connection, f"no worker could run it: {error}", *its_own)
        return True

    def describe(self) -> dict[str, object]:
        plans = [_fingerprint(version, plan_of(saga)) for version, (saga, _) in self.versions.items()]
        return super().describe() | {"versions": sorted(self.versions), "plans": plans}

    async def _turn_down(self, stored: Stored, message: Message, token: str, resources: RunnerResources) -> Stored:
        """For a saga whose steps this worker does not have. It is stuck, unless another worker has them."""
        plan = _fingerprint(stored.version, stored.plan)
        others = await self._database.call(resources.threads, "read", partial(live_workers_of, stored.name))
        if any(plan in each.get("plans", ()) for each in others):
            about = f"version {stored.version} of {stored.name} (plan {plan})"
            raise LeftToOthers(f"this worker leaves {about} to another that has it")
        reason = self._why_not(stored, message)
        stuck = _records.change(stored, stored.history, Action("stuck", reason=reason), stored.now, holder=token)
        if not await self._batchers.of(resources).apply(stuck):
            raise LostLease
        announce(stuck)
        return stuck.after

    def _why_not(self, stored: Stored, message: Message) -> str:
        about = f"version {stored.version} of {stored.name}"
        if stored.version in self.versions:
            return f"the steps of {about} have changed since it began: register the old ones under that version"
        sent_at = to_milliseconds(message.time) if message.time else stored.now
        waited = (stored.now - max(sent_at, min(stored.wakes_at or 0, stored.now))) / 1000
        if stored.version > max(self.versions) and waited < LEASES_FOR_A_DEPLOY * self._database.lease:
            raise LeftToOthers(f"this worker does not have {about}, and leaves it to a newer one")
        return f"{about} is not registered in the worker: register it again, and retry"


def live_workers_of(name: str, connection: sa.Connection) -> list[dict[str, Any]]:
    """What `SagaRunner.describe` returned, in each live worker that has this saga."""
    described = map(
        json.loads, connection.scalars(sa.select(workers.c.subscriptions).where(workers.c.expires_at > Now()))
    )
    return [about for each in described if (about := each.get(_records.subscription_of(name)))]


def _fingerprint(version: int, plan: _machine.Plan) -> str:
    return digest(str(version), json.dumps(shape_of(plan)))[:16]


class _Run:
    """One delivery of a saga's message. It is over when the saga ends, is stuck, or has another message."""

    def __init__(
        self,
        saga: Saga,
        transaction: TransactionFactory | None,
        stored: Stored,
        token: str,
        batcher: SagaBatcher,
        resources: RunnerResources,
    ) -> None:
        self._saga, self._own_transaction, self._stored = saga, transaction, stored
        self._token, self._batcher, self._resources = token, batcher, resources
        self._message_id, self._read_at, self._began = stored.message_id, stored.now, time.monotonic()
        self._outcomes: set[_machine.Kind] = set()

    @property
    def setback(self) -> Literal["failed", "postponed"] | None:
        """See `Job.setback`. None if the saga has got any further."""
        if not self._outcomes or self._stored.state not in _records.UNDER_WAY:
            return None
        if self._outcomes <= set(_machine.USES_NO_ATTEMPT):
            return "postponed"
        return "failed" if self._outcomes == {"failed"} else None

    async def go(self) -> Stored:
        """Returns the saga as this run leaves it."""
        # A step in flight has lost its worker. It is retried at once, since the lease took time to run out. The
        # message stays the same, so that the queue can tell when a step keeps killing workers.
        lost = _machine.in_flight(self._stored.history)
        outcome = lost and dataclasses.replace(lost, kind="failed", detail=WORKER_LOST)
        if not (outcome and await self._stop_if_partly_committed(outcome)):
            await self._record(outcome)
        while self._stored.message_id == self._message_id:
            if self._stored.waiting_for:
                await self._check_wait(self._stored.waiting_for)
                continue
            if (began := _machine.in_flight(self._stored.history)) is None:
                break
            action = _machine.decide(self._stored.plan, _machine.ended(self._stored.history, None))
            if action.step is None or action.entry("began", began.at) != began:
                await self._record(None)  # cancelled since, and it was not called yet
                continue
            async with self._batcher.local_slots if action.step.local else contextlib.nullcontext():
                await self._attempt(action)
        return self._stored

    async def _check_wait(self, name: str) -> None:
        """End the wait if it is over, and otherwise set a timer. That the saga waits is on record already."""
        action, now = _machine.decide(self._stored.plan, self._stored.history), self._now()
        assert action.step is not None and action.waits_until is not None and self._stored.wakes_at is not None
        needs_signal = action.step.waits_for == "signal"
        if needs_signal and (data := await self._batcher.signal(self._stored.id, name)) is not None:
            await self._record(action.entry("done", result=json.loads(data)))
        elif now < action.waits_until:
            await self._record(None, pause=max(1, self._stored.wakes_at - now) / 1000)
        elif needs_signal:
            await self._record(action.entry("timed_out", detail=f"no signal came within {action.step.seconds:,g} s"))
        else:
            await self._record(action.entry("done"))

    async def _attempt(self, action: Action) -> None:
        assert action.step is not None
        stored, step = self._stored, self._saga._steps[action.step.name]
        function, timeout = step.function(action.undo), step.timeout
        if not step.planned.pivot and (left := self._time_left(action)) is not None:
            timeout = min(timeout, left)
        context = context_for(stored.name, stored.id, stored.nonce, stored.input, stored.history, action)
        written: list[Change] = []  # what a local step has tried to commit
        local = None
        if step.planned.local:
            # The commit of an attempt that timed out may have arrived after that attempt was recorded.
            has_run = any(
                (each.step, each.undo) == (action.step.name, action.undo) and each.kind != "began"
                for each in stored.history
            )
            if has_run and await self._stop_if_partly_committed(action.entry("failed")):
                return
            transaction = self._transaction(function, timeout)
            transaction.marker = self._marker(action.step.name, action.undo)
            local = attempts.Local(transaction, partial(self._commit, transaction, action, stored, written))
        try:
            result = await attempts.attempt(function, context, timeout, self._resources, local)
        except _Overtaken:
            if not await self._stop_if_partly_committed(action.entry("failed", detail="the saga changed meanwhile")):
                await self._record(None)
        except Exception as error:
            outcome, asked = attempts.judge(action, error)
            if written and await self._has_committed(written[0]):
                self._adopt(written[0], action.entry("done", detail=f"after its commit, {outcome.detail}"))
                return
            if await self._stop_if_partly_committed(outcome):
                return
            if local and (
                local.transaction.beginning or (isinstance(error, TimeoutError) and local.transaction.was_kept_waiting)
            ):
                outcome = dataclasses.replace(outcome, kind="postponed")
            if step.retries_by_age(action) and (
                outcome.kind == "postponed" or (outcome.kind == "failed" and retries.is_transient(error))
            ):
                await self._retry_by_age(step, outcome, asked or retries.retry_after_of(error))
            else:
                await self._record(outcome, self._backoff(action, outcome, asked))
        else:
            if written:
                self._adopt(written[0], action.entry("done"))
            else:
                await self._record(action.entry("done", result=result))

    async def _has_committed(self, change: Change) -> bool:
        """A local step can raise after its commit, as when a commit hook fails."""
        stored = await self._batcher.load(self._stored.id)
        return stored is not None and stored.holder == self._token and stored.history == change.after.history

    async def _stop_if_partly_committed(self, failure: HistoryEntry) -> bool:
        """If the step is local and has committed by itself, record that in place of its failure. The saga is stuck."""
        if failure.step is None or not self._saga._steps[failure.step].planned.local:
            return False
        if deletes := await self._batcher.committed(self._marker(failure.step, failure.undo)):
            detail = f"{_PARTLY_COMMITTED} ({failure.detail})" if failure.detail else _PARTLY_COMMITTED
            outcome = dataclasses.replace(failure, kind="gave_up", detail=detail, final=False, partial=True)
            await self._record(outcome, also=deletes)
        return bool(deletes)

    def _marker(self, step: str, undo: bool) -> Marker:
        return Marker(self._batcher.database.dialect, digest(self._stored.nonce, step, str(undo)))

    async def _retry_by_age(self, step: Step, outcome: HistoryEntry, asked: float) -> None:
        now, retrying = self._now(), dataclasses.replace(outcome, kind="retrying")
        outage = _machine.ended(self._stored.history, dataclasses.replace(retrying, at=now))[-1]
        if (age := (now - outage.at) / 1000) >= step.retry_for:
            await self._record(dataclasses.replace(outcome, kind="gave_up"))
        elif outcome.kind == "postponed":
            await self._record(retrying, retries.postponement(age, random.random(), asked))
        else:
            # An open circuit adds many quick failures, so the backoff also has to be in step with the outage's age.
            failures = min(outage.times, 1 + int(math.log2(1 + age / step.retry.base)))
            await self._record(retrying, step.retry.backoff(failures, random.random(), asked or None))

    def _transaction(self, function: StepFunction, timeout: float) -> HandlerTransaction:
        if self._own_transaction:
            return self._own_transaction(timeout)
        database = self._batcher.database
        engine = database.async_engine.sync_engine if is_async(function) else database.engine
        return SessionTransaction(engine, timeout, limit=database.connection_limit(engine))

    def _commit(
        self, transaction: HandlerTransaction, action: Action, stored: Stored, written: list[Change], result: object
    ) -> None:
        """Runs in the step's thread. If the step has timed out, `stored` is out of date, and nothing commits."""
        change = self._next(stored, action.entry("done", result=result))
        save, *rest = change.writes
        if not transaction.execute(save):
            raise _Overtaken
        for write in rest:
            transaction.execute(write)
        written.append(change)
        transaction.commit()

    async def _record(self, outcome: HistoryEntry | None, pause: float = 0, also: Sequence[Write] = ()) -> None:
        """Save the outcome, and begin what follows. A retry or a wait is first given back to the queue for `pause`."""
        began = _machine.in_flight(self._stored.history)
        while not await self._batcher.apply(change := self._next(self._stored, outcome, pause, also)):
            stored = await self._batcher.load(self._stored.id)
            if stored is None or (stored.holder != self._token and stored.message_id == self._message_id):
                raise LostLease
            self._stored = stored
            if stored.message_id != self._message_id or _machine.in_flight(stored.history) != began:
                return  # An operator or a signal has taken over, or a local step's commit went unanswered.
        self._adopt(change, outcome)

    def _next(
        self, stored: Stored, outcome: HistoryEntry | None, pause: float = 0, also: Sequence[Write] = ()
    ) -> Change:
        now = self._now()
        history = _machine.ended(stored.history, outcome and dataclasses.replace(outcome, at=now))
        action = _machine.decide(stored.plan, history)
        if (left := self._time_left(action)) == 0:
            history = (*history, HistoryEntry("expired", now, detail="its deadline passed"))
            action, left = _machine.decide(stored.plan, history), None
        timer = None
        if action.is_call and action.step:
            if action.step.waits_for:
                if action.waiting_since is None:
                    history = (*history, action.entry("waiting", now))
                    action = _machine.decide(stored.plan, history)
                elif pause:
                    timer = Timer(pause)
            elif pause and outcome and action.entry(outcome.kind, outcome.at, outcome.detail) == outcome:
                timer = Timer(min(pause, left or pause), failure=history[-1])
            elif outcome and outcome.kind == "done" and time.monotonic() - self._began > _RUN_SECONDS:
                timer = Timer()
            else:
                history = (*history, action.entry("began", now))
        change = _records.change(stored, history, action, now, holder=self._token, timer=timer)
        return change._replace(writes=(*change.writes, *also)) if also else change

    def _adopt(self, change: Change, outcome: HistoryEntry | None) -> None:
        self._stored = saga = change.after
        if outcome:
            self._outcomes.add(outcome.kind)
        if outcome and outcome.step and (began := _machine.in_flight(change.before.history)):
            seconds = max(0, self._now() - began.at) / 1000
            kind = "postponed" if outcome.kind == "retrying" else outcome.kind
            emit(SagaStepEnded(saga.name, saga.id, outcome.step, outcome.undo, kind, seconds, outcome.detail))
        announce(change)

    def _backoff(self, action: Action, outcome: HistoryEntry, asked: float) -> float:
        if outcome.kind == "postponed":
            times = _machine.ended(self._stored.history, outcome)[-1].times
            return _POSTPONEMENT.backoff(times, random.random(), asked)
        return self._saga._steps[outcome.step or ""].retry.backoff(action.attempt, random.random())

    def _time_left(self, action: Action) -> float | None:
        """Seconds until the saga's deadline, or None if the deadline does not apply to this action."""
        if (deadline_at := self._stored.deadline_at) is None or action.state != "running" or action.committed:
            return None
        return max(0, deadline_at - self._now()) / 1000

    def _now(self) -> int:
        """By the database's clock, without asking it again."""
        return self._read_at + round((time.monotonic() - self._began) * 1000)
