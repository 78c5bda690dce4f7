"""One request and all its attempts: what may be sent again, what the server is told, and what each end means.

An attempt is one or more hops, since redirects and authentication make further requests. An adapter reports its
progress here, and asks here before each wait.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from seawall._calls import trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import Attempt, current_attempt
from seawall._calls.call_events import TimedOut
from seawall._calls.classify.responses import judge_response
from seawall._calls.classify.verdicts import RETRYABLE, UNAVAILABLE, Outcome, Verdict
from seawall._calls.errors import AttemptTimeout, SeawallError
from seawall._headers import names
from seawall._headers.margin import less_margin
from seawall._headers.names import SAFE_METHODS
from seawall._http_client import keys
from seawall._http_client.bodies import Body
from seawall._http_client.options import ClientOptions, shortest
from seawall._util import clock, events
from seawall._util.paths import path_shape
from seawall._util.text import duration

T = TypeVar("T")

_IDEMPOTENT_METHODS = SAFE_METHODS | {"PUT", "DELETE"}

# A timeout is not the server's fault if the wait for a connection took this much of the attempt.
_POOL_SHARE_THAT_EXCUSES = 0.1
# Sockets round their timeouts.
_TIMER_SLACK = 0.002

# How much of a failed stream's body is kept for the caller, when its connection is freed for the retry.
MOST_FAILED_BODY = 1024 * 1024
# What follows this status is a WebSocket. It has its own timeouts, and lives too long to hold a slot.
SWITCHING_PROTOCOLS = 101

active: ContextVar["Exchange | None"] = ContextVar("seawall.exchange", default=None)


class Exchange(CallAdapter):
    """`origin` is the scheme, host and port, with no credentials. `with exchange:` goes around each attempt."""

    attempt: Attempt
    # When the wait that is under way must end: with the attempt, or later with a stream's idle timeout.
    ends_at: float
    # Whether this attempt has sent anything. None if we cannot tell: under a foreign transport, or a scripted fault.
    sent: bool | None = None
    pool_wait = 0.0
    # The request is made inside `protect` on the same dependency, which does the retrying.
    is_nested = False
    _write: keys.Write | None = None
    _judged: tuple[int, Verdict] | None = None

    def __init__(
        self,
        options: ClientOptions,
        method: str,
        origin: str,
        path: str,
        headers: Mapping[str, Any],
        body: Body,
        **error_attributes: object,
    ) -> None:
        is_write = method not in SAFE_METHODS
        has_key = is_write and bool(headers.get(names.IDEMPOTENCY_KEY))
        self.needs_key = is_write and options.idempotency_keys and not has_key
        idempotent = method in _IDEMPOTENT_METHODS or options.idempotent or has_key or self.needs_key
        super().__init__(options.dependency, target=f"{method} {origin}", idempotent=idempotent)
        self.host, self.endpoint = origin, f"{self.target}{path_shape(path)}"
        # A PUT, or a POST with a key, may be sent twice, but it is still one step of a write.
        self.has_effect = is_write and not options.idempotent
        self.plain_types = set()
        self.options = options
        self.origin = origin
        self.body = body
        self.error_attributes = error_attributes
        self._method = method

    def __enter__(self) -> None:
        self.attempt = current_attempt()
        self.ends_at = self.attempt.ends_at
        self.sent, self.pool_wait, self.is_nested = False, 0.0, self.attempt.owner is not None
        self._judged = None
        self._token = active.set(self)

    def __exit__(self, *exception: object) -> None:
        # The attempt refers to this call adapter. A cycle would keep bodies and dropped streams until the next
        # collection.
        del self.attempt
        try:  # noqa: SIM105
            active.reset(self._token)
        except ValueError:  # an abandoned coroutine, closed by the garbage collector in some other context
            pass

    @property
    def is_write(self) -> bool:
        """Each run of a function would generate a key of its own."""
        return self.needs_key or not self.idempotent

    def allow_hedging(self, *, is_streamed: bool) -> None:
        self.can_hedge = self._method in SAFE_METHODS and self.body.is_in_memory and not is_streamed

    def for_hedge(self) -> "Exchange":
        twin = copy.copy(self)
        twin.body, twin.error_attributes = Body(), dict(self.error_attributes)
        return twin

    def key(self, identify: Callable[[], Hashable]) -> str:
        """The generated idempotency key, if `needs_key`. Ask once in each attempt."""
        self._write = self._write or keys.write_for(self.attempt, identify)
        if self._write is None:
            self.sent, name = True, self.dependency.name  # the write that it may be was sent
            message = (
                f"{name}: {self.target} was not sent, since a retried function made it in the place of a different "
                f"write. Build the request outside the function, or give it an {names.IDEMPOTENCY_KEY} of your own"
            )
            raise self.own_error(keys.ChangedWrite(message, dependency=name))
        self._write.sends += 1
        return self._write.key

    def sends_key_to(self, origin: str) -> bool:
        """Whether a hop to `origin` keeps the request's idempotency key.

        The caller's own key follows every redirect, since it may be all that stops the caller's next try from
        repeating the write. A key that we generated is only for the server that the client was set up for.
        """
        return not self.needs_key or _is_same_server(self.origin, origin)

    def note_destination(self, method: str, origin: str) -> None:
        """Call before each hop. Another server may not honour idempotency keys, so a write to it is not retried."""
        if not (_is_same_server(self.origin, origin) or method in _IDEMPOTENT_METHODS or self.options.idempotent):
            self.idempotent = False

    def begin_hop(self) -> None:
        self.sent = self.sent or None

    def watch_hop(self) -> None:
        """The caller promises to set `sent` before the hop's first byte goes out."""
        self.sent = self.sent or False

    def take_body(self) -> bool:
        """Before a hop that carries the body. False if it is spent."""
        ready = self.body.rewind()
        self.body.used = True
        return ready

    def seconds_left(self) -> float:
        return self.ends_at - clock.now()

    def bounded(self, timeout: float | None) -> float | None:
        """A socket's timeout for its next wait, cut to the time left. Raises TimeoutError if there is none.

        A timeout for each read is not enough: a reply that drips never trips it.
        """
        left = self.seconds_left()
        if left <= 0:
            raise TimeoutError("timed out")
        return shortest(timeout, left)

    def longest_wait(self) -> float | None:
        """A timeout to hand to a transport whose sockets are out of our reach."""
        return max(self.seconds_left(), 0.001) if self.options.enforcing else None

    def restart_idle_timeout(self) -> None:
        self.ends_at = clock.now() + self.options.idle_timeout

    @property
    def is_late(self) -> bool:
        return self.seconds_left() <= _TIMER_SLACK

    def tells_timeout_to(self, origin: str) -> bool:
        return origin == self.origin and self.options.enforcing

    def timeout_header(self) -> str:
        return str(max(1, int(1000 * less_margin(self.seconds_left()))))

    def may_be_retried(self, response: object) -> bool:
        """If so, a stream's body must be read and its connection freed within the attempt."""
        return self.options.enforcing and self.judge_result(response).outcome in RETRYABLE

    def end_with(self, response: T) -> T:
        """The attempt's result. A success is declared plain, so that it takes the driver's short way out."""
        self.plain_types = {type(response)} if self.judge_result(response).outcome is Outcome.SUCCESS else set()
        return response

    def deliver(self, response: Any) -> None:
        """Take note of the response that the caller gets."""
        if names.DEGRADED in response.headers and self.options.enforcing:
            trail.mark_degraded(self.dependency.name)

    async def within_idle_timeout(self, read: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(shortest(self.options.idle_timeout)) as limit:
                return await read
        except TimeoutError as error:
            if limit.expired():
                raise self.idle_error() from error
            raise

    def idle_error(self) -> Exception:
        """Report a stream that fell silent, and return the error for it."""
        name, limit = self.dependency.name, self.options.idle_timeout
        events.emit(TimedOut(name, self.target, limit, limit, False, False))
        message = f"{name}: the stream from {self.target} was silent for the idle timeout of {duration(limit)}"
        return self.own_error(AttemptTimeout(message, dependency=name))

    def spent_body_message(self) -> str:
        return f"{self.dependency.name}: the request's body has been read, and cannot be sent again"

    def cut_message(self) -> str:
        return f"{self.dependency.name}: the body of this failed response was cut off at {MOST_FAILED_BODY} bytes"

    def judge_result(self, result: Any) -> Verdict:
        if self._judged is None or self._judged[0] != id(result):
            status = getattr(result, "status_code", None) or result.status
            verdict = self.dependency._classifier.amend(result, judge_response(status, result.headers))
            self._judged = id(result), self._settle(verdict)
        return self._judged[1]

    def judge_error(self, error: Exception) -> Verdict:
        verdict = self._settle(self.dependency._classifier.judge_error(error))
        if self.sent is False:
            self.body.used = False
            if self._write is not None:
                self._write.sends -= 1
        if verdict.timed_out and self.pool_wait > _POOL_SHARE_THAT_EXCUSES * self.dependency.timeout:
            verdict = verdict._replace(outcome=Outcome.REJECTED)
        return verdict._replace(unsent=verdict.unsent if self.sent is None else not self.sent)

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        self.sent = None  # the next attempt may be a scripted fault, which never enters the block
        if not (self.idempotent or verdict.unsent):
            return f"a {self._method} without an {names.IDEMPOTENCY_KEY} may have had its effect"
        if not self.body.rewind():
            return "its body cannot be sent again"
        return None

    def own_error(self, error: SeawallError) -> Exception:
        return self.options.errors.blend(error, **self.error_attributes)

    def connection_error(self, error: ConnectionError) -> Exception:
        return self.options.errors.wrap(error, **self.error_attributes)

    def _settle(self, verdict: Verdict) -> Verdict:
        is_final = verdict.outcome is Outcome.SUCCESS or (verdict.status and verdict.outcome not in UNAVAILABLE)
        if self._write is not None and is_final:
            self._write.settle()
        return verdict


def _is_same_server(origin: str, destination: str) -> bool:
    """Whether `destination` is `origin`, or its upgrade from HTTP to HTTPS on the default ports."""
    if destination == origin:
        return True
    host = origin.removeprefix("http://").removesuffix(":80")
    return destination.removesuffix(":443") == f"https://{host}"


def bounded(timeout: float | None) -> float | None:
    """`Exchange.bounded`, for whichever request is under way here."""
    exchange = active.get()
    return timeout if exchange is None else exchange.bounded(timeout)
