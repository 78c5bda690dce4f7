"""The `transaction` decorator, which runs a function again when its transaction loses to another one.

A deadlock or a serialization failure undoes a whole transaction, so a single statement can never be retried.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from seawall._calls.attempt import current_attempt
from seawall._calls.classify.retry_info import outcome_unknown, retry_info_of
from seawall._calls.classify.verdicts import IGNORED, Verdict
from seawall._calls.errors import SeawallError
from seawall._calls.executor import execute_async, execute_sync
from seawall._sql.adapters import SqlAdapter
from seawall._sql.autocommit import in_autocommit
from seawall._sql.commits import COMMITTED
from seawall._sql.conflicts import is_conflict, is_read_only
from seawall.sqlalchemy._engines import dependency_of
from seawall.sqlalchemy._errors import connection_error, own_error

P = ParamSpec("P")
R = TypeVar("R")


class _TransactionAdapter(SqlAdapter):
    """Decides whether the function may run again. Each call has its own."""

    _memo: Mapping[Hashable, object] = MappingProxyType({})

    _has_run = False

    def begin_attempt(self) -> None:
        self._memo, self._has_run = current_attempt().call.memo, False

    def begin_function(self) -> None:
        self._has_run = True

    def judge_error(self, error: Exception) -> Verdict:
        info = retry_info_of(error)
        if not isinstance(error, exc.SQLAlchemyError) and (info is None or info.by != id(self.dependency._state)):
            return IGNORED  # whatever else the function called, it was not the database
        return super().judge_error(error)._replace(unsent=not (self._has_run or outcome_unknown(error)))

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        if COMMITTED in self._memo:
            return "it has committed a transaction or may have, which would be repeated"
        if verdict.unsent:
            return None
        if isinstance(end, Exception) and not isinstance(end, SeawallError) and (is_conflict(end) or is_read_only(end)):
            return None
        return "it was no deadlock or serialization failure"


def transaction(
    source: "Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any]",
) -> Callable[[Callable[Concatenate[Any, P], R]], Callable[P, R]]:
    """Decorate a function to run in a transaction of its own, and again if that loses to another one.

    `source` is a protected engine, or a session maker that is bound to one. The function's first argument is the
    connection or the session, which its callers leave out. The dependency's `timeout` bounds each run of it.
    """
    if not isinstance(source, Engine | AsyncEngine | sessionmaker | async_sessionmaker):
        raise TypeError(f"transaction takes an engine or a session maker, not a {type(source).__name__}")
    is_async = isinstance(source, AsyncEngine | async_sessionmaker)
    begin: Callable[[], Any] = source.begin

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = getattr(function, "__name__", "the transaction")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{name} is a generator: its body would run after the transaction has ended")
        if inspect.iscoroutinefunction(function) != is_async:
            raise TypeError(f"{name} must be {'an async' if is_async else 'a plain'} def for a {type(source).__name__}")

        def attempt(adapter: _TransactionAdapter, /, *args: Any, **kwargs: Any) -> Any:
            adapter.begin_attempt()
            with begin() as opened:
                _prepare(opened)
                adapter.begin_function()
                return function(opened, *args, **kwargs)

        async def async_attempt(adapter: _TransactionAdapter, /, *args: Any, **kwargs: Any) -> Any:
            adapter.begin_attempt()
            async with begin() as opened:
                await opened.run_sync(_prepare)
                adapter.begin_function()
                return await function(opened, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            adapter = _adapter(source, name)
            return execute_sync(adapter, attempt)(adapter, *args, **kwargs)

        async def async_run(*args: Any, **kwargs: Any) -> Any:
            adapter = _adapter(source, name)
            return await execute_async(adapter, async_attempt)(adapter, *args, **kwargs)

        protected: Any = functools.wraps(function)(async_run if is_async else run)
        # Frameworks read the signature to decide what to pass.
        signature = inspect.signature(function)
        protected.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return protected  # type: ignore[no-any-return]

    return decorate


def _adapter(source: Any, name: str) -> _TransactionAdapter:
    # Looked up at each call, since a session maker is often bound after the functions that use it are defined.
    engine = source if isinstance(source, Engine | AsyncEngine) else source.kw.get("bind")
    dependency = dependency_of(engine) if isinstance(engine, Engine | AsyncEngine) else None
    if dependency is None:
        raise ValueError(f"{name} needs an engine that seawall.sqlalchemy.protect(engine, dependency) was called on")
    return _TransactionAdapter(dependency, own_error, name, connection_error)


def _prepare(opened: Connection | Session) -> None:
    connection = opened.connection() if isinstance(opened, Session) else opened
    pooled = connection.connection
    if in_autocommit(pooled.dbapi_connection, pooled.driver_connection):
        raise ValueError("this engine is in autocommit, where running the function again would repeat its writes")
