"""Two ways to keep an operator's query on the index that makes it quick, however large the table is."""

import sqlalchemy as sa

from seawall.durable._db.sql import Dialect


def distinct_values(connection: sa.Connection, column: sa.ColumnElement[str]) -> list[str]:
    """Of a column that leads an index. It steps from value to value, where DISTINCT would read the whole index."""
    following = sa.select(sa.func.min(column)).where(column > sa.bindparam("after"))
    values: list[str] = []
    while value := connection.scalar(following, {"after": values[-1] if values else ""}):
        values.append(value)
    return values


def unindexed(column: sa.ColumnElement[str], dialect: Dialect) -> sa.ColumnElement[str]:
    """The column, for an equality that must only filter.

    Given the plain column, SQLite would take any index that starts with it, and MariaDB would sort every match.
    """
    return column if dialect == "postgresql" else column + ""
