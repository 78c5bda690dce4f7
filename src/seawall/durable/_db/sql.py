"""The few places where the SQL of the three databases differs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.compiler import SQLCompiler

from seawall._sql.autocommit import in_autocommit

if TYPE_CHECKING:
    Row = sa.Row[*tuple[Any, ...]]
    Select = sa.Select[*tuple[Any, ...]]
else:  # SQLAlchemy 2.0 takes other type arguments.
    Row, Select = sa.Row, sa.Select

Dialect = Literal["postgresql", "mysql", "sqlite"]
T = TypeVar("T")

# The most rows that one statement names. From 1,000 on, MariaDB turns a list into a join.
BATCH = 500
# About the most bytes of messages that one transaction writes. One that ran out of time would do so at every try.
BATCH_BYTES = 8 * 1024 * 1024

_DIALECTS: dict[str, Dialect] = {"postgresql": "postgresql", "mysql": "mysql", "mariadb": "mysql", "sqlite": "sqlite"}
POSTGRESQL_NOW = "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000 AS BIGINT)"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def dialect_of(dialect: str) -> Dialect:
    if dialect not in _DIALECTS:
        raise ValueError(f"Seawall's store runs on SQLite, PostgreSQL, MySQL and MariaDB, not on {dialect}")
    return _DIALECTS[dialect]


def autocommits(connection: sa.Connection) -> bool:
    """Whether each statement commits by itself."""
    pooled = connection.connection
    return pooled.dbapi_connection is not None and in_autocommit(pooled.dbapi_connection, pooled.driver_connection)


def refuse_autocommit(tx: Session | sa.Connection, statement: sa.ClauseElement, what: str) -> sa.Connection:
    """For a write that must share the fate of the caller's own. Returns the connection that it would run on."""
    connection = tx.connection(bind_arguments={"clause": statement}) if isinstance(tx, Session) else tx
    if not connection.in_transaction():
        connection.begin()  # as the first statement would, and with it the engine's `begin` hooks
    if autocommits(connection):
        raise ValueError(f"tx is in AUTOCOMMIT, so {what} would not commit or roll back with your own writes")
    return connection


_Statement = sa.Insert | sa.Update | sa.Delete | sa.TextClause


class Write(NamedTuple):
    """One plain statement, for a transaction that is not ours: `connection.execute(*write)`."""

    statement: _Statement
    parameters: Mapping[str, Any]

    def for_cursor(self, dialect: str) -> tuple[str, list[Any]]:
        """SQL with `%s` marks and its values, as a driver's or Django's cursor takes them."""
        compiled = _compile(self.statement, dialect, tuple(self.parameters))
        values = compiled.construct_params(dict(self.parameters))
        return str(compiled), [values[name] for name in compiled.positiontup or ()]


@cache
def _compile(statement: _Statement, dialect: str, names: tuple[str, ...]) -> SQLCompiler:
    return statement.compile(dialect=dialect_named(dialect, paramstyle="format"), column_keys=list(names))


def dialect_named(name: str, **options: Any) -> sa.Dialect:
    """For compiling only: it needs no driver and no server."""
    return sa.make_url(f"{name}://").get_dialect()(**options)


class Now(sa.sql.expression.FunctionElement[int]):
    """The database's time in milliseconds."""

    type = sa.BigInteger()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return {
        "postgresql": POSTGRESQL_NOW,
        "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
        "sqlite": "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
    }[_DIALECTS.get(compiler.dialect.name, "sqlite")]


def to_datetime(milliseconds: int) -> datetime:
    return _EPOCH + _MILLISECOND * milliseconds


def to_milliseconds(time: datetime) -> int:
    return (time.astimezone(UTC) - _EPOCH) // _MILLISECOND


def number(name: str) -> sa.BindParameter[int]:
    return sa.bindparam(name, type_=sa.BigInteger())


def constant(value: int) -> sa.ColumnElement[int]:
    """Written into the SQL, where the planner can see it."""
    return sa.literal_column(str(value), sa.BigInteger())


class _PlainArray(sa.TypeDecorator[Sequence[Any]]):
    """An array that psycopg gets as text. From a list, it takes longer to adapt than the server takes to run."""

    impl = postgresql.ARRAY
    cache_ok = True

    def __init__(self, item_type: sa.types.TypeEngine[Any]) -> None:
        super().__init__(item_type)
        self.item_type = item_type

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], Any] | None:
        if dialect.driver.startswith("psycopg"):
            return lambda items: "{" + ",".join(map(str, items)) + "}"
        return None


def plain_array(item_type: sa.types.TypeEngine[Any]) -> sa.ColumnElement[Any]:
    """The parameter `listed` as an array of PostgreSQL's, for values that hold only letters and digits."""
    return sa.cast(sa.bindparam("listed", type_=_PlainArray(item_type)), _PlainArray(item_type))


def in_list(
    column: sa.ColumnElement[Any], dialect: Dialect, name: str = "listed", *, plain: bool = False
) -> sa.ColumnElement[bool]:
    """`column` is in the parameter `name`. `plain` says that the values hold only letters and digits."""
    if dialect == "postgresql":  # an array keeps the statement the same for every length
        kind = _PlainArray if plain or isinstance(column.type, sa.Integer) else postgresql.ARRAY
        return column == sa.any_(sa.bindparam(name, type_=kind(column.type)))
    return column.in_(sa.bindparam(name, expanding=True))


