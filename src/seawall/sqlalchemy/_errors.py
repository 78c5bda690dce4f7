"""Our errors as SQLAlchemy's too, so that the `except` clauses of an application keep working."""

from typing import Any

from sqlalchemy import exc

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.errors import SeawallError


class _OperationalError(exc.OperationalError):
    """With a message alone: no statement, no parameters, and no link to SQLAlchemy's manual."""

    code: Any = None
    statement = params = ismulti = None
    hide_parameters = connection_invalidated = False

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


class _PoolTimeout(exc.TimeoutError):
    code = None


_ERRORS = ClientErrors(timeout=_OperationalError, connection=_OperationalError)
pool_timeout = ClientErrors(timeout=_PoolTimeout, connection=_PoolTimeout).blend


def own_error(error: SeawallError) -> Exception:
    return _ERRORS.blend(error, orig=error, detail=[])


def connection_error(error: ConnectionError) -> Exception:
    twin = exc.OperationalError(None, None, error)
    twin.__cause__ = error
    return twin
