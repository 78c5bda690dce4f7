"""What is known of one attempt's traffic with Redis: when it must end, and whether its command can have left.

The hooks in `connections.py` and `pools.py` report here. A command counts as unsent only when one of them saw the
attempt fail in a step that comes before sending. So if redis-py stops calling a hook, we lose a retry at worst, and
never repeat a write.
"""

import math
from contextvars import ContextVar

from seawall._calls.extension import Extension
from seawall._calls.state import DependencyLike
from seawall._util import clock


class CommandState:
    """`with CommandState(...)` bounds all that the block does on our connections."""

    __slots__ = ("_extension", "_token", "dependency", "ends_at", "failed_early", "had_connection", "preparing", "sent")

    def __init__(self, dependency: DependencyLike, ends_at: float, extension: Extension | None = None) -> None:
        self.dependency, self.ends_at, self._extension = dependency, ends_at, extension
        self.sent = self.had_connection = False
        # Whether a `BeforeSending` step is running, and whether the last such step failed.
        self.preparing = self.failed_early = False

    def __enter__(self) -> None:
        self._token = current_state.set(self)

    def __exit__(self, *exception: object) -> None:
        current_state.reset(self._token)
        self._extension = None  # it refers to the attempt, which refers to this object

    @property
    def is_proved_unsent(self) -> bool:
        return self.failed_early and not self.sent

    def extend(self) -> bool:
        """Take any time that the attempt has gained, and say whether there was some."""
        gained = 0.0 if self._extension is None else self._extension.take()
        self.ends_at += gained
        return gained > 0

    def seconds_left(self) -> float | None:
        while (seconds := self.ends_at - clock.now()) <= 0:
            if not self.extend():
                raise TimeoutError("timed out")
        return None if seconds == math.inf else seconds


class BeforeSending:
    """Wraps a step that precedes the command, such as connecting. A handshake that it sends is not the command."""

    __slots__ = ("_command_state",)

    def __init__(self, state: CommandState) -> None:
        self._command_state = state

    def __enter__(self) -> None:
        self._command_state.preparing = True

    def __exit__(self, kind: object, *details: object) -> None:
        self._command_state.preparing, self._command_state.failed_early = False, kind is not None


current_state: ContextVar[CommandState | None] = ContextVar("seawall.redis.command_state", default=None)
