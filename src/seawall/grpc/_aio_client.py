"""The client interceptors for `grpc.aio` channels."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from seawall._calls.dependency import Dependency
from seawall._calls.executor import execute_async
from seawall._http_client.options import TimeoutSetting
from seawall.grpc._errors import Cancelled, as_status
from seawall.grpc._private_names import WritingFlag
from seawall.grpc._rpc import END, ClientSettings, Reply, Rpc, RpcWait


def aio_client_interceptors(
    dependency: Dependency, *, idempotent: bool | Iterable[str] = False, idle_timeout: TimeoutSetting = "auto"
) -> list[grpc.aio.ClientInterceptor]:
    """For a channel's `interceptors=`. There are four, since a channel uses each for one kind of call only.

    `idempotent` is True, or the names of the methods that are safe to repeat.
    """
    settings = ClientSettings(dependency, idempotent, idle_timeout)
    return [kind(settings) for kind in (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)]


class _Interceptor:
    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings

    def _attempts(self, continuation: Any, details: Any, request: Any, **shape: bool) -> "_Attempts":
        rpc = self._settings.rpc_type(self._settings, details, **shape)
        return _Attempts(rpc, continuation, request)


class _UnaryUnary(_Interceptor, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        attempts = self._attempts(continuation, client_call_details, request, sends_stream=False, gets_stream=False)
        return (await attempts.run()).call


class _UnaryStream(_Interceptor, grpc.aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return _AioCall(
            self._attempts(continuation, client_call_details, request, sends_stream=False, gets_stream=True)
        )


class _StreamUnary(_Interceptor, grpc.aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(self, continuation: Any, client_call_details: Any, request_iterator: Any) -> Any:
        shape = {"sends_stream": True, "gets_stream": False}
        return _AioCall(self._attempts(continuation, client_call_details, request_iterator, **shape))


class _StreamStream(_Interceptor, grpc.aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(self, continuation: Any, client_call_details: Any, request_iterator: Any) -> Any:
        shape = {"sends_stream": True, "gets_stream": True}
        return _AioCall(self._attempts(continuation, client_call_details, request_iterator, **shape))


class _Attempts:
    def __init__(self, rpc: Rpc, continuation: Any, request: Any) -> None:
        self.rpc, self._continuation, self._request = rpc, continuation, request
        self.call: Any = None
        self.sent = asyncio.Event()

    async def run(self) -> Reply:
        try:
            with self.rpc.limits():
                return await execute_async(self.rpc, self._attempt)()
        except BaseException:
            self._leave_last_call()
            raise
        finally:
            self.sent.set()

    async def read(self) -> Any:
        """The stream's next message, or END."""
        message = await anext(self._messages, END)
        if message is END:
            self.rpc.note_trailers(await self.call.trailing_metadata())
        return message

    def _leave_last_call(self) -> None:
        """Cancel the last attempt's call. It is still open if a scripted fault replaced its answer."""
        if self.call is not None:
            self.call.cancel()

    async def _attempt(self) -> Reply:
        if self.rpc.gets_stream:
            self._leave_last_call()
        for pause in self.rpc.pauses_before_sending(self._continuation):
            await pause.wait()
        # The executor's own timer cancels a late attempt.
        details = self.rpc.details(has_timer=self.rpc.needs_timer())
        call = self.call = await self._continuation(details, self._request)
        self.sent.set()
        try:
            if self.rpc.gets_stream:
                self._messages = aiter(call)
                reply = Reply(call, await self.read())
                self.rpc.keep_slot_for(call)
                return reply
            reply = Reply(call, await call)
        except grpc.RpcError as error:
            self.rpc.raise_if_late(error)
            raise
        except BaseException:
            call.cancel()
            raise
        self.rpc.note_trailers(await call.trailing_metadata())
        return reply


@asynccontextmanager
async def _timeout(wait: RpcWait) -> AsyncIterator[None]:
    """`asyncio.timeout` for a wait whose end can move."""
    loop, timer = asyncio.get_running_loop(), None

    def look() -> None:
        nonlocal timer
        if wait.is_over:
            timeout.reschedule(loop.time())
        elif (seconds := wait.seconds_left()) is not None:
            timer = loop.call_later(seconds, look)

    async with asyncio.timeout(None) as timeout:
        look()
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()


