"""Which driver is behind a Django connection, and how one of its statements is stopped."""

import math
from collections.abc import Callable
from typing import Any

from seawall._sql.lines import LINES, Line, Psycopg, PyMySQL


class _Mysqlclient(PyMySQL):
    def __init__(self, connection: Any, connect: Callable[[], Any]) -> None:
        from seawall.durable.link import cuttable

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
