"""Which driver is behind a Django connection, and how one of its statements is stopped."""

import errno
import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from seawall._sql.lines import LINES, Line, Psycopg, PyMySQL


class _Mysqlclient(PyMySQL):
    def __init__(self, connection: Any, connect: Callable[[], Any]) -> None:
        super().__init__(cuttable(connection), connect)

    @classmethod
    def limit_connecting(cls, arguments: dict[str, Any], seconds: float) -> Callable[[Any], None]:
        arguments.setdefault("connect_timeout", math.ceil(seconds))
        return lambda connection: None

    # Like libpq, it shows only the number of its socket.
    hang_up = Psycopg.hang_up


_LINES: dict[str, type[Line]] = {**LINES, "MySQLdb": _Mysqlclient}


def package_of(connection: Any) -> str:
    """PyMySQL keeps its own name when it is installed as MySQLdb."""
    return str(getattr(getattr(connection, "Database", None), "__name__", "")).partition(".")[0]


def line_kind(connection: Any) -> type[Line] | None:
    return _LINES.get(package_of(connection))


def cuttable(driver: Any) -> Any:
    """mysqlclient refuses `fileno()` while a statement runs, which is when a cut needs it. So it is asked before."""
    if type(driver).__module__.startswith("MySQLdb.") and "fileno" not in vars(driver):
        with suppress(OSError, driver.Error):  # it is closed, and its next statement will say so
            driver.fileno = _while_same_socket(driver.fileno())
    return driver


def _while_same_socket(number: int) -> Callable[[], int]:
    """After an error the driver closes its socket, and the number may soon be somebody else's."""
    at_first = os.fstat(number)

    def fileno() -> int:
        if not os.path.samestat(os.fstat(number), at_first):
            raise OSError(errno.EBADF, "the connection's socket is closed")
        return number

    return fileno
