"""Recognizes the errors after which a whole transaction can be run again, since the server has not applied it."""

from seawall._calls.classify.causes import causes
from seawall._calls.classify.database_errors import mysql_code, says_read_only, sqlstate

_POSTGRESQL_CONFLICTS = ("40001", "40P01")
_MYSQL_CONFLICTS = (1020, 1213)
_NO_SUCH_SAVEPOINT = 1305
# The server stopped the statement because of a time limit in the session or in the SQL.
_POSTGRESQL_CANCELLED = "57014"
_MYSQL_TIME_LIMITS = (1969, 3024)
_POSTGRESQL_LOCK_NOT_AVAILABLE = "55P03"
_POSTGRESQL_SESSION_ENDED = ("08", "57P")
_MYSQL_SESSION_ENDED = (1053, 1927)
_MYSQL_CLIENT_ERRORS = range(2000, 3000)


def is_conflict(error: BaseException) -> bool:
    """Whether a healthy database says that this transaction lost to another."""
    return any(_says_conflict(link) for link in causes(error))


def is_read_only(error: BaseException) -> bool:
    return any(map(says_read_only, causes(error)))


def is_servers_refusal(error: BaseException) -> bool:
    """Whether the server has answered that the statement failed. A lost connection leaves its outcome open."""
    return any(map(_is_refusal, causes(error)))


def is_lock_not_available(error: BaseException | None) -> bool:
    """For a driver's error: whether PostgreSQL gave up on a lock, as it does at `lock_timeout`."""
    return error is not None and sqlstate(error) == _POSTGRESQL_LOCK_NOT_AVAILABLE


def is_callers_time_limit(error: BaseException) -> bool:
    return any(
        sqlstate(link) == _POSTGRESQL_CANCELLED or mysql_code(link) in _MYSQL_TIME_LIMITS for link in causes(error)
    )


def _is_refusal(error: BaseException) -> bool:
    if (code := mysql_code(error)) is not None:
        return code > 0 and code not in _MYSQL_CLIENT_ERRORS and code not in _MYSQL_SESSION_ENDED
    state = sqlstate(error)
    return state is not None and not state.startswith(_POSTGRESQL_SESSION_ENDED)


def _says_conflict(error: BaseException) -> bool:
    if mysql_code(error) == _NO_SUCH_SAVEPOINT and error.__context__ is not None:
        # A deadlock removes the savepoints, so the rollback to one fails while the deadlock's error is on its way out.
        return is_conflict(error.__context__)
    if sqlstate(error) in _POSTGRESQL_CONFLICTS or mysql_code(error) in _MYSQL_CONFLICTS:
        return True
    # Where waiting would deadlock, SQLite says at once that it is busy.
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
