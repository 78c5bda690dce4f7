"""The client interceptor for blocking channels."""

import contextvars
import copy
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from seawall._calls.attempt import current_attempt
from seawall._calls.deadlines import most_time_left
from seawall._calls.dependency import Dependency
from seawall._calls.executor import execute_sync
from seawall._http_client.options import TimeoutSetting
from seawall._util.watchdog import later
from seawall.grpc._errors import Cancelled, as_status
from seawall.grpc._private_names import returns_a_future, waiting_with
from seawall.grpc._rpc import END, ClientSettings, Reply, Rpc, RpcWait, copy_of


class ClientInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """For `grpc.intercept_channel`. `idempotent` is True, or the names of the methods that are safe to repeat."""

    def __init__(
        self, dependency: Dependency, *, idempotent: bool | Iterable[str] = False, idle_timeout: TimeoutSetting = "auto"
    ) -> None:
        self._settings = ClientSettings(dependency, idempotent, idle_timeout)

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._intercept(continuation, client_call_details, request, sends_stream=False, gets_stream=False)

    def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._intercept(continuation, client_call_details, request, sends_stream=False, gets_stream=True)

    def intercept_stream_unary(self, continuation: Any, client_call_details: Any, request_iterator: Any) -> Any:
        return self._intercept(
            continuation, client_call_details, request_iterator, sends_stream=True, gets_stream=False
        )

    def intercept_stream_stream(self, continuation: Any, client_call_details: Any, request_iterator: Any) -> Any:
        return self._intercept(continuation, client_call_details, request_iterator, sends_stream=True, gets_stream=True)

    def _intercept(self, continuation: Any, details: Any, request: Any, **shape: bool) -> Any:
        returns_at_once = shape["gets_stream"] or returns_a_future(continuation)
        if returns_at_once:
            # Both are copied, since a caller may change them as soon as the stub has returned.
            details, request = copy_of(details), request if shape["sends_stream"] else copy.deepcopy(request)
        rpc = self._settings.rpc_type(self._settings, details, **shape)
        attempts = _Attempts(rpc, continuation, request, blocks=not returns_at_once)
        if returns_at_once:
            return _Stream(attempts) if rpc.gets_stream else _Future(attempts)
        return attempts.run().call


class _Attempts:
    """Makes the attempts. Any thread may cancel them. A continuation that `blocks` returns only with the reply."""

    def __init__(self, rpc: Rpc, continuation: Any, request: Any, *, blocks: bool) -> None:
        self.rpc, self._continuation, self._request, self._blocks = rpc, continuation, request, blocks
        self._call: Any = None
        self.cancelled = False
        self._sent = threading.Event()
        self.let_go: Callable[[], None] = lambda: None

    def run(self, seconds: float | None = None) -> Reply:
        try:
            with self.rpc.limits(seconds):
                return execute_sync(self.rpc, self._attempt)()
        finally:
            self._sent.set()

    def only_call(self) -> Any:
        """gRPC's own call, available as soon as it is made if it cannot be retried."""
        return self._call if self.rpc.is_sent_once and self._sent.wait() else None

    def cancel(self) -> bool:
        self.cancelled = True
        stopped = self._call is not None and bool(self._call.cancel())
        self.let_go()
        return stopped

    def read(self, wait: RpcWait | None, late: Callable[[], Exception]) -> Any:
        """The stream's next message, or END."""
        call = self._call
        try:
            message = _CancelTimer(call, wait).run(partial(next, call, END), late)
        except grpc.RpcError:
            self.let_go()
            raise
        if message is END:
            self.let_go()
            self.rpc.note_trailers(call.trailing_metadata())
        return message

    def _attempt(self) -> Reply:
        for pause in self.rpc.pauses_before_sending(self._continuation):
            if self.cancelled:
                raise Cancelled()
            pause.block()
        if self.cancelled:
            raise Cancelled()
        try:
            return self._send_and_wait()
        except grpc.RpcError as error:
            self.rpc.raise_if_late(error)
            raise

    def _send_and_wait(self) -> Reply:
        send, has_timer = self._continuation, self.rpc.needs_timer()
        if has_timer and self._blocks:
            # Only a future can be cancelled by a timer.
            cancellable = waiting_with(_result_in_time, send)
            send, has_timer = cancellable or send, cancellable is not None
        call = send(self.rpc.details(has_timer=has_timer), self._request)
        if hasattr(call, "cancel"):
            self._call = call
            if self.cancelled:
                call.cancel()
        self._sent.set()
        if self.rpc.gets_stream:
            self.let_go = self.rpc.keep_slot_for(call)
            return Reply(call, self.read(self.rpc.wait_for_the_first_message(), current_attempt().timeout_error))
        reply = Reply(call, _result_in_time(call) if has_timer and not self._blocks else call.result())
        self.rpc.note_trailers(call.trailing_metadata())
        return reply


def _result_in_time(future: Any) -> Any:
    """For a running attempt. The RPC is cancelled when that attempt's time is up."""
    return _CancelTimer(future, RpcWait()).run(future.result, current_attempt().timeout_error)