class _AioCall(WritingFlag, grpc.aio.UnaryStreamCall, grpc.aio.StreamUnaryCall, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    """Stands for whichever attempt is the last. They run in a task, since nobody can write until this is returned."""

    def __init__(self, attempts: _Attempts) -> None:
        self._attempts = attempts
        self._reply = asyncio.create_task(attempts.run())
        self._reply.add_done_callback(self._replied)
        self._callbacks: list[Callable[[Any], object]] = []
        self._error: Exception | None = None
        self._begun = False

    def _replied(self, _: object) -> None:
        if self._call is None:
            return self._ended()
        # Weakly, so that a stream that its reader has dropped is collected, and with that cancelled.
        ended = weakref.WeakMethod(self._ended)
        self._call.add_done_callback(lambda _: (method := ended()) and method())

    def _ended(self) -> None:
        while self._callbacks:
            self._callbacks.pop(0)(self)

    @property
    def _call(self) -> Any:
        """gRPC's own call, once an attempt has succeeded."""
        reply = self._reply
        return None if not reply.done() or reply.cancelled() or reply.exception() else reply.result().call

    async def _status(self, part: str) -> Any:
        await asyncio.wait([self._reply])
        error = Cancelled() if self._reply.cancelled() else self._reply.exception()
        if (error := error or self._error) is not None:
            return getattr(as_status(error), part)()
        return await getattr(self._call, part)()

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from self._reply.__await__()).message

    def __aiter__(self) -> "_AioCall":
        return self

    async def __anext__(self) -> Any:
        if self._error is not None:
            raise self._error
        if self._begun:
            message = await self._read_on()
        else:
            message, self._begun = (await self._reply).message, True
        if message is END:
            raise StopAsyncIteration
        return message

    async def _read_on(self) -> Any:
        if (wait := self._attempts.rpc.wait_for_a_message()) is None:
            return await self._attempts.read()
        try:
            async with _timeout(wait):
                return await self._attempts.read()
        except TimeoutError:
            self._error = self._attempts.rpc.silence_error(wait)
            self._call.cancel()
            raise self._error from None

    async def read(self) -> Any:
        return await anext(self, grpc.aio.EOF)

    def current_call(self) -> Any:
        return self._attempts.call

    async def write(self, request: Any) -> None:
        raise grpc.aio.UsageError("an interceptor writes through the iterator of requests")

    async def done_writing(self) -> None:
        raise grpc.aio.UsageError("an interceptor writes through the iterator of requests")

    async def wait_for_connection(self) -> None:
        await self._attempts.sent.wait()
        try:
            await (self._reply if self._attempts.call is None else self._attempts.call.wait_for_connection())
        except grpc.RpcError:
            await self._reply  # another attempt may yet connect

    def cancel(self) -> bool:
        return self._reply.cancel() or (self._call is not None and self._call.cancel())

    def cancelled(self) -> bool:
        return self._reply.cancelled() or (self._call is not None and not self._error and self._call.cancelled())

    def done(self) -> bool:
        return self._reply.done() and (self._call is None or self._call.done())

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks.append(callback)
        if self.done():
            self._ended()

    def time_remaining(self) -> float | None:
        return self._attempts.rpc.time_remaining()

    async def initial_metadata(self) -> Any:
        attempts = self._attempts
        if attempts.rpc.is_sent_once and await attempts.sent.wait() and attempts.call is not None:
            return await attempts.call.initial_metadata()
        return await self._call.initial_metadata() if self._call else await self._status("initial_metadata")

    async def trailing_metadata(self) -> Any:
        return await self._status("trailing_metadata")

    async def code(self) -> Any:
        return await self._status("code")

    async def details(self) -> Any:
        return await self._status("details")

    async def debug_error_string(self) -> Any:
        return await self._status("debug_error_string")
