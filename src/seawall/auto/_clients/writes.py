"""Notices the writes of libraries that are not covered, so that the deadline does not split those either.

Their calls are neither bounded nor counted. A method that writes only tells its request so, and then runs.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from types import ModuleType
from typing import Any

from seawall._calls import serving
from seawall._headers.names import SAFE_METHODS
from seawall._sql.statements import Effect, effect_of
from seawall._sql.watching import Watcher, is_called_from, statement_of, subclass, watched_class
from seawall.auto import _hook, _patching, _work
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

# Says from a method's object, its name and its positional arguments whether the call writes.
IsWrite = Callable[[Any, str, tuple[Any, ...]], bool]

# asyncpg's pool sends this after every use of a connection.
_POOL_RESET = "SELECT pg_advisory_unlock_all();"
# Where `factory` stands among the arguments of `sqlite3.connect`.
_FACTORY_POSITION = 5
# These see the writes on their own connections.
_ORMS = ("django.db.", "sqlalchemy.", "seawall.")


def always(owner: Any, method: str, arguments: tuple[Any, ...]) -> bool:
    return True


def _statement_writes(dialect: str, owner: Any, method: str, arguments: tuple[Any, ...]) -> bool:
    sql = statement_of(owner, method, arguments)
    return Effect.WRITE in effect_of(sql, dialect) and not sql.startswith(_POOL_RESET)


_postgresql, _mysql, _sqlite = (partial(_statement_writes, dialect) for dialect in ("postgresql", "mysql", "sqlite"))


def _prepared(statement: Any, method: str, arguments: tuple[Any, ...]) -> bool:
    return _postgresql(statement, method, (statement.get_query(),))


_COLLECTION = (
    "insert_one insert_many replace_one update_one update_many delete_one delete_many bulk_write "
    "find_one_and_delete find_one_and_replace find_one_and_update"
)
_MEMCACHED = "set set_many set_multi add replace append prepend cas delete delete_many delete_multi incr decr"
_RPC_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")

# By the module whose import is watched for: its classes, their methods that may write, and when those do.
# A module or method that begins with "?" came with a later release. If any other is missing, writes count as unseen.
_METHODS: dict[str, list[tuple[str, str, IsWrite]]] = {
    "psycopg": [
        ("psycopg:Cursor", "execute executemany copy stream", _postgresql),
        ("psycopg:AsyncCursor", "execute executemany copy stream", _postgresql),
    ],
    "asyncpg": [
        ("asyncpg:Connection", "execute executemany fetch fetchrow fetchval ?fetchmany cursor", _postgresql),
        ("asyncpg:Connection", "copy_to_table copy_records_to_table", always),
        ("asyncpg.prepared_stmt:PreparedStatement", "executemany fetch fetchrow fetchval ?fetchmany", _prepared),
    ],
    "pymysql": [("pymysql.connections:Connection", "query", _mysql)],
    "aiomysql": [("aiomysql:Connection", "query", _mysql)],
    "MySQLdb": [("MySQLdb.connections:Connection", "query", _mysql)],
    "aiosqlite": [
        ("aiosqlite:Connection", "execute executemany executescript execute_insert execute_fetchall", _sqlite),
        ("aiosqlite:Cursor", "execute executemany executescript", _sqlite),
    ],
    "pymongo": [
        ("pymongo.collection:Collection", _COLLECTION, always),
        ("pymongo.database:Database", "command", always),
        ("pymongo:MongoClient", "?bulk_write", always),
        ("?pymongo.asynchronous.collection:AsyncCollection", _COLLECTION, always),
        ("?pymongo.asynchronous.database:AsyncDatabase", "command", always),
        ("?pymongo.asynchronous.mongo_client:AsyncMongoClient", "bulk_write", always),
    ],
    # Like a POST, any call may write. These classes are private, and the public ones are only their interfaces.
    "grpc": [
        *((f"grpc._channel:_{kind}MultiCallable", "__call__ ?with_call ?future", always) for kind in _RPC_KINDS),
        *((f"grpc.aio._channel:{kind}MultiCallable", "__call__", always) for kind in _RPC_KINDS),
    ],
    "kombu.transport.pyamqp": [("kombu:Producer", "publish", always)],
    "pika": [
        ("pika.channel:Channel", "basic_publish", always),
        # This one calls the other from a thread of its own, which knows nothing of the request.
        ("?pika.adapters.thread_safe_connection:Channel", "basic_publish", always),
    ],
    "aio_pika": [("aio_pika:Exchange", "publish", always)],
    "confluent_kafka": [("confluent_kafka:Producer", "produce ?produce_batch", always)],
    "confluent_kafka.aio": [("confluent_kafka.aio:AIOProducer", "produce", always)],
    "kafka": [("kafka:KafkaProducer", "send", always)],
    "aiokafka": [("aiokafka:AIOKafkaProducer", "send send_batch", always)],
    "nats": [("nats.aio.client:Client", "publish request", always)],
    "aiosmtplib": [("aiosmtplib:SMTP", "data", always)],
    "ldap3": [("ldap3:Connection", "add delete modify modify_dn extended", always)],
    "pymemcache": [("pymemcache.client.base:Client", _MEMCACHED, always)],
}


def watch(library: str) -> bool:
    """Returns whether the library's writes are seen from now on. They are not if it is unknown, or has changed."""
    try:
        if library == "psycopg2":
            _watch_psycopg2(importlib.import_module(library))
            return True
        for path, names, is_write in _METHODS[library]:
            _watch_class(path, names, is_write)
    except Exception:  # this runs inside the service's `import`, which must not fail
        return False
    return True


