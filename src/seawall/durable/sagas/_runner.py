"""Takes a saga's message from the queue, and runs its steps until it ends or has to wait.

One write ends a step and begins the next. So a step is on record before it is called, and costs one statement.
"""

import contextlib
import dataclasses
import random
import time
import weakref
from functools import partial

import sqlalchemy as sa

from seawall._policies.retry import Retry
from seawall._util.events import emit
from seawall.durable._db.database import Database
from seawall.durable._db.sql import Row, to_milliseconds
from seawall.durable._message import Message
from seawall.durable._queue.consumer import Consumer, Job, LostLease, Postpone, RunnerResources
from seawall.durable._queue.poison import WORKER_LOST
from seawall.durable._worker.handlers import TransactionFactory
from seawall.durable._worker.threads import Threads
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction
from seawall.durable.sagas import _machine, _records, attempts
from seawall.durable.sagas._batcher import SagaBatcher
from seawall.durable.sagas._definition import Saga, StepFunction, can_run, context_for, is_async
from seawall.durable.sagas._machine import Action, Entry
from seawall.durable.sagas._records import Change, Stored
from seawall.durable.sagas.events import SagaStepEnded, announce

# After this long a saga goes back to the queue between two steps, so that a stopping worker begins no more of it.
_RUN_SECONDS = 1.0
_POSTPONEMENT = Retry(base=0.25, cap=5.0, jitter="additive")
# How long a saga of a newer version than any that this worker has waits for a deploy to bring a worker that has it.
LEASES_FOR_A_DEPLOY = 20


class _Overtaken(Exception):
    """Somebody changed the saga while a local step ran, so the step was rolled back."""


class SagaRunner(Consumer):
    """All versions of one saga. Its own attempts are for faults outside the steps: theirs are in the history."""

    kind = "saga"
    handles = True

    def __init__(self, database: Database, name: str, concurrency: int) -> None:
        super().__init__(
            _records.subscription_of(name), [], attempts=10, backoff=1, timeout=30, concurrency=concurrency
        )
        self.versions: dict[int, tuple[Saga, TransactionFactory | None]] = {}
        self._database = database
        self._bookkeepers: weakref.WeakKeyDictionary[Threads, SagaBatcher] = weakref.WeakKeyDictionary()

    async def deliver(self, message: Message, row: Row, job: Job, resources: RunnerResources) -> None:
        if resources.threads not in self._bookkeepers:
            self._bookkeepers[resources.threads] = SagaBatcher(self._database)
        books = self._bookkeepers[resources.threads]
        stored = await books.load(message.data["saga"])
        if stored is None or stored.message_id != message.id or stored.state in _records.ENDINGS:
            return
        saga, transaction = self.versions.get(stored.version, (None, None))
        if saga is not None and can_run(saga, stored.plan):
            await _Run(saga, transaction, stored, job.token, books, resources).go()
            return
        reason = self._why_not(stored, message)
        stuck = _records.change(stored, stored.history, Action("stuck", reason=reason), stored.now, holder=job.token)
        if not await books.apply(stuck):
            raise LostLease
        announce(stuck)

    def keeps_dead_letter(self, connection: sa.Connection, message: Message, error: str) -> bool:
        its_own = _records.sagas.c.id == message.data["saga"], _records.sagas.c.message_id == message.id
        _records.flag_stuck(connection, f"no worker could run it: {error}", *its_own)
        return True

    def _why_not(self, stored: Stored, message: Message) -> str:
        about = f"version {stored.version} of {stored.name}"
        if stored.version in self.versions:
            return f"the steps of {about} have changed since it began: register the old ones under that version"
        waited = (stored.now - to_milliseconds(message.time)) / 1000 if message.time else 0
        if stored.version > max(self.versions) and waited < LEASES_FOR_A_DEPLOY * self._database.lease:
            raise Postpone(f"this worker does not have {about}, and leaves it to a newer one")
        return f"{about} is not registered in the worker: register it again, and retry"


