"""The table of other parties' errors. They are known by name, so that no library has to be imported.

Each class has a verdict, or a function that reads one from the error's code or status. Those functions are in
`database_errors.py` and `service_errors.py`. To add a library, add its rows here and test them against its real errors.
"""

import errno
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from seawall._calls.classify import database_errors, service_errors
from seawall._calls.classify.responses import judge_if_response, judge_response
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
# Clients report the next two as lost connections. Some keep only the words of OpenSSL or of their HTTP parser.
_TLS_REFUSED = re.compile(
    r"(?i)certificate[ _]verify[ _]failed|wrong[ _]version[ _]number|certificate .* does not match host name"
    r"|alert[ _](?:bad[ _]certificate|certificate[ _](?:required|expired|revoked|unknown)|unknown[ _]ca|protocol)"
)
_OVERSIZED_REPLY = re.compile(r"Receive buffer too long|(?i:got more than) \d+ (?:bytes when reading|headers)")
_LONGEST_MESSAGE = 2000


def _os_error(error: OSError) -> Verdict | None:
    return BROKEN if error.errno in _NO_ROUTE else None


def _gave_up(last_error: BaseException | None) -> Verdict:
    """For the error with which a retry loop ends: the verdict on its last error, but never a further retry."""
    verdict = None if last_error is None else judge_if_known(last_error)
    return (verdict or FAILURE)._replace(retries_exhausted=True, unsent=False)


_HTTPX: dict[str, Rule] = {
    "ConnectError": UNREACHABLE,
    "ConnectTimeout": CONNECT_TIMED_OUT,
    "PoolTimeout": REJECTED,
    "TimeoutException": TIMED_OUT,
    "NetworkError": BROKEN,
    "RemoteProtocolError": BROKEN,
    "ProxyError": BROKEN,
}
_LLM_SDK: dict[str, Rule] = {"APITimeoutError": TIMED_OUT, "APIConnectionError": BROKEN, "APIError": service_errors.llm}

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
    "ssl": {"SSLEOFError": BROKEN, "SSLZeroReturnError": BROKEN, "SSLCertVerificationError": FAILURE},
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
        "RetryError": FAILURE._replace(retries_exhausted=True),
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
    "grpc": {"RpcError": service_errors.grpc},
    "smtplib": {
        "SMTPServerDisconnected": BROKEN,
        "SMTPResponseException": service_errors.smtp,
        "SMTPRecipientsRefused": service_errors.smtp,
    },
    "kombu": {"OperationalError": BROKEN, "LimitExceeded": REJECTED},
    "amqp": {"RecoverableConnectionError": BROKEN, "MessageNacked": BUSY},
    "botocore": {
        "ConnectTimeoutError": CONNECT_TIMED_OUT,
        "EndpointConnectionError": UNREACHABLE,
        "ReadTimeoutError": TIMED_OUT,
        "ConnectionError": BROKEN,
        "HTTPClientError": BROKEN,
        "IncompleteReadError": BROKEN,
        "ChecksumError": BROKEN,
        "ClientError": service_errors.aws,
    },
    "google": {
        "Aborted": CONFLICT,
        "DataLoss": FAILURE,
        "Unknown": FAILURE,
        "GoogleAPICallError": service_errors.google,
        "RetryError": lambda error: _gave_up(error.cause),
        "TransportError": BROKEN,
    },
    "azure": {
        "ServiceRequestError": BROKEN,
        "ServiceResponseError": BROKEN,
        "IncompleteReadError": BROKEN,
        "HttpResponseError": service_errors.azure,
    },
    "stripe": {
        "APIConnectionError": lambda error: BROKEN if error.should_retry else FAILURE,
        "QuotaExceededError": FAILURE,
        "StripeError": service_errors.stripe,
    },
    "openai": _LLM_SDK,
    "anthropic": _LLM_SDK,
    "elastic_transport": {
        "ConnectionTimeout": TIMED_OUT,
        "ConnectionError": BROKEN,
        "ApiError": service_errors.elasticsearch,
    },
    "pymongo": {
        "WaitQueueTimeoutError": REJECTED,
        "ServerSelectionTimeoutError": CONNECT_TIMED_OUT,
        "NetworkTimeout": TIMED_OUT,
        "ConnectionFailure": BROKEN,
        "ExecutionTimeout": TIMED_OUT,
        "WTimeoutError": TIMED_OUT,
        "OperationFailure": database_errors.mongodb,
    },
    "redis": {
        "AuthenticationError": IGNORED,
        "AuthorizationError": IGNORED,
        "MaxConnectionsError": REJECTED,
        # Older releases have no class of its own for a full pool.
        "ConnectionError": lambda error: REJECTED if error.args == ("Too many connections",) else BROKEN,
        "TimeoutError": TIMED_OUT,
        "ClusterDownError": BROKEN,
        "ReadOnlyError": BROKEN,
        "OutOfMemoryError": FAILURE,
        "TryAgainError": CONFLICT,
        "ResponseError": database_errors.redis_reply,
    },
    "psycopg": {"ConnectionTimeout": CONNECT_TIMED_OUT, "Error": database_errors.postgresql},
    "psycopg_pool": {"PoolTimeout": REJECTED, "TooManyRequests": REJECTED},
    "psycopg2": {"Error": database_errors.postgresql},
    "asyncpg": {"PostgresError": database_errors.postgresql},
    "pymysql": {"MySQLError": database_errors.mysql},
    "MySQLdb": {"MySQLError": database_errors.mysql},
    "asyncmy": {"MySQLError": database_errors.mysql},
    "sqlite3": {"OperationalError": database_errors.sqlite},
    "sqlalchemy": {"TimeoutError": REJECTED, "DisconnectionError": BROKEN},
}


