"""The `Session` that a handler gets as `tx`. It cannot commit by itself, and its hooks follow the real commit."""

from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session


class Owner(Protocol):
    def connection_for(self, statement: object) -> sa.Connection: ...

    def admit_task(self) -> None:
        """Raises if the handler has ended and the caller is one of its tasks."""

    def session_committed(self) -> bool:
        """The session has flushed and believes that it has committed. Returns whether the transaction now has."""


class HandlerSession(Session):
    def __init__(self, *arguments: Any, owner: Owner, **options: Any) -> None:
        # With this mode, its `commit()` only flushes, and cannot part the effect from the deduplication record.
        options |= {"join_transaction_mode": "rollback_only", "expire_on_commit": False}
        super().__init__(*arguments, **options)
        self._owner = owner

    def get_bind(self, mapper: Any = None, *, clause: object = None, **options: Any) -> sa.Connection:
        return self._owner.connection_for(mapper if clause is None else clause)

    def rollback(self) -> None:
        self._owner.admit_task()  # it does not come to `get_bind`
        super().rollback()

    @property
    def has_commit_hooks(self) -> bool:
        # SQLAlchemy makes a session's `dispatch` on first use, which takes longer than a quick handler does.
        return _has_commit_hooks(vars(self).get("dispatch", _HOOKS_OF_ALL_SESSIONS))

    def _before_commit(self) -> None:
        """SQLAlchemy has no setting that holds `after_commit` back, so its list of listeners is wrapped."""
        dispatch: Any = self.dispatch
        if not isinstance(dispatch.after_commit, _AfterCommit):
            dispatch.after_commit = _AfterCommit(dispatch.after_commit.for_modify(dispatch))


class AsyncHandlerSession(AsyncSession):
    """It is set up when first used, since that takes longer than a quick handler does.

    Any use reads an attribute that the constructor of `AsyncSession` sets, and so comes to `__getattr__`.
    """

    sync_session_class = HandlerSession
    sync_session: HandlerSession

    def __init__(self, owner: Owner) -> None:
        self._owner, self.is_set_up = owner, False

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("is_set_up") is False:
            self.is_set_up = True
            super().__init__(owner=self._owner)
        return object.__getattribute__(self, name)

    @property
    def has_commit_hooks(self) -> bool:
        return self.sync_session.has_commit_hooks if self.is_set_up else _has_commit_hooks(_HOOKS_OF_ALL_SESSIONS)

    def in_transaction(self) -> bool:
        return self.is_set_up and super().in_transaction()


def _has_commit_hooks(dispatch: Any) -> bool:
    return len(dispatch.before_commit) > 1 or bool(dispatch.after_commit)


class _AfterCommit:
    """Stands in for one session's `after_commit` listeners, and calls them only after a real commit."""

    def __init__(self, listeners: Any) -> None:
        self._listeners = listeners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def __call__(self, session: HandlerSession) -> None:
        # Any session calls them at the end of a savepoint too.
        if session.in_nested_transaction() or session._owner.session_committed():
            self._listeners(session)
        else:  # from now on, a `rollback()` must stop at what the handler believes to be committed
            session.join_transaction_mode = "create_savepoint"


sa.event.listen(HandlerSession, "before_commit", HandlerSession._before_commit)
_HOOKS_OF_ALL_SESSIONS = HandlerSession(owner=None).dispatch  # type: ignore[arg-type]