class _Run:
    """One saga in one worker's hands."""

    def __init__(
        self,
        saga: Saga,
        transaction: TransactionFactory | None,
        stored: Stored,
        token: str,
        books: SagaBatcher,
        resources: RunnerResources,
    ) -> None:
        self._saga, self._own_transaction, self._stored = saga, transaction, stored
        self._token, self._books, self._resources = token, books, resources
        self._message_id, self._read_at, self._began = stored.message_id, stored.now, time.monotonic()

    async def go(self) -> None:
        # The lease that ran out was the wait. On the same message, the queue can find a step that kills workers.
        lost = _machine.in_flight(self._stored.history)
        outcome = lost and dataclasses.replace(lost, kind="failed", detail=WORKER_LOST)
        await self._record(outcome)
        while self._stored.message_id == self._message_id and (began := _machine.in_flight(self._stored.history)):
            action = _machine.decide(self._stored.plan, _machine.ended(self._stored.history, None))
            if action.step is None or action.entry("began", began.at) != began:
                await self._record(None)  # cancelled since, and it was not called yet
                continue
            async with self._books.local_turns if action.step.local else contextlib.nullcontext():
                await self._attempt(action)

    async def _attempt(self, action: Action) -> None:
        assert action.step is not None
        stored, step = self._stored, self._saga.steps[action.step.name]
        function, timeout = step.function(action.undo), step.timeout
        if not step.planned.pivot and (left := self._time_left(action)) is not None:
            timeout = min(timeout, left)
        context = context_for(stored.name, stored.id, stored.nonce, stored.input, stored.history, action)
        committed: list[Change] = []
        local = None
        if step.planned.local:
            transaction = self._transaction(function, timeout)
            local = attempts.Local(transaction, partial(self._commit, transaction, action, stored, committed))
        try:
            result = await attempts.attempt(function, context, timeout, self._resources, local)
        except _Overtaken:
            await self._record(None)
        except Exception as error:
            outcome, asked = attempts.judge(action, error)
            if local and local.transaction.beginning:
                outcome = dataclasses.replace(outcome, kind="postponed")
            await self._record(outcome, self._backoff(action, outcome, asked))
        else:
            if committed:
                self._adopt(committed[0], action.entry("done"))
            else:
                await self._record(action.entry("done", result=result))

    def _transaction(self, function: StepFunction, timeout: float) -> HandlerTransaction:
        if self._own_transaction:
            return self._own_transaction(timeout)
        database = self._books.database
        return SessionTransaction(database.async_engine.sync_engine if is_async(function) else database.engine, timeout)

    def _commit(
        self, transaction: HandlerTransaction, action: Action, stored: Stored, committed: list[Change], result: object
    ) -> None:
        """In the step's thread, perhaps long after its timeout. Then `stored` is out of date, and nothing commits."""
        change = self._next(stored, action.entry("done", result=result))
        save, *rest = change.writes
        if not transaction.execute(save):
            raise _Overtaken
        for write in rest:
            transaction.execute(write)
        transaction.commit()
        committed.append(change)

    async def _record(self, outcome: Entry | None, backoff: float = 0) -> None:
        began = _machine.in_flight(self._stored.history)
        while not await self._books.apply(change := self._next(self._stored, outcome, backoff)):
            stored = await self._books.load(self._stored.id)
            if stored is None or (stored.holder != self._token and stored.message_id == self._message_id):
                raise LostLease
            self._stored = stored
            if stored.message_id != self._message_id or _machine.in_flight(stored.history) != began:
                return  # an operator has sent it on, or a local step did commit though we never heard so
        self._adopt(change, outcome)

    def _next(self, stored: Stored, outcome: Entry | None, backoff: float = 0) -> Change:
        now = self._now()
        history = _machine.ended(stored.history, outcome and dataclasses.replace(outcome, at=now))
        action = _machine.decide(stored.plan, history)
        if (left := self._time_left(action)) == 0:
            history = (*history, Entry("expired", now, detail="its deadline passed"))
            action, left = _machine.decide(stored.plan, history), None
        wake_in = None
        if action.is_call:
            if backoff and outcome and action.entry(outcome.kind, outcome.at, outcome.detail) == outcome:
                wake_in = min(backoff, left or backoff)
            elif outcome and outcome.kind == "done" and time.monotonic() - self._began > _RUN_SECONDS:
                wake_in = 0
            else:
                history = (*history, action.entry("began", now))
        return _records.change(stored, history, action, now, holder=self._token, wake_in=wake_in)

    def _adopt(self, change: Change, outcome: Entry | None) -> None:
        self._stored = saga = change.after
        if outcome and outcome.step and (began := _machine.in_flight(change.before.history)):
            seconds = max(0, self._now() - began.at) / 1000
            emit(SagaStepEnded(saga.name, saga.id, outcome.step, outcome.undo, outcome.kind, seconds, outcome.detail))
        announce(change)

    def _backoff(self, action: Action, outcome: Entry, asked: float) -> float:
        if outcome.kind == "postponed":
            times = _machine.ended(self._stored.history, outcome)[-1].times
            return _POSTPONEMENT.backoff(times, random.random(), asked)
        return self._saga.steps[outcome.step or ""].retry.backoff(action.attempt, random.random())

    def _time_left(self, action: Action) -> float | None:
        """Until the saga's deadline, if that has a say in this action."""
        if (deadline_at := self._stored.deadline_at) is None or action.state != "running" or action.committed:
            return None
        return max(0, deadline_at - self._now()) / 1000

    def _now(self) -> int:
        """By the database's clock, without asking it again."""
        return self._read_at + round((time.monotonic() - self._began) * 1000)
