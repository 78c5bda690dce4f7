"""`store.sagas`: the sagas that this process knows, and what a caller or an operator can do with those stored."""

import asyncio
import contextlib
import dataclasses
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, get_args

import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall._calls.deadlines import time_left
from seawall._util import validation
from seawall._util.validation import Duration
from seawall.durable import hooks
from seawall.durable._db.database import Database
from seawall.durable._db.index_reads import distinct_values
from seawall.durable._db.sql import Write, refuse_autocommit
from seawall.durable._message import InvalidMessage, check_name, dump_data
from seawall.durable._queue.consumer import Consumer
from seawall.durable._worker.handlers import TransactionFactory
from seawall.durable.sagas import _machine, _records, _signals
from seawall.durable.sagas._batcher import Batchers
from seawall.durable.sagas._definition import Saga, SagaError, check_deadline, is_async, plan_of, seal
from seawall.durable.sagas._machine import Action, HistoryEntry, State
from seawall.durable.sagas._records import SagaRecord, Start, Stored, Timer, sagas
from seawall.durable.sagas._runner import SagaRunner
from seawall.durable.sagas.attempts import MAX_RESULT_BYTES
from seawall.durable.sagas.events import announce

Resolution = Literal["done", "refused", "completed", "compensated"]
# A filter may also ask for "waiting": the running sagas that are in a wait or a sleep.
StateFilter = State | Literal["waiting"] | None

_MAX_NOTE = 1000
_FIRST_LOOK, _SLOWEST_LOOK = 0.005, 0.2
# A waiting caller keeps this much of its own deadline, to say that the saga goes on.
_TIME_TO_ANSWER = 0.1


