"""Makes our errors instances of a client library's classes too, so that existing `except` clauses keep working."""

from typing import Any

from seawall._calls.classify.retry_info import attributes_to_pickle
from seawall._calls.errors import BulkheadFull, Rejected, SeawallError


class ClientErrors:
    """The client's classes for a timeout, a failure to connect, and perhaps a lost connection and a full pool."""

    def __init__(
        self,
        *,
        timeout: type[Exception],
        connection: type[Exception],
        lost: type[Exception] | None = None,
        pool: type[Exception] | None = None,
    ) -> None:
        self._timeout, self._connection, self._pool = timeout, connection, pool
        self._lost = lost or connection
        self._blends: dict[type[SeawallError], type[SeawallError]] = {}

    def blend(self, error: SeawallError, **attributes: object) -> Exception:
        """The same error as both ours and the client's. `attributes` are those that the client's errors have."""
        kind = type(error)
        if kind in self._blends.values():
            return error
        blended = (self._blends.get(kind) or self._blends.setdefault(kind, self._subclass(kind)))(str(error))
        vars(blended).update(vars(error))
        return _with(blended, attributes)

    def wrap(self, error: ConnectionError, **attributes: object) -> Exception:
        """Wrap a socket's error as the client would."""
        wrapped = (self._connection if isinstance(error, ConnectionRefusedError) else self._lost)(str(error))
        wrapped.__cause__ = error
        return _with(wrapped, attributes)

    def _subclass(self, kind: type[SeawallError]) -> type[SeawallError]:
        theirs = [self._connection if issubclass(kind, Rejected) else self._timeout]
        if issubclass(kind, BulkheadFull) and self._pool is not None:
            theirs.append(self._pool)
        return _blended_class(kind, *theirs)


_classes: dict[tuple[type[Exception], ...], type[SeawallError]] = {}


def _blended_class(ours: type[SeawallError], *theirs: type[Exception]) -> type[SeawallError]:
    def reduce(error: SeawallError) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name, so the receiver builds it again from its bases.
        return _unpickle, (str(error), ours, *theirs), attributes_to_pickle(error)

    bases, namespace = (ours, *theirs), {"__module__": ours.__module__, "__reduce__": reduce}
    return _classes.get(bases) or _classes.setdefault(bases, type(ours.__name__, bases, namespace))


def _unpickle(message: str, ours: type[SeawallError], *theirs: type[Exception]) -> SeawallError:
    return _blended_class(ours, *theirs)(message)


def _with(error: Exception, attributes: dict[str, object]) -> Exception:
    for name, value in attributes.items():
        setattr(error, name, value)
    return error
