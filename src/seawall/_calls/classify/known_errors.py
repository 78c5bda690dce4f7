"""The errors of the usual clients, known by name so that none has to be imported. Few are a `ConnectionError`."""

import errno
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from seawall._calls.classify.responses import judge_if_response, judge_response, number
from seawall._calls.classify.verdicts import (
    BROKEN,
    BUSY,
    CONFLICT,
    CONNECT_TIMED_OUT,
    FAILURE,
    IGNORED,
    REJECTED,
    RETRYABLE,
    TIMED_OUT,
    UNREACHABLE,
    Outcome,
    Verdict,
)

Rule = Verdict | Callable[[Any], Verdict | None]

_NO_ROUTE = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN}

# The clients give a proxy's status only in words: http.client after a prefix, and httpcore with none.
_TUNNEL_REFUSED = re.compile(r"(?:Tunnel connection failed: )?(4\d\d) ")

_GRPC_CODES = {
    "UNAVAILABLE": BROKEN,
    "DEADLINE_EXCEEDED": TIMED_OUT,
    "RESOURCE_EXHAUSTED": BUSY,
    "INTERNAL": FAILURE,
    "UNKNOWN": FAILURE,
    "DATA_LOSS": FAILURE,
}

_SQLSTATES = {
    "40001": CONFLICT,  # serialization failure
    "40P01": CONFLICT,  # deadlock
    "53300": UNREACHABLE,  # too many connections
    "55P03": TIMED_OUT,  # lock not available
    "57014": TIMED_OUT,  # statement cancelled
    "57P01": BROKEN,  # shut down
    "57P02": BROKEN,  # crashed
    "57P03": UNREACHABLE,  # starting up
}
_SQLSTATE_CLASSES = {"08": BROKEN, "53": FAILURE, "58": FAILURE}  # connection, resources, system

_LIBPQ_CONNECTING = ("connection failed", "connection to server", "failed to resolve host")
_LIBPQ_WRONG_LOGIN = re.compile(r"does not exist|authentication failed|no pg_hba\.conf entry|no password supplied")

_MYSQL_CODES = {
    **dict.fromkeys((1040, 2002, 2003, 2005), UNREACHABLE),
    **dict.fromkeys((1053, 1927, 2006, 2013, 2055, 4031), BROKEN),
    **dict.fromkeys((1205, 1969, 3024), TIMED_OUT),  # lock wait; statement time in MariaDB, in MySQL
    **dict.fromkeys((1020, 1213), CONFLICT),  # a row changed since the snapshot; deadlock
}

_AWS_THROTTLING = {
    "Throttling",
    "ThrottlingException",
    "ThrottledException",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestLimitExceeded",
    "TooManyRequestsException",
    "ProvisionedThroughputExceededException",
}


def _os_error(error: OSError) -> Verdict | None:
    return BROKEN if error.errno in _NO_ROUTE else None


def _grpc(error: Any) -> Verdict | None:
    if not hasattr(error, "code"):
        return None
    verdict = _GRPC_CODES.get(error.code().name, IGNORED)
    trailers = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
    for name, value in trailers or ():
        if name == "grpc-retry-pushback-ms":
            milliseconds = number(value)
            if milliseconds is None:
                return verdict._replace(retries_exhausted=True)
            return verdict._replace(retry_after=milliseconds / 1000)
    return verdict


def _postgresql(error: Any) -> Verdict | None:
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    if not state:
        # The driver lost or never had the connection. libpq tells the two apart only in words.
        if type(error).__name__ != "OperationalError":
            return None
        if not str(error).startswith(_LIBPQ_CONNECTING):
            return BROKEN
        return IGNORED._replace(unsent=True) if _LIBPQ_WRONG_LOGIN.search(str(error)) else UNREACHABLE
    return _SQLSTATES.get(state) or _SQLSTATE_CLASSES.get(state[:2], IGNORED)


def _mysql(error: Exception) -> Verdict | None:
    code = error.args[0] if error.args else None
    return _MYSQL_CODES.get(code, IGNORED) if isinstance(code, int) else None


def _sqlite(error: Exception) -> Verdict:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_BUSY_SNAPSHOT":
        return CONFLICT
    return TIMED_OUT if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_INTERRUPT")) else IGNORED


def _aws(error: Any) -> Verdict:
    metadata = error.response.get("ResponseMetadata", {})
    verdict = judge_response(metadata.get("HTTPStatusCode", 400), metadata.get("HTTPHeaders", {}))
    throttled = error.response.get("Error", {}).get("Code") in _AWS_THROTTLING
    return verdict._replace(outcome=Outcome.BUSY) if throttled else verdict