@lru_cache(maxsize=512)
def _rule_for(kind: type) -> Rule | None:
    for base in kind.__mro__:
        if rule := _RULES.get(base.__module__.partition(".")[0], {}).get(base.__name__):
            return rule
    return None


def is_from_known_library(kind: type) -> bool:
    return any(base.__module__ != "builtins" and base.__module__.partition(".")[0] in _RULES for base in kind.__mro__)


def judge_if_permanent(error: BaseException) -> Verdict | None:
    """The verdict on what looks like a failed connection, if every further attempt would end in the same way."""
    if _is_refusal_by_proxy(error):
        return IGNORED
    try:
        message = str(error)[:_LONGEST_MESSAGE]
    except Exception:
        return None
    if _TLS_REFUSED.search(message) or type(error).__name__ == "SSLCertVerificationError":
        return FAILURE
    return IGNORED if _OVERSIZED_REPLY.search(message) else None


def _is_refusal_by_proxy(error: BaseException) -> bool:
    """Whether a proxy answered CONNECT with a status such as 407, which it would give to every attempt."""
    from_tunnel = type(error).__name__ == "ProxyError" or (type(error) is OSError and "Tunnel" in str(error))
    found = _TUNNEL_REFUSED.match(str(error)) if from_tunnel else None
    return found is not None and judge_response(int(found[1]), {}).outcome not in RETRYABLE


def judge_if_known(error: BaseException) -> Verdict | None:
    """The verdict on this one error, leaving its causes aside."""
    kind: type = type(error)
    rule = _rule_for(kind)
    try:
        verdict = rule if rule is None or isinstance(rule, Verdict) else rule(error)
    except (
        AttributeError,
        LookupError,
        TypeError,
    ):  # a subclass or a test's stand-in that lacks the library's attributes
        verdict = None
    if verdict is None:
        verdict = judge_if_response(getattr(error, "response", None))
    # An error about a good response, such as a body that is not JSON, is no success.
    return IGNORED if verdict is not None and verdict.outcome is Outcome.SUCCESS else verdict
