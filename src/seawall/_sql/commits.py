"""Tells the protected calls that are running that a transaction has been committed inside them.

A function that has committed must not be run again, and a request that has committed is free of its deadline. Every
way to commit ends in `note_commit`: the library's method, a statement, a write in autocommit, and a call on the
driver's own connection.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from seawall._calls import serving
from seawall._calls.attempt import Attempt
from seawall._calls.deadlines import innermost
from seawall._sql.conflicts import is_conflict

R = TypeVar("R")

# The key that is set in the memo of each call inside which a transaction was committed, or may have been.
COMMITTED = "seawall.sql.committed"


def note_commit() -> None:
    serving.note_effect()
    scope = innermost()
    while scope is not None:
        if isinstance(scope, Attempt):
            scope.call.memo[COMMITTED] = True
        scope = scope.outer


def run_commit(commit: Callable[[], R]) -> R:
    """Run a commit and note it. One that fails may have gone through too, unless it lost to another transaction."""
    try:
        result = commit()
    except BaseException as error:
        if not is_conflict(error):
            note_commit()
        raise
    note_commit()
    return result


def watch_commit_method(connection: Any, commit: Callable[[], object]) -> None:
    """Have `connection.commit()` run `commit` and note it. A connection that is written in C cannot be changed."""
    if hasattr(connection, "__dict__") and "commit" not in vars(connection):
        connection.commit = lambda: run_commit(commit)
