"""A saga as a row. What the table holds must open in every later release.

Each change names the `revision` that it follows, so of two writers one loses and nothing needs a lock. A saga that is
under way has one message in the queue, named by `message_id`, which tells a worker to look at the saga. Any other
message for it is stale, and is dropped.
"""

import dataclasses
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall.durable._db import schema
from seawall.durable._db.causes import error_columns
from seawall.durable._db.sql import (
    Dialect,
    Now,
    Row,
    Select,
    Write,
    constant,
    delete_by_keys,
    dialect_of,
    for_keys,
    force_index,
    in_list,
    insert_if_new,
    number,
    to_datetime,
)
from seawall.durable._message import DEFAULT_MAX_BYTES, Message, check_name, dump_data, dump_headers, to_json
from seawall.durable._queue import failure_history, rows
from seawall.durable._queue.consumer import Job
from seawall.durable.sagas import _machine
from seawall.durable.sagas._definition import Saga, SagaError, plan_of
from seawall.durable.sagas._machine import Action, History, HistoryEntry, PlannedStep, State

UNDER_WAY = ("running", "compensating")
ENDINGS = ("completed", "compensated")

sagas = schema.table(
    "sagas",
    sa.Column("id", schema.NAME, primary_key=True),
    sa.Column("name", sa.String(64), nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("nonce", sa.String(32), nullable=False),  # in its idempotency keys, since an id may be used again
    sa.Column("input", schema.TEXT, nullable=False),
    sa.Column("headers", schema.TEXT),
    sa.Column("plan", schema.TEXT, nullable=False),
    sa.Column("history", schema.TEXT, nullable=False),
    sa.Column("state", sa.String(16), nullable=False),
    sa.Column("reason", schema.TEXT),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("message_id", sa.String(32), nullable=False),
    sa.Column("holder", sa.String(32)),  # the lease of the worker that wrote last
    sa.Column("started_at", sa.BigInteger, nullable=False),
    sa.Column("deadline_ms", sa.BigInteger),  # counted from started_at
    sa.Column("ended_at", sa.BigInteger),
    sa.Column("waiting_for", schema.NAME),  # the name of the wait or sleep that it is in
    sa.Column("wakes_at", sa.BigInteger),
    sa.Index("seawall_sagas_state", "state", "ended_at"),
    sa.Index("seawall_sagas_name", "name", "state", "started_at"),
    sa.Index("seawall_sagas_started", "started_at"),
)

_DEFAULTS = {
    kind: [(each.name, each.default) for each in dataclasses.fields(kind)] for kind in (PlannedStep, HistoryEntry)
}

SELECT = sa.select(sagas, Now().label("now"))
_LOAD = SELECT.where(sagas.c.id == sa.bindparam("saga", type_=sa.String()))
_SAVE = sa.update(sagas).where(
    sagas.c.id == sa.bindparam("saga", type_=sa.String()), sagas.c.revision == number("follows")
)


@dataclass(frozen=True, slots=True)
class SagaRecord:
    """One saga, as it was when read. `reason` says why it is turning back, has turned back or is stuck.

    `step` is the step that it is at, or is undoing. In a wait or a sleep it is `running`: then `waiting_for` is that
    step too, and `wakes_at` is when it goes on or turns back if nothing else happens.
    """

    id: str
    name: str
    version: int
    state: State
    reason: str | None
    input: Any
    results: Mapping[str, Any]
    plan: tuple[PlannedStep, ...]
    history: History
    started_at: datetime
    deadline: datetime | None
    ended_at: datetime | None
    key_prefix: str  # of its steps' idempotency keys, by which an operator finds them at a participant
    step: str | None = None
    waiting_for: str | None = None
    wakes_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Stored:
    """A row, decoded. `now` is the database's time when it was read."""

    id: str
    name: str
    version: int
    nonce: str
    input: Any
    headers: Mapping[str, str]
    plan: tuple[PlannedStep, ...]
    history: History
    state: State
    reason: str | None
    revision: int
    message_id: str
    holder: str | None
    started_at: int
    deadline_ms: int | None
    ended_at: int | None
    now: int
    waiting_for: str | None = None
    wakes_at: int | None = None

    @property
    def deadline_at(self) -> int | None:
        return None if self.deadline_ms is None else self.started_at + self.deadline_ms

    def record(self) -> SagaRecord:
        step = _machine.decide(self.plan, self.history).step
        return SagaRecord(
            id=self.id,
            name=self.name,
            version=self.version,
            state=self.state,
            reason=self.reason,
            input=self.input,
            results=_machine.results(self.history),
            plan=self.plan,
            history=self.history,
            started_at=to_datetime(self.started_at),
            deadline=None if self.deadline_at is None else to_datetime(self.deadline_at),
            ended_at=None if self.ended_at is None else to_datetime(self.ended_at),
            key_prefix=self.nonce,
            step=step.name if step else None,
            waiting_for=self.waiting_for,
            wakes_at=None if self.wakes_at is None else to_datetime(self.wakes_at),
        )


class Change(NamedTuple):
    """Run `writes` in one transaction. If the first changes no row, somebody else wrote since `before`: stop there."""

    before: Stored
    after: Stored
    writes: tuple[Write, ...]
    # Whether to delete the message that `before` had. A worker leaves its own message for the queue to delete.
    drops_message: bool = False


class Receipt(NamedTuple):
    """A delivery has left the saga at `revision`, where it no longer needs the message `done_with`."""

    id: str
    revision: int
    done_with: str


class Timer(NamedTuple):
    """A saga's next message, due in `seconds`. `failure` is the history's entry for what is to be retried then."""

    seconds: float = 0
    failure: HistoryEntry | None = None


class Start(NamedTuple):
    """Run each of `writes`, in order, in the caller's transaction. If the id is taken, they start nothing."""

    id: str
    writes: tuple[Write, Write]

    def check_is_repeat(self, id: str, name: str, input: str) -> None:
        """Takes the stored columns of the saga that has taken the id."""
        values = self.writes[0].parameters
        if id != self.id:
            raise SagaError(f"the id {self.id!r} is taken by {id!r}, since this database ignores trailing spaces")
        if (name, json.loads(input)) != (values["name"], json.loads(values["input"])):
            raise SagaError(f"the id {self.id!r} belongs to a saga with another name or input")


def subscription_of(name: str) -> str:
    return f"saga:{name}"


def start(
    dialect: Dialect, saga: Saga, id: str, input: object, headers: Mapping[str, str], deadline: float | None, limit: int
) -> Start:
    nonce = uuid.uuid4().hex
    values = {
        "id": check_name("id", id),
        "name": saga.name,
        "version": saga.version,
        "nonce": nonce,
        "input": dump_data(input, limit),
        "headers": dump_headers(headers),
        "plan": _dump(plan_of(saga)),
        "history": "[]",
        "state": "running",
        "revision": 0,
        "message_id": nonce,
        "deadline_ms": None if deadline is None else round(deadline * 1000),
    }
    return Start(id, (Write(_insert(dialect), values), _message(saga.name, id, nonce, headers, Timer())))


def insert(tx: Session | sa.Connection, dialect: Dialect, start: Start) -> bool:
    """Run the writes, and tell whether the id was free. PostgreSQL takes both in one statement."""
    saga, message = start.writes
    if dialect == "postgresql":
        values = {f"saga_{name}": value for name, value in saga.parameters.items()}
        both = _insert_with_message(tuple(saga.parameters), tuple(message.parameters))
        return bool(tx.scalar(both, {**values, **message.parameters}))
    inserted: Any = tx.execute(*saga)
    if inserted.rowcount:
        tx.execute(*message)
    return bool(inserted.rowcount)


def load(connection: sa.Connection, id: str) -> Stored | None:
    row = connection.execute(_LOAD, {"saga": id}).first()
    return None if row is None or row.id != id else decode(row)  # MariaDB ignores trailing spaces


def read_all(connection: sa.Connection, dialect: Dialect, ids: Sequence[str]) -> list[Row | None]:
    found = {row.id: row for row in for_keys(connection, _read_all(dialect), ids)}
    return [found.get(id) for id in ids]


def read_signals(connection: sa.Connection, dialect: Dialect, wanted: Sequence[tuple[str, str]]) -> list[str | None]:
    """For each saga's id and signal's name, the signal's data as JSON, or None if it has not come."""
    signals = for_keys(connection, _read_signals(dialect), [id for id, _ in wanted])
    found = {(row.saga_id, row.name): row.data for row in signals}
    return [found.get(each) for each in wanted]


def decode(row: Row) -> Stored:
    try:
        decoded = {
            "input": json.loads(row.input),
            "headers": json.loads(row.headers or "{}"),
            "plan": tuple(PlannedStep(**step) for step in json.loads(row.plan)),
            "history": tuple(HistoryEntry(**entry) for entry in json.loads(row.history)),
        }
    except (ValueError, TypeError) as error:
        raise SagaError(
            f"the saga {row.id} cannot be read, so mend or delete its row in {sagas.name}: "
            f"{failure_history.summarize(error)}"
        ) from error
    return Stored(**row._asdict() | decoded)


def for_listing(row: Row) -> SagaRecord:
    """A damaged row is shown with what can be read of it, since a list is where an operator looks for it."""
    try:
        return decode(row).record()
    except SagaError as error:
        unread: dict[str, Any] = {"input": None, "headers": {}, "plan": (), "history": (), "reason": str(error)}
        return Stored(**row._asdict() | unread).record()


def change(
    before: Stored, history: History, action: Action, now: int, *, holder: str | None, timer: Timer | None = None
) -> Change:
    """With `timer`, a new message takes the place of the saga's present one."""
    wakes_at = action.waits_until
    if wakes_at and before.deadline_at and not action.committed:
        wakes_at = min(wakes_at, before.deadline_at)
    values: dict[str, Any] = {
        "state": action.state,
        "reason": action.reason,
        "revision": before.revision + 1,
        "message_id": before.message_id if timer is None else uuid.uuid4().hex,
        "holder": holder,
        "ended_at": now if action.state in ENDINGS else None,
        "waiting_for": action.step.name if wakes_at and action.step else None,
        "wakes_at": wakes_at,
    }
    after = dataclasses.replace(before, history=history, **values)
    save = Write(_SAVE, {**values, "history": _dump(history), "saga": before.id, "follows": before.revision})
    if timer is None:
        return Change(before, after, (save,))
    message = _message(after.name, after.id, after.message_id, after.headers, timer, is_wait=wakes_at is not None)
    return Change(before, after, (save, message))


def apply(connection: sa.Connection, change: Change) -> bool:
    save, *rest = change.writes
    if not connection.execute(*save).rowcount:
        return False
    for write in rest:
        connection.execute(*write)
    if change.drops_message:
        _drop_message(connection, change.before)
    return True


def apply_all(connection: sa.Connection, changes: Sequence[Change]) -> list[bool]:
    """In the order of their ids, so that two workers cannot deadlock."""
    in_order = sorted(enumerate(changes), key=lambda each: each[1].before.id)
    applied = {index: apply(connection, change) for index, change in in_order}
    return [applied[index] for index in range(len(changes))]


def save_all(connection: sa.Connection, changes: Sequence[Change]) -> list[bool]:
    """As `apply_all` in one statement, on PostgreSQL, for changes that add no message."""
    first = {change.before.id: change for change in reversed(changes)}  # of two for one saga, the later loses
    values = {"listed": list(first), "changes": to_json([change.writes[0].parameters for change in first.values()])}
    saved = set(connection.scalars(_save_all(), values))
    return [change.before.id in saved and first[change.before.id] is change for change in changes]


def lost_commits(connection: sa.Connection, jobs: Sequence[Job]) -> list[Job]:
    """The jobs whose `Receipt` does not hold. Deleting their messages would leave those sagas with none."""
    rows = for_keys(connection, _progress(dialect_of(connection.dialect.name)), [job.receipt.id for job in jobs])
    found = {id: progress for id, *progress in rows}

    def holds(receipt: Receipt, revision: int, state: State, message_id: str) -> bool:
        return revision >= receipt.revision and not (state in UNDER_WAY and message_id == receipt.done_with)

    return [job for job in jobs if job.receipt.id in found and not holds(job.receipt, *found[job.receipt.id])]


def flag_stuck(connection: sa.Connection, reason: str, *conditions: sa.ColumnElement[bool]) -> int:
    """For sagas that no worker can run. Their histories and messages stay, so one that can will just go on."""
    flag = sa.update(sagas).where(sagas.c.state.in_(UNDER_WAY), *conditions)
    return connection.execute(flag.values(state="stuck", reason=reason)).rowcount


def _drop_message(connection: sa.Connection, stored: Stored) -> None:
    """Delete a stale message that is not due yet. One that a worker has locked or leased is dropped by that worker."""
    queue, dialect = schema.queue, dialect_of(connection.dialect.name)
    values = _message(stored.name, stored.id, stored.message_id, {}, Timer()).parameters
    its_own = [queue.c[name] == values[name] for name in ("ordering_key", "subscription", "id")]
    found = sa.select(queue.c.seq).where(*its_own, queue.c.position < constant(schema.UNPLACED))
    if seqs := connection.scalars(force_index("seawall_queue_lane", found, queue)).all():
        free = sa.select(queue.c.seq).where(queue.c.seq.in_(seqs), queue.c.lease.is_(None))
        seqs = connection.scalars(force_index("PRIMARY", free.with_for_update(skip_locked=True), queue)).all()
        for_keys(connection, delete_by_keys(queue, dialect), seqs)


def _message(
    name: str, saga_id: str, id: str, headers: Mapping[str, str], timer: Timer, *, is_wait: bool = False
) -> Write:
    """It has no message key, so it waits behind nothing. Its state tells `drain()` whether to wait for it."""
    subscription = subscription_of(name)
    message = Message(id, subscription, {"saga": saga_id}, headers=headers)
    statement, values = rows.addressed_to(subscription, message, max_bytes=DEFAULT_MAX_BYTES, delay=timer.seconds)
    values = {**values, "position": schema.HEAD}
    if failure := timer.failure:
        values["state"] = schema.POSTPONED if failure.kind in _machine.USES_NO_ATTEMPT else schema.RETRYING
        values |= {"failing_since": failure.at, **error_columns(failure.detail or failure.kind)}
    elif is_wait and timer.seconds:
        values["state"] = schema.POSTPONED
    return Write(statement, values)


@cache
def _read_all(dialect: Dialect) -> Select:
    return SELECT.where(in_list(sagas.c.id, dialect))


@cache
def _progress(dialect: Dialect) -> Select:
    return sa.select(*sagas.c["id", "revision", "state", "message_id"]).where(in_list(sagas.c.id, dialect))


@cache
def _read_signals(dialect: Dialect) -> Select:
    return sa.select(schema.saga_signals).where(in_list(schema.saga_signals.c.saga_id, dialect))


@cache
def _save_all() -> sa.Update:
    changed = ("history", "state", "reason", "revision", "message_id", "holder", "ended_at", "waiting_for", "wakes_at")
    columns = {name: sagas.c[name] for name in changed} | {"saga": sagas.c.id, "follows": sagas.c.revision}
    given = sa.func.json_to_recordset(sa.cast(sa.bindparam("changes", type_=sa.Text()), sa.JSON()))
    new = given.table_valued(*(sa.column(name, each.type) for name, each in columns.items())).render_derived(
        with_types=True
    )
    # The list is for the planner, which takes the JSON for a hundred rows and might read the whole table.
    mine = in_list(sagas.c.id, "postgresql"), sagas.c.id == new.c.saga, sagas.c.revision == new.c.follows
    return sa.update(sagas).where(*mine).values({name: new.c[name] for name in changed}).returning(sagas.c.id)


@cache
def _insert(dialect: Dialect) -> sa.Insert:
    return insert_if_new(sagas, dialect).values(started_at=Now())


@cache
def _insert_with_message(of_saga: tuple[str, ...], of_message: tuple[str, ...]) -> sa.Insert:
    """Takes the names of the two writes' parameters. If the id is taken, it adds no message and returns no row."""
    values = {name: sa.bindparam(f"saga_{name}", type_=sagas.c[name].type) for name in of_saga}
    added = _insert("postgresql").values(values).returning(constant(1).label("added")).cte()
    return rows.enqueue_for_each(added, of_message).returning(constant(1))


def _dump(items: Iterable[PlannedStep | HistoryEntry]) -> str:
    return to_json([_without_defaults(item) for item in items])


def _without_defaults(item: PlannedStep | HistoryEntry) -> dict[str, object]:
    return {name: value for name, default in _DEFAULTS[type(item)] if (value := getattr(item, name)) is not default}
