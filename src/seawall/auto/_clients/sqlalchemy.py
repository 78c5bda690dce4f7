"""SQLAlchemy. An engine is handed to `seawall.sqlalchemy.protect` when a request first takes a connection from it.

By then the service has had the chance to protect it itself. An engine that only a migration or a script uses is never
touched.
"""

from asyncio import _get_running_loop
from traceback import walk_stack
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from seawall._calls import trail
from seawall._util.version_checks import unsupported
from seawall.auto import _hook, _patching, _settings, _work
from seawall.auto._calls import blocking, hosts
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "mariadb": 3306}
_MAY_WRITE = ("do_execute", "do_executemany", "do_execute_no_params", "do_commit", "do_commit_twophase")

# The host of each engine that has been looked at. An engine shares its dialect with the copies that it makes.
_seen: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def patch(sqlalchemy: ModuleType) -> None:
    if sqlalchemy.__version__.startswith("1."):
        raise unsupported("sqlalchemy", "2.0 interface")
    _patching.wrap(sqlalchemy.Engine, "raw_connection", _protecting)


def _protecting(original: Function) -> Function:
    def raw_connection(engine: Any) -> Any:
        host = _seen.get(engine.dialect)
        blocks_loop = _get_running_loop() is not None and not engine.dialect.is_async and engine.name != "sqlite"
        if (host is None or blocks_loop) and _is_for_a_request():
            host = host or (None if _is_for_a_store() else _protect(engine))
            if host and blocks_loop:
                blocking.report(host)
        return original(engine)

    return raw_connection


def _is_for_a_request() -> bool:
    work = _work.under_way()
    return work is not None and work.idle_timeout is None and not is_exempt()


def _protect(engine: Any) -> str:
    url = engine.url
    name = hosts.name_of(url.host, url.port or _DEFAULT_PORTS.get(engine.name)) if url.host else engine.name
    is_first = _seen.setdefault(engine.dialect, name) is name
    try:
        # Imported late, because importing it imports SQLAlchemy, which is what sets this patch off.
        from seawall.sqlalchemy._engines import dependency_of, protect

        if is_first and dependency_of(engine) is None:
            protect(engine, hosts.host_named(name).dependency)
            if _settings.current.observe_only:
                _hide_writes(engine.dialect)
    except (ImportError, ValueError) as error:
        _hook.note_not_covered(f"the database at {name} ({error})")
    return name


def _hide_writes(dialect: Any) -> None:
    """Without `seawall run`, this engine's writes would not keep a request's idempotency key."""
    for name in _MAY_WRITE:
        setattr(dialect, name, trail.hidden()(getattr(dialect, name)))


def _is_for_a_store() -> bool:
    """`seawall.durable` has engines of its own, and bounds its work on them itself."""
    return any(frame.f_globals.get("__name__", "").startswith("seawall.durable") for frame, _ in walk_stack(None))
