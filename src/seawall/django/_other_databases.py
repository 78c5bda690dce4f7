"""Stores a task or a mail whose transaction is on another database than the store's.

No transaction covers two databases. So the message is stored just after the other commit, and a *stand-by copy* just
before it. The copy is deleted as soon as the outcome is known. If the process dies in between, nobody knows whether the
message should be sent: the copy then becomes a dead letter, and replaying that sends the message.
"""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django import db
from django.db import transaction

from seawall._calls import serving
from seawall._sql.conflicts import is_servers_refusal
from seawall.django import _conf, _enclosing, _private_names
from seawall.django._transactions import AtomicTransaction, noting_outages
from seawall.durable import GiveUp, Message
from seawall.durable._db.database import Database
from seawall.durable._db.schema import outbox, queue
from seawall.durable._db.sql import Write
from seawall.durable._queue import rows
from seawall.durable._worker.fence import Fence
from seawall.durable._worker.handlers import Handler
from seawall.durable._worker.transactions import HandlerTransaction

SUBSCRIPTION = "seawall:unconfirmed"
# How long a copy waits for the outcome of its commit.
PATIENCE_SECONDS = 300.0
# The header of a copy that says where its message goes, and when.
_DESTINATION = "seawall-destination"
_UNKNOWN = (
    "the transaction that sent this was on another database, and nobody knows whether it committed. "
    "If its writes are there, replay this message. If they are not, discard it"
)


def writes_the_stores_file(other: Any) -> bool:
    """Whether it is a second alias for the store's SQLite file. A copy would then wait for its lock in vain."""
    pair = (other, _enclosing.connection())
    if any(each.vendor != "sqlite" or each.is_in_memory_db() for each in pair):
        return False
    if len({os.path.realpath(each.settings_dict["NAME"]) for each in pair}) > 1:
        return False
    with other.cursor() as cursor:
        return not cursor.execute("PRAGMA query_only").fetchone()[0]


def store_in(other: Any, writes: Sequence[Write]) -> None:
    with transaction.atomic(other.alias), other.cursor() as cursor:
        for write in writes:
            cursor.execute(*write.for_cursor(other.vendor))


def store_on_commit(other: Any, writes: Sequence[Write], store_them: Callable[..., None]) -> None:
    """Call `store_them(*writes)` once the open transaction of the connection `other` has committed."""
    if "_seawall_stores_copies" not in vars(other):
        other._seawall_stores_copies = True
        _private_names.wrap_method(other, "commit", partial(_commit, other))
    other.on_commit(_Pending(writes, store_them))


class _Pending:
    """A callback for `on_commit`. Django drops it if its savepoint is rolled back."""

    def __init__(self, writes: Sequence[Write], store_them: Callable[..., None]) -> None:
        self._writes, self._store_them = writes, store_them
        self._copies: list[str] = []

    def __call__(self) -> None:
        self._store_them(*self._writes)
        self.delete_copies()

    def store_copies(self) -> None:
        copies = [_copy(write) for write in self._writes if getattr(write.statement, "table", None) in (queue, outbox)]
        with transaction.atomic(_conf.store_alias()):
            for copy in copies:
                _enclosing.execute(copy)
        self._copies = [copy.parameters["id"] for copy in copies]

    def delete_copies(self) -> None:
        """One that is left becomes a dead letter, and its replay would be dropped as a duplicate."""
        with suppress(db.Error), _enclosing.connection().cursor() as cursor:
            for id in self._copies:
                # By its number, since on MySQL a search would wait for the rows that others are writing.
                cursor.execute(f"SELECT seq FROM {queue.name} WHERE subscription = %s AND id = %s", [SUBSCRIPTION, id])
                for found in cursor.fetchall():
                    cursor.execute(f"DELETE FROM {queue.name} WHERE seq = %s AND lease IS NULL", found)


def _commit(other: Any, commit: Callable[[], None]) -> None:
    # They go first, because an error in another callback would keep them from running.
    pending = _private_names.put_commit_callbacks_first(other, _Pending)
    is_sent = False
    try:
        for each in pending:
            serving.note_effect()  # The deadline never refuses a commit, and so not this part of it either.
            each.store_copies()
        is_sent = True
        commit()
    except Exception as error:
        if not is_sent:
            other.rollback()
        if not is_sent or _is_refusal(other, error):
            for each in pending:
                each.delete_copies()
        raise


def _is_refusal(other: Any, error: Exception) -> bool:
    """Whether the commit has certainly failed."""
    is_local = other.vendor == "sqlite" or isinstance(error, transaction.TransactionManagementError)
    return is_local or is_servers_refusal(error)


def _copy(write: Write) -> Write:
    values = dict(write.parameters)
    destination = json.dumps([values.get("subscription"), time.time() + values["delay"] / 1000])
    headers = json.dumps({**json.loads(values["headers"] or "{}"), _DESTINATION: destination})
    values |= {"headers": headers, "size": len(values["payload"]) + len(headers)}
    return rows.readdressed(values, SUBSCRIPTION, delay=PATIENCE_SECONDS)


class Unconfirmed(Handler):
    """Makes each copy that comes due a dead letter, and sends its message once that is replayed."""

    def __init__(self, database: Database) -> None:
        limits = {"attempts": None, "backoff": 1, "timeout": 30, "concurrency": 1}
        super().__init__(database, self._send, SUBSCRIPTION, [], transaction=AtomicTransaction, **limits)

    def run(self, transaction: HandlerTransaction, fence: Fence, messages: list[Message]) -> None:
        [(job, index)] = fence.attempt.items
        if not job.rows[index].replays:
            raise GiveUp(_UNKNOWN)
        super().run(transaction, fence, messages)

    @staticmethod
    def _send(tx: object, copy: Message) -> None:
        headers = dict(copy.headers)
        subscription, due_at = json.loads(headers.pop(_DESTINATION))
        message, delay = dataclasses.replace(copy, headers=headers), max(0, due_at - time.time())
        add = rows.publication if subscription is None else partial(rows.addressed_to, subscription)
        with noting_outages():
            _enclosing.execute(add(message, max_bytes=sys.maxsize, delay=delay))  # Its size was checked at first.
