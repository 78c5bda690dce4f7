"""One typed stream of everything that Seawall decides. Logs, metrics and traces all read it, so they agree."""

import logging
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass

from seawall._util import clock
from seawall._util.forks import after_fork
from seawall._util.log_quota import LogQuota
from seawall._util.text import describe_error, printable

logger = logging.getLogger("seawall")


@dataclass(frozen=True)
class Event:
    """`str(event)` is the log line."""

    @property
    def level(self) -> int:
        return logging.WARNING

    @property
    def _log_group(self) -> Hashable:
        """Events of one type and group share a quota of log lines. Its values must be few: never a client's key."""
        return getattr(self, "dependency", None)


Listener = Callable[[Event], object]

# Replaced whole, never changed, so it is read without a lock. Hot paths skip routine events while it is empty.
listeners: tuple[Listener, ...] = ()
_subscriptions: dict[object, Listener] = {}

_busy_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("seawall.busy_listeners", default=())
_lock = threading.RLock()
_quota = LogQuota()


def subscribe(listener: Listener) -> Callable[[], None]:
    """Call `listener` with every event, in the thread and context where it happens. Returns the way to stop."""
    global listeners
    subscription = object()  # one function may be subscribed several times
    with _lock:
        _subscriptions[subscription] = listener
        listeners = tuple(_subscriptions.values())

    def unsubscribe() -> None:
        global listeners
        with _lock:
            _subscriptions.pop(subscription, None)
            listeners = tuple(_subscriptions.values())

    return unsubscribe


def emit(event: Event) -> None:
    """Never call this with a lock held: a listener may call back into Seawall."""
    if logger.isEnabledFor(level := event.level):
        kind: type = type(event)
        log(level, (kind, event._log_group), event)
    for listener in listeners:
        _tell(listener, event)


def _tell(listener: Listener, event: Event) -> None:
    busy = _busy_listeners.get()
    # A listener that makes a protected call would otherwise hear of it, and call again, without end.
    if listener in busy:
        return
    token = _busy_listeners.set((*busy, listener))
    try:
        listener(event)
    except Exception as error:
        log(logging.ERROR, "listener", f"a listener failed on {type(event).__name__}: {describe_error(error)}")
    finally:
        _busy_listeners.reset(token)


def log(level: int, group: Hashable, message: object) -> None:
    """Write a line, unless its group has used its quota: in an outage, logging must not become the second outage."""
    with _lock:
        skipped = _quota.take(group, clock.now())
    if skipped is not None:
        suffix = f" ({skipped} more like it were not logged)" if skipped else ""
        logger.log(level, "%s%s", printable(str(message)), suffix)


def reset_log_quota() -> None:
    global _lock, _quota
    _lock, _quota = threading.RLock(), LogQuota()


after_fork(reset_log_quota)
