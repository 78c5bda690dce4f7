"""One HTTP request across its attempts: what may be sent again, what the server is told, and what each result means.

An attempt is one or more hops, since redirects and authentication make further requests. What changes during an attempt
is in its `Progress`. The methods that judge, or that ask whether something may be done, change nothing.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from seawall._calls import trail
from seawall._calls.adapter import CallAdapter
from seawall._calls.attempt import Attempt, current_attempt
from seawall._calls.call_events import TimedOut
from seawall._calls.classify.responses import judge_response
from seawall._calls.classify.verdicts import RETRYABLE, UNAVAILABLE, Outcome, Verdict
from seawall._calls.deadlines import NEVER
from seawall._calls.errors import AttemptTimeout, SeawallError
from seawall._calls.extension import Extension
from seawall._headers import names
from seawall._headers.margin import less_margin
from seawall._headers.names import SAFE_METHODS
from seawall._http_client import keys
from seawall._http_client.bodies import Body
from seawall._http_client.options import ClientOptions, shortest
from seawall._http_client.progress import UNKNOWN, Progress
from seawall._util import clock, events
from seawall._util.paths import path_shape
from seawall._util.text import duration

T = TypeVar("T")

_IDEMPOTENT_METHODS = SAFE_METHODS | {"PUT", "DELETE"}

# A timeout is not the server's fault if the wait for a connection took this much of the attempt.
_SIGNIFICANT_POOL_WAIT_SHARE = 0.1
_CONFLICT = 409
_LONGEST_WAIT_FOR_A_KEY = 5.0

# How much of a failed stream's body is kept for the caller, when its connection is freed for the retry.
MOST_FAILED_BODY = 1024 * 1024
# After this status the connection is a WebSocket. That has its own timeouts, and lives too long to hold a slot.
SWITCHING_PROTOCOLS = 101

active: ContextVar["Exchange | None"] = ContextVar("seawall.exchange", default=None)


class Exchange(CallAdapter):
    """The `CallAdapter` for one HTTP request. `with exchange:` goes around each of its attempts.

    `origin` is the scheme, host and port, with no credentials.
    """

    attempt: Attempt
    progress: Progress
    # Whether the request is made inside `protect` on the same dependency, which does the retrying.
    is_nested = False
    _write: keys.KeyedWrite | None = None
    # Whether an earlier attempt may have reached the server.
    _was_sent_before = False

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
        # A PUT, or a POST with a key, is safe to repeat. It still has an effect, which lifts a request's deadline.
        self.has_effect = is_write and not options.idempotent
        self.plain_types = set()
        self.options = options
        self.origin = origin
        self.body = body
        self.error_attributes = error_attributes
        self._method, self._is_keyed = method, has_key or self.needs_key
        self._forget_progress()

    def __enter__(self) -> None:
        self.attempt = current_attempt()
        self.progress = Progress(self.attempt.ends_at)
        self.progress.extension = Extension()
        self.is_nested = self.attempt.owner is not None
        self._token = active.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_keyed and not self.progress.is_proved_unsent:
            for around in keys.attempts_around(self.attempt):
                around.call.sent_keyed_write = True
        # The attempt refers to this object. A cycle would keep bodies and dropped streams until the next collection.
        del self.attempt
        self.progress.leave_attempt()
        with suppress(ValueError):  # an abandoned coroutine, closed by the garbage collector in some other context
            active.reset(self._token)
        if error is not None:
            self._note_failure(error)

    def _note_failure(self, error: BaseException) -> None:
        if self.progress.is_proved_unsent:
            self.body.used = False
            if self._write is not None:
                self._write.sends -= 1
        elif self._write is not None and isinstance(error, Exception):  # a hook may have raised for a status
            self._settle_write(self.judge_error(error))

    def prepare_retry(self) -> None:
        self._was_sent_before = self._was_sent_before or not self.progress.is_proved_unsent
        self.body.rewind()
        self._forget_progress()

    def _forget_progress(self) -> None:
        """Reset to UNKNOWN. A scripted fault skips `with exchange:`, and must not see the last attempt's progress."""
        self.progress = Progress(NEVER, UNKNOWN)

    @property
    def is_write(self) -> bool:
        """A generated key does not make it safe to run an enclosing function twice, since each run gets its own."""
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
            # This may be a changed copy of a request that was sent, so its outcome is reported as unknown.
            self.progress.confirm_sent()
            name = self.dependency.name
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

    def take_body(self) -> bool:
        """Call before a hop that carries the body. False if the body has been read and cannot be rewound."""
        ready = self.body.rewind()
        self.body.used = True
        return ready

    def longest_wait(self) -> float | None:
        """The attempt's time left, as a timeout for a transport whose sockets we cannot bound ourselves."""
        return self.progress.hand_out()

    def restart_idle_timeout(self) -> None:
        self.progress.restart_timer(self.options.idle_timeout)

    def tells_timeout_to(self, origin: str) -> bool:
        return origin == self.origin

    def timeout_header(self) -> str:
        return str(max(1, int(1000 * less_margin(self.progress.seconds_left()))))

    def may_be_retried(self, response: object) -> bool:
        """Whether a retry may follow. If so, a stream must be read and its connection freed within the attempt."""
        return self.judge_result(response).outcome in RETRYABLE

    def end_with(self, response: T) -> T:
        """Judge the attempt's response, and keep the verdict for `judge_result`."""
        verdict = self.judge_result(response)
        if verdict.status == _CONFLICT and self._may_still_be_running(verdict, response):
            verdict = self._wait_for_key(verdict)
        self.progress.judged = id(response), verdict
        self._settle_write(verdict)
        return response

    def _may_still_be_running(self, verdict: Verdict, response: Any) -> bool:
        """Whether a 409 can mean that our own earlier attempt holds the key, as in Stripe and in the IETF draft."""
        is_final = verdict.retries_exhausted or "idempotent-replayed" in response.headers
        return self._is_keyed and self._was_sent_before and not is_final

    def _wait_for_key(self, verdict: Verdict) -> Verdict:
        """The earlier attempt has already outlasted one timeout, so an ordinary backoff would be far too short."""
        if verdict.retry_after is not None:
            return verdict
        half_of_the_rest = self.attempt.call.seconds_left(clock.now()) / 2
        return verdict._replace(retry_after=min(self.dependency.timeout, half_of_the_rest, _LONGEST_WAIT_FOR_A_KEY))

    def note_final_response(self, response: Any) -> None:
        """Call with the response that the caller gets. If the server marked it as degraded, that is passed on."""
        if names.DEGRADED in response.headers:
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

    def consumed_body_message(self) -> str:
        return f"{self.dependency.name}: the request's body has been read, and cannot be sent again"

    def truncated_body_message(self) -> str:
        return f"{self.dependency.name}: the body of this failed response was cut off at {MOST_FAILED_BODY} bytes"

    def judge_result(self, result: Any) -> Verdict:
        if (judged := self.progress.judged) is not None and judged[0] == id(result):
            return judged[1]
        return self.dependency._classifier.amend(result, self.built_in_verdict(result))

    def built_in_verdict(self, response: Any) -> Verdict:
        verdict = judge_response(getattr(response, "status_code", None) or response.status, response.headers)
        if verdict.status == _CONFLICT and self._may_still_be_running(verdict, response):
            return verdict._replace(outcome=Outcome.BUSY, conflict=True)
        return verdict

    def judge_error(self, error: Exception) -> Verdict:
        verdict, progress = self.dependency._classifier.judge_error(error), self.progress
        if verdict.timed_out and progress.pool_wait > _SIGNIFICANT_POOL_WAIT_SHARE * self.dependency.timeout:
            verdict = verdict._replace(outcome=Outcome.REJECTED)
        return verdict if progress.send_state is UNKNOWN else verdict._replace(unsent=progress.is_proved_unsent)

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        if not (self.idempotent or verdict.unsent):
            return f"a {self._method} without an {names.IDEMPOTENCY_KEY} may have had its effect"
        if not self.body.can_rewind():
            return "its body cannot be sent again"
        return None

    def own_error(self, error: SeawallError) -> Exception:
        return self.options.errors.blend(error, **self.error_attributes)

    def connection_error(self, error: ConnectionError) -> Exception:
        return self.options.errors.wrap(error, **self.error_attributes)

    def _settle_write(self, verdict: Verdict) -> None:
        is_final = verdict.outcome is Outcome.SUCCESS or (verdict.status and verdict.outcome not in UNAVAILABLE)
        if self._write is not None and is_final:
            self._write.settle()


class ObservedExchange(Exchange):
    """For observe-only mode. It sets no time limit, tells the server nothing, and leaves each response as it came.

    List it after a library's own exchange among the base classes, so that it replaces only what `Exchange` does.
    """

    def longest_wait(self) -> None:
        return None

    def tells_timeout_to(self, origin: str) -> bool:
        return False

    def may_be_retried(self, response: object) -> bool:
        return False

    def note_final_response(self, response: Any) -> None:
        pass


def _is_same_server(origin: str, destination: str) -> bool:
    """Whether `destination` is `origin`, or its upgrade from HTTP to HTTPS on the default ports."""
    if destination == origin:
        return True
    host = origin.removeprefix("http://").removesuffix(":80")
    return destination.removesuffix(":443") == f"https://{host}"


def bounded(timeout: float | None) -> float | None:
    """`Progress.bounded`, for whichever request is under way here."""
    exchange = active.get()
    return timeout if exchange is None else exchange.progress.bounded(timeout)
