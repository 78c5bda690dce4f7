"""Seawall's errors, as redis-py's too, so that existing `except` clauses keep working."""

import redis

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.errors import SeawallError

ERRORS = ClientErrors(timeout=redis.TimeoutError, connection=redis.ConnectionError)
# Newer releases give each error attributes, such as `error_type`, which its `repr` reads.
_ATTRIBUTES = vars(redis.ConnectionError())


def as_redis_error(error: SeawallError) -> Exception:
    return ERRORS.blend(error, **_ATTRIBUTES)
