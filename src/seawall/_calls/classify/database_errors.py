"""Reads the codes that databases put in their errors. `known_errors.py` says which classes each function is for.

An error that one caller brings on itself, such as a lock that it would not wait for, must not count against the
breaker: that would shut the database off for every other caller.
"""

import re
from typing import Any

from seawall._calls.classify.verdicts import (
    BROKEN,
    BUSY,
    CONFLICT,
    FAILURE,
    IGNORED,
    TIMED_OUT,
    UNREACHABLE,
    Verdict,
)

# Somebody else holds the lock. That is a timeout to the caller, but the server is healthy.
LOCKED = CONFLICT._replace(timed_out=True)

_SQLSTATES = {
    "25006": CONFLICT,  # read-only: a failover, or a write sent to a replica. Reads still work.
    "40001": CONFLICT,  # serialization failure
    "40P01": CONFLICT,  # deadlock
    "53300": UNREACHABLE,  # too many connections
    "53400": IGNORED,  # this statement passed a configured limit, such as temp_file_limit
    "55P03": LOCKED,  # NOWAIT, or lock_timeout
    "57014": TIMED_OUT,  # statement cancelled
    "57P01": BROKEN,  # shut down
    "57P02": BROKEN,  # crashed
    "57P03": UNREACHABLE,  # starting up
    "57P05": BROKEN,  # closed for being idle
}
_SQLSTATE_CLASSES = {"08": BROKEN, "53": FAILURE, "58": FAILURE}  # connection, resources, system

_LIBPQ_CONNECTING = ("connection failed", "connection to server", "failed to resolve host", "could not translate host")
_LIBPQ_WRONG_LOGIN = re.compile(r"does not exist|authentication failed|no pg_hba\.conf entry|no password supplied")
# These come with the class or the code of a lost connection, but the statement is at fault.
_POSTGRESQL_MISUSE = re.compile(
    r"number of parameters must be|another command is already in progress|pipeline aborted|out of memory"
    r"|bind message (?:supplies|has)|insufficient data left in message|invalid message format|could not open file"
)

_MYSQL_CODES = {
    **dict.fromkeys((1040, 1203, 2002, 2003, 2005), UNREACHABLE),
    **dict.fromkeys((1053, 1927, 2006, 2013, 2055, 4031), BROKEN),
    **dict.fromkeys((1205, 3572), LOCKED),  # the wait for a lock ran out; NOWAIT
    **dict.fromkeys((1969, 3024), TIMED_OUT),  # the statement's time ran out, in MariaDB and in MySQL
    **dict.fromkeys((1020, 1213), CONFLICT),  # a row changed since the snapshot; deadlock
    **dict.fromkeys((1021, 1114), FAILURE),  # the disk or the table is full
}

# redis-py has no class for these replies, or none inside a script or a pipeline.
_REDIS_REPLIES = {"OOM": FAILURE, "MISCONF": FAILURE, "READONLY": BROKEN, "NOREPLICAS": BROKEN, "BUSY": BROKEN}
_REDIS_REPLY = re.compile(rf"(?:^|caused error: (?:\(['\"])?|: -)({'|'.join(_REDIS_REPLIES)}) ")

# As in MongoDB's specifications of retryable reads and writes. 16500 is how Cosmos DB throttles.
_MONGODB_CODES = {
    **dict.fromkeys((6, 7, 91, 134, 189, 9001, 10058, 10107, 11600, 11602, 13435, 13436), BROKEN),
    **dict.fromkeys((89, 262), TIMED_OUT),
    112: CONFLICT,
    16500: BUSY,
}
_MONGODB_LABELS = {"SystemOverloadedError": BUSY, "RetryableWriteError": BROKEN, "TransientTransactionError": CONFLICT}


def sqlstate(error: BaseException) -> str | None:
    state: str | None = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return state


def mysql_code(error: BaseException) -> int | None:
    is_mysql = type(error).__module__.partition(".")[0] in ("pymysql", "MySQLdb", "asyncmy")
    return error.args[0] if is_mysql and error.args and isinstance(error.args[0], int) else None


def says_read_only(error: BaseException) -> bool:
    """Whether a SQL server refused a write because it takes none, as a primary does once it has been demoted."""
    code = mysql_code(error)
    return sqlstate(error) == "25006" or code == 1836 or (code == 1290 and bool(re.search("read.only", str(error))))


def postgresql(error: Any) -> Verdict | None:
    state, message = sqlstate(error), str(error) if error.args else ""
    if not state and type(error).__name__ != "OperationalError":
        return None
    if state in (None, "08P01", "58P01") and _POSTGRESQL_MISUSE.search(message):
        return IGNORED
    if state:
        return _SQLSTATES.get(state) or _SQLSTATE_CLASSES.get(state[:2], IGNORED)
    # The driver lost the connection or never had it. libpq tells the two apart only in words.
    if not message.startswith(_LIBPQ_CONNECTING):
        return BROKEN
    return IGNORED._replace(unsent=True) if _LIBPQ_WRONG_LOGIN.search(message) else UNREACHABLE


def mysql(error: Exception) -> Verdict | None:
    if (code := mysql_code(error)) is None:
        return None
    return CONFLICT if says_read_only(error) else _MYSQL_CODES.get(code, IGNORED)


def sqlite(error: Exception) -> Verdict:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_BUSY_SNAPSHOT":
        return CONFLICT
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        return LOCKED
    return {"SQLITE_INTERRUPT": TIMED_OUT, "SQLITE_FULL": FAILURE}.get(name, IGNORED)


def redis_reply(error: Exception) -> Verdict:
    found = _REDIS_REPLY.search(str(error))
    return _REDIS_REPLIES[found[1]] if found else IGNORED


def mongodb(error: Any) -> Verdict:
    labelled = (verdict for label, verdict in _MONGODB_LABELS.items() if error.has_error_label(label))
    return _MONGODB_CODES.get(error.code) or next(labelled, IGNORED)
