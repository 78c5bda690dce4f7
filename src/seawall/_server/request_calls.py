"""The server's end of `_calls/serving.py`: it passes what a request's calls report to its deadline and its worker."""

from seawall._calls import serving
from seawall._calls.serving import RunningCall, ServedRequest
from seawall._server.request_deadline import RequestDeadline
from seawall._server.workers.claim import WorkerClaim


class RequestCalls(ServedRequest):
    """Under two middlewares, the inner one's calls report to the outer one too, which alone holds the worker."""

    __slots__ = ("_outer", "claim", "deadline", "has_trusted_deadline", "is_open")

    def __init__(self, deadline: RequestDeadline, claim: WorkerClaim | None, *, has_trusted_deadline: bool) -> None:
        self._outer = outer = enclosing_request()
        self.deadline = deadline
        self.claim: WorkerClaim | None = claim if outer is None or claim is not None else outer.claim
        # False if an untrusted client's header has shortened the deadline.
        self.has_trusted_deadline: bool = has_trusted_deadline and (outer is None or outer.has_trusted_deadline)
        self.is_open = True

    @property
    def has_had_effect(self) -> bool:
        return self.deadline.is_lifted

    def seconds_per_call(self) -> float | None:
        return self.deadline.seconds_per_call

    def has_spare_workers(self) -> bool:
        return self.claim is None or self.claim.has_spare_workers()

    def brief_wait(self) -> float:
        return 0.0 if self.claim is None else self.claim.brief_wait()

    def is_short_of_workers(self) -> bool:
        return self.claim is not None and self.claim.is_short_of_workers()

    def refuses(self, dependency: str, host: str) -> bool:
        # After an effect, a refusal would split the write just as the deadline would.
        return self.claim is not None and self.claim.refuses(f"{dependency} {host}") and not self.deadline.is_lifted

    def timed_out(self, dependency: str, host: str, *, cut_short: bool) -> None:
        if self.claim is not None and (self.has_trusted_deadline or not cut_short):
            self.claim.timed_out(f"{dependency} {host}")

    def call_began(self, call: RunningCall | None, *, is_write: bool) -> None:
        if self._outer is not None:
            self._outer.call_began(call, is_write=is_write)
        deadline = self.deadline
        if call is not None:
            deadline.calls[call] = None
            if deadline.is_lifted:  # another thread may have lifted it since the call worked out its time
                call.extend()
        if is_write:
            deadline.writes.append(None)

    def call_ended(self, call: RunningCall | None, *, is_write: bool, had_effect: bool) -> None:
        if self._outer is not None:
            self._outer.call_ended(call, is_write=is_write, had_effect=had_effect)
        deadline = self.deadline
        if call is not None:
            deadline.calls.pop(call, None)
        if had_effect:
            deadline.note_effect()
        if is_write:
            deadline.writes.pop()


def enclosing_request() -> RequestCalls | None:
    """The request of a middleware further out. A task can also inherit one that has been answered, which is not it."""
    request = serving.current.get()
    return request if isinstance(request, RequestCalls) and request.is_open else None