class _CancelTimer:
    """Cancels a call when the wait for it is over."""

    def __init__(self, call: Any, wait: RpcWait | None) -> None:
        self._call, self._wait = call, wait
        self._stop: Callable[[], None] = lambda: None
        self._has_cancelled = self._is_stopped = False

    def run(self, block: Callable[[], Any], late: Callable[[], Exception]) -> Any:
        self._set()
        try:
            return block()
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            if not self._has_cancelled:
                raise
            raise late() from error
        except BaseException:
            self._call.cancel()
            raise
        finally:
            self._is_stopped = True
            self._stop()

    def _set(self) -> None:
        if self._wait is not None and (seconds := self._wait.seconds_left()) is not None:
            self._stop = later(seconds, self._go_off)

    def _go_off(self) -> None:
        if self._is_stopped or self._wait is None:
            return
        if self._wait.is_over:
            self._has_cancelled = True
            self._call.cancel()
        else:
            self._set()


class _Future(grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """Stands for whichever attempt is the last. The attempts are made on a thread, so that the stub returns at once."""

    def __init__(self, attempts: _Attempts) -> None:
        self._attempts = attempts
        self._reply: futures.Future[Reply] = futures.Future()
        self._error: Exception | None = None
        # A `deadline()` block may end before the thread starts. The request's deadline stays in the context.
        arguments = _settle, self._reply, attempts, most_time_left()
        threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="seawall-grpc", daemon=True
        ).start()

    def _wait(self, timeout: float | None = None) -> Reply:
        try:
            self._reply.exception(timeout)
        except futures.CancelledError:
            raise grpc.FutureCancelledError from None
        except TimeoutError:
            raise grpc.FutureTimeoutError from None
        return self._reply.result()

    def _status(self) -> Any:
        try:
            return self._error or self._wait().call
        except grpc.FutureCancelledError:
            return Cancelled()
        except Exception as error:
            return as_status(error)

    @property
    def _call(self) -> Any:
        """gRPC's own call, once an attempt has succeeded."""
        reply = self._reply
        return reply.result().call if reply.done() and not reply.cancelled() and not reply.exception() else None

    def result(self, timeout: float | None = None) -> Any:
        return self._wait(timeout).call.result(timeout)

    def exception(self, timeout: float | None = None) -> Exception | None:
        try:
            self.result(timeout)
        except (grpc.FutureCancelledError, grpc.FutureTimeoutError):
            raise
        except Exception as error:
            return error
        return None

    def traceback(self, timeout: float | None = None) -> Any:
        return getattr(self.exception(timeout), "__traceback__", None)

    def cancel(self) -> bool:
        before_the_reply = not self._reply.done() and self._reply.cancel()
        return self._attempts.cancel() or before_the_reply

    def cancelled(self) -> bool:
        return self._reply.cancelled() or (self._call is not None and not self._error and self._call.cancelled())

    def done(self) -> bool:
        return self._reply.done() and (self._call is None or self._call.done())

    def running(self) -> bool:
        return not self.done()

    def is_active(self) -> bool:
        return not self.done()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        def after_the_reply(_: object) -> None:
            if self._call is None:
                fn(self)
            else:
                self._call.add_done_callback(lambda _: fn(self))

        self._reply.add_done_callback(after_the_reply)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        if self.done():
            return False
        self.add_done_callback(lambda _: callback())
        return True

    def time_remaining(self) -> Any:
        return self._attempts.rpc.time_remaining()

    def initial_metadata(self) -> Any:
        return (self._call or self._attempts.only_call() or self._status()).initial_metadata()

    def trailing_metadata(self) -> Any:
        return self._status().trailing_metadata()

    def code(self) -> Any:
        return self._status().code()

    def details(self) -> Any:
        return self._status().details()


def _settle(reply: "futures.Future[Reply]", attempts: _Attempts, seconds: float | None) -> None:
    with suppress(futures.InvalidStateError):  # cancelled meanwhile
        try:
            result = attempts.run(seconds)
        except BaseException as error:
            reply.set_exception(error)
        else:
            reply.set_result(result)


class _Stream(_Future):
    """The attempts end with the first message, and the others are read on the caller's thread."""

    _begun = False

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Any:
        if self._error is not None:
            raise self._error
        if self._begun:
            message = self._read_on()
        else:
            try:
                message, self._begun = self._wait().message, True
            except grpc.FutureCancelledError:
                raise Cancelled() from None
        if message is END:
            raise StopIteration
        return message

    def _read_on(self) -> Any:
        rpc = self._attempts.rpc
        wait = rpc.wait_for_a_message()

        def late() -> Exception:
            assert wait is not None
            self._error = rpc.silence_error(wait)
            return self._error

        if wait is not None and wait.seconds_left() == 0:
            self._attempts.cancel()
            raise late()
        return self._attempts.read(wait, late)

    def __del__(self) -> None:
        self._attempts.cancel()