def _watch_methods(kind: type, names: str, is_write: IsWrite) -> None:
    for name in _expected_methods(kind, names):
        _patching.wrap(kind, name, partial(_noting_writes, is_write, name))


def _expected_methods(kind: type, names: str) -> list[str]:
    return [name.lstrip("?") for name in names.split() if not name.startswith("?") or name[1:] in dir(kind)]


def _note_write(is_write: IsWrite, owner: Any, method: str, arguments: tuple[Any, ...]) -> None:
    # A driver under a covered ORM runs inside an attempt, and there only the commit counts.
    if serving.current.get() is not None and not is_exempt() and is_write(owner, method, arguments):
        _work.note_write()


def _noting_writes(is_write: IsWrite, name: str, original: Function) -> Function:
    def method(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _note_write(is_write, owner, name, arguments)
        return original(owner, *arguments, **keywords)

    async def async_method(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return await method(owner, *arguments, **keywords)

    return async_method if inspect.iscoroutinefunction(original) else method


def _watch_class(path: str, names: str, is_write: IsWrite) -> None:
    module_name, _, name = path.lstrip("?").partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError:
        if path.startswith("?"):
            return
        raise
    kind = getattr(module, name)
    try:
        _watch_methods(kind, names, is_write)
    except TypeError:  # a class that is written in C cannot be changed
        watched = subclass(kind)
        _watch_methods(watched, names, is_write)
        _patching.stand_in(module, name, watched)
        for heir in set(kind.__subclasses__()) - {watched}:
            _change_base(heir, kind, watched)


def _change_base(heir: type, old: type, new: type) -> None:
    """A library's own subclass must remain a subclass of what the library exports, and is then watched too."""
    bases = heir.__bases__
    heir.__bases__ = tuple(new if base is old else base for base in bases)
    _patching.on_undo(lambda: setattr(heir, "__bases__", bases))


# The classes of psycopg2 and sqlite3 are written in C. Their connections and cursors get watched subclasses, through
# the factories that these drivers accept.


def _watching_factory(factory: Any, watched_class_for: Callable[[type], type]) -> Any:
    """A factory is a class, or a function. What a function makes has its class changed, if Python allows that."""
    if isinstance(factory, type):
        return watched_class_for(factory)

    def make(*arguments: Any, **keywords: Any) -> Any:
        made = factory(*arguments, **keywords)
        try:
            made.__class__ = watched_class_for(type(made))
        except TypeError:
            _hook.note_unseen_writes(f"a {type(made).__name__} from a factory function, whose writes cannot be seen")
            serving.note_effect()
        return made

    return make if callable(factory) else factory


def _cursor_factory(factory: Any, watcher: Watcher) -> Any:
    return _watching_factory(factory, lambda kind: watched_class(kind, watcher))


def _connection_factory(factory: Any, watched: type) -> Any:
    """`watched` is our subclass of the driver's own class."""
    return watched if factory is None else _watching_factory(factory, lambda kind: _combined(kind, watched))


@lru_cache(maxsize=64)
def _combined(kind: type, watched: type) -> type:
    if kind is watched.__base__:
        return watched
    if issubclass(kind, watched) or not issubclass(kind, watched.__bases__):
        return kind
    # The service's class goes first, since it may choose the class of its cursors.
    return subclass(kind, watched)


def _watch_psycopg2(psycopg2: ModuleType) -> None:
    plain, watcher = psycopg2.extensions, partial(_note_write, _postgresql)

    class connection(plain.connection):  # type: ignore[misc,name-defined]
        def cursor(self, name: Any = None, cursor_factory: Any = None, *arguments: Any, **keywords: Any) -> Any:
            factory = _cursor_factory(cursor_factory or self.cursor_factory or plain.cursor, watcher)
            return super().cursor(name, factory, *arguments, **keywords)

    def with_factory(original: Function) -> Function:
        def connect(dsn: Any = None, connection_factory: Any = None, *arguments: Any, **keywords: Any) -> Any:
            return original(dsn, _connection_factory(connection_factory, connection), *arguments, **keywords)

        return connect

    _patching.wrap(psycopg2, "connect", with_factory)


def patch_sqlite(sqlite3: ModuleType) -> None:
    def on_watched_cursor(name: str) -> Function:
        # The original would return a plain cursor, on which the service can go on to write.
        @wraps(getattr(sqlite3.Connection, name))
        def shortcut(connection: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return getattr(cursor(connection), name)(*arguments, **keywords)

        return shortcut

    def cursor(connection: Any, factory: Any = sqlite3.Cursor) -> Any:
        return plain_cursor(connection, _cursor_factory(factory, watcher))

    plain_cursor, watcher = sqlite3.Connection.cursor, partial(_note_write, _sqlite)
    shortcuts = {name: on_watched_cursor(name) for name in ("execute", "executemany", "executescript")}
    watched = subclass(sqlite3.Connection, cursor=cursor, **shortcuts)

    def with_factory(original: Function) -> Function:
        def connect(*arguments: Any, **keywords: Any) -> Any:
            if is_called_from(_ORMS):
                return original(*arguments, **keywords)
            if len(arguments) > _FACTORY_POSITION:
                factory = _connection_factory(arguments[_FACTORY_POSITION], watched)
                arguments = (*arguments[:_FACTORY_POSITION], factory, *arguments[_FACTORY_POSITION + 1 :])
            else:
                keywords["factory"] = _connection_factory(keywords.get("factory"), watched)
            return original(*arguments, **keywords)

        return connect

    _patching.wrap(sqlite3, "connect", with_factory)
    _patching.replace(sqlite3.dbapi2, "connect", sqlite3.connect)


def patch_http_client(client: ModuleType) -> None:
    """For code that uses `http.client` itself, such as httplib2 and `xmlrpc.client`."""

    def noting_writes(original: Function) -> Function:
        def putrequest(connection: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
            if method not in SAFE_METHODS and not is_exempt():
                _work.note_write()
            return original(connection, method, *arguments, **keywords)

        return putrequest

    _patching.wrap(client.HTTPConnection, "putrequest", noting_writes)
