"""Tells the protected calls that are running that a transaction has been committed inside them.

A function that has committed must not be run again, and a request that has committed is free of its deadline. Every
way to commit ends in `note_commit`: the library's method, a statement, a write in autocommit, and any use of the
driver's own connection that may have committed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from seawall._calls import serving, trail
from seawall._calls.attempt import Attempt
from seawall._calls.deadlines import innermost
from seawall._sql.conflicts import is_conflict

# The key that is set in the memo of each call inside which a transaction was committed, or may have been.
COMMITTED = "seawall.sql.committed"


def note_commit(*, has_written: bool = True) -> None:
    serving.note_effect()
    if has_written:
        trail.record_write()
    scope = innermost()
    while scope is not None:
        if isinstance(scope, Attempt):
            scope.call.memo[COMMITTED] = True
        scope = scope.outer


@contextmanager
def committing(*, has_written: bool = True) -> Iterator[None]:
    """Note the commit in the block. One that fails may have gone through too, unless it lost to another transaction."""
    with trail.pending_write(has_written):
        try:
            yield
        except BaseException as error:
            if not is_conflict(error):
                note_commit(has_written=has_written)
            raise
        note_commit(has_written=has_written)