def not_in_list(column: sa.ColumnElement[int], dialect: Dialect, name: str = "listed") -> sa.ColumnElement[bool]:
    if dialect == "postgresql":
        return column != sa.all_(sa.bindparam(name, type_=_PlainArray(column.type)))
    return column.not_in(sa.bindparam(name, expanding=True))


def json_rows(dialect: Dialect, **columns: sa.types.TypeEngine[Any]) -> sa.Subquery:
    """A table made from the parameter `rows`, a JSON list of lists. Its column `n` numbers the rows.

    So one statement with one parameter takes any number of rows, on every database and driver.
    """
    fields = [(index, name, isinstance(kind, sa.Integer)) for index, (name, kind) in enumerate(columns.items())]
    if dialect == "postgresql":
        values = [f"CAST(r ->> {i} AS {'BIGINT' if whole else 'TEXT'}) AS {name}" for i, name, whole in fields]
        source = "jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB)) WITH ORDINALITY AS given (r, n)"
    elif dialect == "mysql":
        text = "LONGTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
        paths = ", ".join(f"{name} {'BIGINT' if whole else text} PATH '$[{i}]'" for i, name, whole in fields)
        values, source = list(columns), f"JSON_TABLE(:rows, '$[*]' COLUMNS (n FOR ORDINALITY, {paths})) AS given"
    else:
        values = [f"json_extract(value, '$[{i}]') AS {name}" for i, name, _ in fields]
        source = "(SELECT key AS n, value FROM json_each(:rows))"
    select = sa.text(f"SELECT n, {', '.join(values)} FROM {source}").bindparams(sa.bindparam("rows", type_=sa.Text()))
    typed = [sa.column(name, kind) for name, kind in {"n": sa.Integer(), **columns}.items()]
    return select.columns(*typed).subquery("json_rows")


def qualified_name(connection: sa.Connection, table: sa.Table) -> str:
    return schema_prefix(connection, table) + table.name


def schema_prefix(connection: sa.Connection, table: sa.Table) -> str:
    """For text that reaches PostgreSQL as it is, with no `schema_translate_map` applied and no `%%` undone."""
    schema = connection.schema_for_object(table)
    return '"' + schema.replace('"', '""') + '".' if schema else ""


def force_index(index: str, select: Select, table: sa.FromClause) -> Select:
    """A queue's size swings faster than its statistics follow, so MySQL is told which index to read."""
    for dialect in ("mysql", "mariadb"):
        select = select.with_hint(table, f"FORCE INDEX ({index})", dialect)
    return select


def planned_afresh(select: Select, dialect: Dialect, required: sa.BindParameter[str]) -> Select:
    """For a query that a driver may prepare. A plan that PostgreSQL kept from an empty queue would scan a full one.

    PostgreSQL keeps a plan only if it looks as cheap as one made for the actual values. So this adds a costly
    condition, which falls away once the planner knows that `required` is not NULL.
    """
    if dialect != "postgresql":
        return select
    costly = sa.text("(SELECT count(*) FROM generate_series(1, 1000000)) > 0")
    return select.where(sa.or_(sa.cast(required, sa.Text()).is_not(None), costly))


@cache
def delete_by_keys(table: sa.Table, dialect: Dialect) -> sa.Delete:
    """Delete by primary key. In a small table MySQL would scan, and wait for each uncommitted row that it met."""
    [key] = table.primary_key
    delete = sa.delete(table).where(in_list(key, dialect))
    return delete.prefix_with(table.name).with_hint("FORCE INDEX (PRIMARY)") if dialect == "mysql" else delete


def update_by_keys(table: sa.Table, dialect: Dialect) -> sa.Update:
    [key] = table.primary_key
    update = sa.update(table).where(in_list(key, dialect))
    return update.with_hint("FORCE INDEX (PRIMARY)") if dialect == "mysql" else update


def insert_if_new(table: sa.Table, dialect: Dialect) -> sa.Insert:
    """Its row count tells which. It needs no savepoint, which on SQLite's default driver would outlive a rollback."""
    if dialect == "mysql":
        insert = sa.insert(table).prefix_with("IGNORE")
    else:
        insert = (sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)).on_conflict_do_nothing()
    return insert.inline().execution_options(preserve_rowcount=True)


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


def within(budget: int, items: Sequence[T], size: Callable[[T], int]) -> Sequence[T]:
    """The first items, up to and with the one that spends the budget."""
    for count, spent in enumerate(itertools.accumulate(map(size, items)), 1):
        if spent >= budget:
            return items[:count]
    return items


def for_keys(connection: sa.Connection, statement: sa.Executable, keys: Sequence[Any], **values: Any) -> list[Row]:
    """Run a statement made with `in_list` for any number of keys, and gather the rows that it returns."""
    rows: list[Row] = []
    for batch in batches(keys):
        result = connection.execute(statement, {"listed": batch, **values})
        if result.returns_rows:
            rows += result.all()
    return rows


def pairs_for_keys(
    connection: sa.Connection, statement: sa.Executable, keys: Sequence[Any], **values: Any
) -> dict[Any, Any]:
    """As `for_keys`, for a statement that returns two columns."""
    return {row[0]: row[1] for row in for_keys(connection, statement, keys, **values)}
