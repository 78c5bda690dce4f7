"""What changes during one attempt at an HTTP request: its time limit, and whether any of the request has left.

Whether it has left decides if a POST may be sent again. The adapters report each step here:

    UNSENT  --begin_hop-->    UNKNOWN     the library has the request, and a mock or a foreign transport may send it
    UNKNOWN --watch_hop-->    UNSENT      our hook is running, and will see the request before it leaves
    either  --presume_sent--> SENT        a connection has the request
    SENT    --take_back-->    as it was   that connection is seen to have sent nothing
    any     --confirm_sent--> SENT        for good: bytes have left, or an answer has come

UNSENT always takes a positive report. So if a library stops calling a hook, a write loses a retry and is not repeated.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from seawall._calls.classify.verdicts import Verdict
from seawall._calls.extension import Extension
from seawall._http_client.options import shortest
from seawall._util import clock

T = TypeVar("T")

# Sockets round their timeouts.
_TIMER_SLACK = 0.002


class SendState(Enum):
    UNSENT = auto()
    UNKNOWN = auto()
    SENT = auto()


UNSENT, UNKNOWN, SENT = SendState


class Progress:
    __slots__ = ("_before_hop", "_handed_out", "ends_at", "extension", "judged", "pool_wait", "send_state")

    def __init__(self, ends_at: float, send_state: SendState = UNSENT) -> None:
        # When the wait that is under way must end: with the attempt, or later with a stream's idle timeout.
        self.ends_at = ends_at
        # Set while `ends_at` is the end of a running attempt.
        self.extension: Extension | None = None
        self._handed_out: float | None = None
        self.send_state = self._before_hop = send_state
        self.pool_wait = 0.0
        # The id() of the response that the attempt ended with, and the verdict on it.
        self.judged: tuple[int, Verdict] | None = None

    @property
    def is_sent(self) -> bool:
        return self.send_state is SENT

    @property
    def is_proved_unsent(self) -> bool:
        return self.send_state is UNSENT

    def begin_hop(self) -> None:
        self.send_state = self._before_hop = SENT if self.is_sent else UNKNOWN

    def watch_hop(self) -> None:
        """The caller promises to call `presume_sent` before the hop's first byte goes out."""
        self.send_state = self._before_hop = SENT if self.is_sent else UNSENT

    def presume_sent(self) -> None:
        self.send_state = SENT

    def take_back(self) -> None:
        """This hop sent nothing after all. An earlier hop of the attempt still counts."""
        self.send_state = self._before_hop

    def confirm_sent(self) -> None:
        self.send_state = self._before_hop = SENT

    def waited_for_pool(self, seconds: float) -> None:
        self.pool_wait += seconds

    def restart_timer(self, seconds: float) -> None:
        self.ends_at, self.extension = clock.now() + seconds, None

    def seconds_left(self) -> float:
        if (extension := self.extension) is not None:
            self.ends_at += extension.take()
        return self.ends_at - clock.now()

    def leave_attempt(self) -> None:
        self.restart_timer(self.seconds_left())

    def hand_out(self) -> float:
        """The time left, for the library to use as a timeout. `bounded` knows it again, and takes the present one."""
        self._handed_out = max(self.seconds_left(), 0.001)
        return self._handed_out

    @property
    def is_late(self) -> bool:
        return self.seconds_left() <= _TIMER_SLACK

    def bounded(self, timeout: float | None) -> float | None:
        """A socket's timeout for its next wait, cut to the time left. Raises TimeoutError if there is none.

        A timeout for each read is not enough, since a reply that arrives a byte at a time never trips it.
        """
        left = self.seconds_left()
        if left <= 0:
            raise TimeoutError("timed out")
        return left if timeout == self._handed_out else shortest(timeout, left)

    def read(self, read: Callable[[float | None], T], timeout: float | None, timed_out: type[Exception]) -> T:
        """Call `read` with a `bounded` timeout. One that timed out took nothing, so it goes on if time was added."""
        while True:
            seconds, ends_at = self.bounded(timeout), self.ends_at
            try:
                return read(seconds)
            except timed_out:
                if seconds == timeout or self.is_late or self.ends_at == ends_at:
                    raise
