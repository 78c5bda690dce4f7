"""Finds the transaction that this thread has open on the store's database, and runs SQL in it without ending it."""

from typing import Any

from django.db import connections
from django.db.transaction import TransactionManagementError

from seawall.django import _conf, _private_names
from seawall.durable._db.sql import Write


def connection() -> Any:
    return connections[_conf.store_alias()]


def is_open() -> bool:
    own = connection()
    is_manual = own.connection is not None and not own.autocommit
    return bool(own.in_atomic_block or is_manual or not own.settings_dict["AUTOCOMMIT"])


def is_a_test_case_alone() -> bool:
    """Whether the only transactions are a `TestCase`'s own, so that in production there would be none."""
    blocks = connection().atomic_blocks
    return bool(blocks and _private_names.is_from_test_case(blocks[-1]))


def is_in_callers_block(any_connection: Any) -> bool:
    """Whether it is in an `atomic()` other than a `TestCase`'s own."""
    return bool(any_connection.atomic_blocks) and not _private_names.is_from_test_case(any_connection.atomic_blocks[-1])


def cursor() -> Any:
    """Raises outside a transaction. A `TestCase`'s own does not count, so that tests fail where production will."""
    if not is_open() or (is_a_test_case_alone() and connection().settings_dict["AUTOCOMMIT"]):
        raise TransactionManagementError(
            f"this must be inside transaction.atomic(using={_conf.store_alias()!r}), together with the writes that it "
            "belongs to: on its own it would commit whether they do or not"
        )
    return connection().cursor()


def execute(write: Write) -> int:
    """Returns the row count."""
    with cursor() as own:
        own.execute(*write.for_cursor(own.db.vendor))
        return int(own.rowcount)