class Sagas:
    def __init__(
        self, database: Database, add_consumer: Callable[[Consumer], None], wake: Callable[[], None], max_bytes: int
    ) -> None:
        self._database, self._add_consumer, self._wake, self._max_bytes = database, add_consumer, wake, max_bytes
        self._runners: dict[str, SagaRunner] = {}
        self._takes_signals = False

    def register(self, saga: Saga, concurrency: int, transaction: TransactionFactory | None) -> None:
        if not isinstance(saga, Saga):
            raise TypeError(f"only a Saga can be registered, not a {type(saga).__name__}")
        seal(saga)
        for name, step in saga._steps.items():
            if transaction and step.planned.local and (is_async(step.forward) or is_async(step.function(undo=True))):
                raise TypeError(f"the step {name!r} has a transaction of its own kind, so it must be a plain def")
        if saga.name not in self._runners:
            self._add_consumer(runner := SagaRunner(self._database, saga.name, concurrency))
            self._runners[saga.name] = runner
        runner = self._runners[saga.name]
        if saga.version in runner.versions:
            raise ValueError(f"version {saga.version} of the saga {saga.name!r} is registered already")
        runner.concurrency = max(runner.concurrency, validation.count("concurrency", concurrency))
        runner.versions[saga.version] = saga, transaction
        if not self._takes_signals and _waits_for_a_signal(saga):
            self._add_consumer(_signals.SignalRunner(Batchers(self._database)))
            self._takes_signals = True

    def starting(
        self,
        saga: Saga,
        input: object = None,
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Start:
        """The two statements that `store.start` runs, for a connection that is not SQLAlchemy's."""
        if not isinstance(saga, Saga):
            raise TypeError(f"only a Saga can be started, not a {type(saga).__name__}")
        versions = self._runners[saga.name].versions if saga.name in self._runners else {}
        if saga.version not in versions or versions[saga.version][0] is not saga:
            raise ValueError(f"{saga!r} is not registered: call store.register() with it first")
        headers = dict(headers or {})
        for hook in hooks.on_publish:
            hook(headers)
        id, seconds = str(uuid.uuid4()) if id is None else id, check_deadline(deadline) or saga.deadline
        start = _records.start(self._database.dialect, saga, id, input, headers, seconds, self._max_bytes)
        if _waits_for_a_signal(saga):
            _signals.check_can_be_signalled(self._database.dialect, id)
        return start

    def signalling(self, id: str, name: str, data: object = None) -> tuple[Write, Write]:
        """The two statements that `store.signal` runs, for a connection that is not SQLAlchemy's."""
        return _signals.writes(self._database.dialect, id, name, data)

    def _insert(self, tx: Session | sa.Connection, start: Start) -> bool:
        """Add the saga's row and its message. False if this saga has been started before."""
        refuse_autocommit(tx, start.writes[0].statement, "the saga")
        if _records.insert(tx, self._database.dialect, start):
            return True
        taken = sa.select(sagas.c.id, sagas.c.name, sagas.c.input).where(sagas.c.id == start.id)
        if first := tx.execute(taken).first():
            start.check_is_repeat(*first)
        return False

    def get(self, id: str, wait: Duration = 0) -> SagaRecord:
        pauses, record = _pauses(_give_up_at(wait)), self._read(id)
        while record.state in _records.UNDER_WAY and (pause := next(pauses, 0)):
            time.sleep(pause)
            record = self._read(id)
        return record

    async def _aget(self, id: str, wait: Duration = 0) -> SagaRecord:
        give_up = _give_up_at(wait)
        pauses, record = _pauses(give_up), await asyncio.wait_for(self._aread(id), self._database.timeout)
        with contextlib.suppress(TimeoutError):  # a slow look must not cost the caller its answer
            async with asyncio.timeout(give_up - time.monotonic() + _TIME_TO_ANSWER / 2):
                while record.state in _records.UNDER_WAY and (pause := next(pauses, 0)):
                    await asyncio.sleep(pause)
                    record = await self._aread(id)
        return record

    def list(
        self, *, state: StateFilter = None, name: str | None = None, limit: int = 100, offset: int = 0
    ) -> list[SagaRecord]:
        """The latest first."""
        end = offset + validation.count("limit", limit)
        latest = sa.select(sagas.c.started_at, sagas.c.id).order_by(sagas.c.started_at.desc(), sagas.c.id.desc())
        with self._database.open("browse") as connection:
            parts = [latest.where(*each).limit(end) for each in _index_ranges(connection, state, name)]
            found = sorted((tuple(row) for part in parts for row in connection.execute(part)), reverse=True)
            rows = _records.read_all(connection, self._database.dialect, [id for _, id in found[offset:end]])
        return [_records.for_listing(row) for row in rows if row is not None]

    def ids(self, *, state: StateFilter = None, name: str | None = None) -> Sequence[str]:
        """The earliest first."""
        chosen = sa.select(sagas.c.id).where(*_matching(state, name)).order_by(sagas.c.started_at)
        with self._database.open("read") as connection:
            return connection.scalars(chosen).all()

    def count(self, *, state: StateFilter = None, name: str | None = None) -> int:
        counted = sa.select(sa.func.count()).select_from(sagas).where(*_matching(state, name))
        with self._database.open("read") as connection:
            return connection.scalars(counted).one()

    def cancel(self, id: str, reason: str | None = None) -> SagaRecord:
        """Have it turn back. A step in flight ends first. Raises `SagaError` if it is too late for that."""
        detail = "cancelled" if reason is None else f"cancelled: {check_name('reason', reason, _MAX_NOTE)}"

        def cancelled(stored: Stored, action: Action) -> HistoryEntry | None:
            if action.state == "completed":
                raise SagaError(f"the saga {id} has completed, so it cannot be cancelled")
            if action.committed:
                raise SagaError(f"the saga {id} has reached its pivot, so it only goes forward")
            if action.state == "running" and action.step and action.step.decides and _machine.in_flight(stored.history):
                raise SagaError(f"the saga {id} has its pivot in flight: if that succeeds, it only goes forward")
            is_turning_back = action.undo or action.state == "compensated"
            return None if is_turning_back else HistoryEntry("cancelled", detail=detail)

        return self._amend(id, cancelled)

    def retry(self, id: str) -> SagaRecord:
        """Restart a stuck saga. The step that it is stuck on gets all its attempts, or its whole wait, again."""

        def retried(stored: Stored, action: Action) -> HistoryEntry:
            _must_be_stuck(stored)
            return action.entry("retried") if action.state == "stuck" else HistoryEntry("retried")

        return self._amend(id, retried)

    def resolve(self, id: str, note: str, *, outcome: Resolution = "done", result: object = None) -> SagaRecord:
        """Say what has been settled by hand in a stuck saga.

        `done`: the step or undo that it is stuck on has happened, and returned `result`. `refused`: its pivot did not
        happen. It goes on from there. `completed` and `compensated` close it, and nothing more is run.
        """
        if outcome not in get_args(Resolution):
            raise ValueError(f"outcome must be one of {', '.join(get_args(Resolution))}, not {outcome!r}")
        note, result = check_name("note", note, _MAX_NOTE), json.loads(dump_data(result, MAX_RESULT_BYTES))

        def resolved(stored: Stored, action: Action) -> HistoryEntry:
            _must_be_stuck(stored)
            if outcome in _records.ENDINGS:
                return HistoryEntry(outcome, detail=note)
            if action.state != "stuck" or action.step is None:
                raise SagaError(f"the saga {id} is stuck on no step: retry it, or close it as completed or compensated")
            if outcome == "refused" and (action.undo or not action.step.pivot):
                raise SagaError(f"only a pivot can be resolved as refused, and here {action.reason}")
            return dataclasses.replace(action.entry(outcome, detail=note, result=result), final=outcome == "refused")

        return self._amend(id, resolved)

    def _read(self, id: str) -> SagaRecord:
        with self._database.open("read") as connection:
            return _load(connection, id).record()

    async def _aread(self, id: str) -> SagaRecord:
        return await asyncio.to_thread(self._read, id)

    def _amend(self, id: str, make: Callable[[Stored, Action], HistoryEntry | None]) -> SagaRecord:
        applied = False
        while not applied:  # The write loses to a worker that has just recorded a step.
            with self._database.open("write") as connection:
                stored = _load(connection, id)
                if (entry := make(stored, _machine.decide(stored.plan, stored.history))) is None:
                    return stored.record()
                history = (*stored.history, dataclasses.replace(entry, at=stored.now, by_hand=True))
                action = _machine.decide(stored.plan, history)
                # The worker that has a step in flight will see the entry when it writes down how that ended.
                in_hand = stored.state != "stuck" and _machine.in_flight(history) is not None
                if in_hand and not action.is_call:
                    action = Action("compensating", reason=action.reason)
                timer = Timer() if action.is_call and not in_hand else None
                change = _records.change(stored, history, action, stored.now, holder=stored.holder, timer=timer)
                applied = _records.apply(connection, change._replace(drops_message=not in_hand))
        self._wake()
        announce(change)
        return change.after.record()


def _waits_for_a_signal(saga: Saga) -> bool:
    return any(step.waits_for == "signal" for step in plan_of(saga))


def _load(connection: sa.Connection, id: str) -> Stored:
    try:
        check_name("id", id)
    except InvalidMessage as error:
        raise SagaError(f"there is no such saga: {error}") from None
    if (stored := _records.load(connection, id)) is None:
        raise SagaError(f"there is no saga {id!r}: its start has not committed, or it ended long ago and was purged")
    return stored


def _must_be_stuck(stored: Stored) -> None:
    if stored.state != "stuck":
        raise SagaError(f"the saga {stored.id} is {stored.state}, not stuck")


def _matching(state: StateFilter, name: str | None) -> list[sa.ColumnElement[bool]]:
    if state == "waiting":
        return [*_matching("running", name), sagas.c.waiting_for.is_not(None)]
    if state not in (None, *get_args(State)):
        raise ValueError(f"state must be one of {', '.join(get_args(State))} or waiting, not {state!r}")
    return [column == value for column, value in ((sagas.c.state, state), (sagas.c.name, name)) if value is not None]


def _index_ranges(
    connection: sa.Connection, state: StateFilter, name: str | None
) -> list[list[sa.ColumnElement[bool]]]:
    """The filter, split into conditions under each of which an index has the sagas in the order of their starts."""
    if state is None and name is None:
        return [[]]
    _matching(state, name)  # An unknown state is refused even if there are no sagas.
    names = distinct_values(connection, sagas.c.name) if name is None else [name]
    states = get_args(State) if state is None else [state]
    return [_matching(each_state, each_name) for each_state in states for each_name in names]


def _give_up_at(wait: Duration) -> float:
    seconds, left = validation.seconds("wait", wait, allow_zero=True), time_left()
    return time.monotonic() + (seconds if left is None else min(seconds, left - _TIME_TO_ANSWER))


def _pauses(give_up: float) -> Iterator[float]:
    pause = _FIRST_LOOK
    while (left := give_up - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(1.5 * pause, _SLOWEST_LOOK)