_HTTPX: dict[str, Rule] = {
    "ConnectError": UNREACHABLE,
    "ConnectTimeout": CONNECT_TIMED_OUT,
    "PoolTimeout": REJECTED,
    "TimeoutException": TIMED_OUT,
    "NetworkError": BROKEN,
    "RemoteProtocolError": BROKEN,
    "ProxyError": BROKEN,
}
_LLM_SDK: dict[str, Rule] = {"APITimeoutError": TIMED_OUT, "APIConnectionError": BROKEN}

# Top-level package, then class name. The most specific class of an error decides.
_RULES: dict[str, dict[str, Rule]] = {
    "builtins": {
        "ConnectionRefusedError": UNREACHABLE,
        "ConnectionError": BROKEN,
        "TimeoutError": TIMED_OUT,
        "OSError": _os_error,
    },
    "seawall": {"Rejected": REJECTED, "AttemptTimeout": TIMED_OUT, "DeadlineExceeded": TIMED_OUT},
    "socket": {"gaierror": UNREACHABLE},
    "ssl": {"SSLEOFError": BROKEN, "SSLZeroReturnError": BROKEN},
    "asyncio": {"IncompleteReadError": BROKEN},
    "http": {"IncompleteRead": BROKEN},
    "urllib": {"HTTPError": judge_if_response},
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": {
        "ConnectTimeout": CONNECT_TIMED_OUT,
        "Timeout": TIMED_OUT,
        "ConnectionError": BROKEN,
        "ChunkedEncodingError": BROKEN,
    },
    "urllib3": {
        "NewConnectionError": UNREACHABLE,
        "ConnectTimeoutError": CONNECT_TIMED_OUT,
        "TimeoutError": TIMED_OUT,
        "ProtocolError": BROKEN,
        "ProxyError": BROKEN,
        "EmptyPoolError": REJECTED,
    },
    "aiohttp": {
        "ClientConnectorError": UNREACHABLE,
        "ConnectionTimeoutError": CONNECT_TIMED_OUT,
        "ServerTimeoutError": TIMED_OUT,
        "ClientConnectionError": BROKEN,
        "ClientPayloadError": BROKEN,
        "ContentTypeError": judge_if_response,
        "ClientResponseError": judge_if_response,
    },
    "grpc": {"RpcError": _grpc},
    "redis": {
        "AuthenticationError": IGNORED,
        "AuthorizationError": IGNORED,
        "MaxConnectionsError": REJECTED,
        "ConnectionError": BROKEN,
        "TimeoutError": TIMED_OUT,
        "ClusterDownError": BROKEN,
        "ReadOnlyError": BROKEN,
        "TryAgainError": CONFLICT,
    },
    "botocore": {
        "ConnectTimeoutError": CONNECT_TIMED_OUT,
        "EndpointConnectionError": UNREACHABLE,
        "ReadTimeoutError": TIMED_OUT,
        "ConnectionError": BROKEN,
        "HTTPClientError": BROKEN,
        "IncompleteReadError": BROKEN,
        "ClientError": _aws,
    },
    "openai": _LLM_SDK,
    "anthropic": _LLM_SDK,
    "psycopg": {"ConnectionTimeout": CONNECT_TIMED_OUT, "Error": _postgresql},
    "psycopg_pool": {"PoolTimeout": REJECTED, "TooManyRequests": REJECTED},
    "psycopg2": {"Error": _postgresql},
    "asyncpg": {"PostgresError": _postgresql},
    "pymysql": {"MySQLError": _mysql},
    "MySQLdb": {"MySQLError": _mysql},
    "asyncmy": {"MySQLError": _mysql},
    "sqlite3": {"OperationalError": _sqlite},
    "sqlalchemy": {"TimeoutError": REJECTED, "DisconnectionError": BROKEN},
}


@lru_cache(maxsize=512)
def _rule_for(kind: type) -> Rule | None:
    for base in kind.__mro__:
        if rule := _RULES.get(base.__module__.partition(".")[0], {}).get(base.__name__):
            return rule
    return None


def is_refusal_by_proxy(error: BaseException) -> bool:
    """Whether a proxy answered CONNECT with a status such as 407, which it would give to every attempt."""
    from_tunnel = type(error).__name__ == "ProxyError" or (type(error) is OSError and "Tunnel" in str(error))
    found = _TUNNEL_REFUSED.match(str(error)) if from_tunnel else None
    return found is not None and judge_response(int(found[1]), {}).outcome not in RETRYABLE


def judge_if_known(error: BaseException) -> Verdict | None:
    """The verdict on this one error, leaving its causes aside."""
    kind: type = type(error)
    rule = _rule_for(kind)
    verdict = rule if rule is None or isinstance(rule, Verdict) else rule(error)
    if verdict is None:
        verdict = judge_if_response(getattr(error, "response", None))
    # An error about a good response, such as a body that is not JSON, is no success.
    return IGNORED if verdict is not None and verdict.outcome is Outcome.SUCCESS else verdict
