"""Seawall's errors, as redis-py's too, so that existing `except` clauses keep working."""

import redis
from redis.exceptions import ExceptionType

from seawall.calls.client_errors import ClientErrors
from seawall.calls.errors import SeawallError

ERRORS = ClientErrors(timeout=redis.TimeoutError, connection=redis.ConnectionError)


def as_redis_error(error: SeawallError) -> Exception:
    return ERRORS.blend(error, error_type=ExceptionType.NETWORK, status_code=None)
