"""`WorkerHeartbeat`, which makes the liveness probe fail when a worker's loop is stuck.

Each worker's heartbeat has its own name. With one name for two workers, the live one would hide the other.
"""

import itertools
import threading
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall._server.health.probes import Health

_lock = threading.Lock()
_heartbeats: "weakref.WeakKeyDictionary[Health, dict[str, WorkerHeartbeat]]" = weakref.WeakKeyDictionary()


class WorkerHeartbeat:
    """Named `worker`, `worker-2` and so on. That of a failed worker goes stale, until its `owner` starts another."""

    def __init__(self, health: "Health", owner: object, max_age: float) -> None:
        self._owner, self._failed = owner, False
        with _lock:
            taken = _heartbeats.setdefault(health, {})
            names = itertools.chain(["worker"], (f"worker-{number}" for number in itertools.count(2)))
            failed = [name for name, heartbeat in taken.items() if heartbeat._failed and heartbeat._owner is owner]
            self._name = failed[0] if failed else next(name for name in names if name not in taken)
            self._heartbeat = health.heartbeat(self._name, max_age=max_age)
            self._taken, taken[self._name] = taken, self

    def beat(self) -> None:
        self._heartbeat.beat()

    def end(self, *, failed: bool) -> None:
        with _lock:
            self._failed = failed
            if not failed:
                self._heartbeat.stop()
                del self._taken[self._name]
