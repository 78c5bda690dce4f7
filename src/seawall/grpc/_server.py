"""The server interceptors. They only translate: `_server` decides."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any, ClassVar, Unpack

import grpc

from seawall._server.admission import Admission, AdmissionOptions, ServerStats
from seawall._server.health.probes import Health
from seawall._server.shielding import shielded, shielded_stream
from seawall._util import clock
from seawall.grpc._health import PREFIX, HealthService
from seawall.grpc._incoming import Arrival, IncomingRpc
from seawall.grpc._wire import Methods

Behavior = Callable[..., Any]

# By whether requests and responses stream.
_KINDS = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class _Interceptor:
    _is_async: ClassVar[bool]

    def __init__(
        self,
        *,
        health: Health | None = None,
        services: Iterable[str] = (),
        mark_started: bool = True,
        safe: bool | Iterable[str] = False,
        **options: Unpack[AdmissionOptions],
    ) -> None:
        """`services` are names that the health service knows besides its own. `safe` names the async methods that
        may be cancelled when their time is up. The other options are those of `seawall.asgi.Middleware`.
        """
        self._admission = Admission(**options)
        self._safe, self._trusted = Methods("safe", safe), options.get("trust_deadline", False)
        self._probes = (
            {} if health is None else HealthService(health, services, mark_started, is_async=self._is_async).handlers
        )

    def stats(self) -> ServerStats:
        return self._admission.stats()

    def _protected(self, method: str, handler: Any) -> Any:
        if handler is None or method.startswith(PREFIX):
            return handler
        kind = _KINDS[bool(handler.request_streaming), bool(handler.response_streaming)]
        behavior = getattr(handler, kind)
        # gRPC tells the kinds of handler apart by inspection, so each keeps its kind.
        if inspect.isasyncgenfunction(behavior):
            wrap = _async_stream
        elif inspect.iscoroutinefunction(behavior):
            wrap = _async_call
        elif handler.response_streaming and not getattr(behavior, "experimental_non_blocking", False):
            wrap = _stream
        else:
            wrap = _call
        arrival = Arrival(self._admission, method, clock.now(), handler, method in self._safe, self._trusted)
        protected = wrap(behavior, arrival)
        for option in ("experimental_non_blocking", "experimental_thread_pool"):
            if hasattr(behavior, option):
                setattr(protected, option, getattr(behavior, option))
        make_handler = getattr(grpc, f"{kind}_rpc_method_handler")
        return make_handler(protected, handler.request_deserializer, handler.response_serializer)


class ServerInterceptor(_Interceptor, grpc.ServerInterceptor):
    """For `grpc.server`: gives each RPC a deadline, sheds load, limits clients and answers health checks."""

    _is_async = False

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        return self._probes.get(method) or self._protected(method, continuation(handler_call_details))


class AioServerInterceptor(_Interceptor, grpc.aio.ServerInterceptor):
    """What `ServerInterceptor` does, for `grpc.aio.server`."""

    _is_async = True

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        return self._probes.get(method) or self._protected(method, await continuation(handler_call_details))


def _call(behavior: Behavior, arrival: Arrival) -> Behavior:
    def protected(request: Any, context: Any, *send: Any) -> Any:
        rpc = IncomingRpc(arrival, context, on_thread=True)
        if rpc.admits(rpc.request_context.admit()):
            with rpc.running():
                return behavior(*rpc.arguments(request), *send)
        return context.abort(*rpc.status)

    return protected


def _stream(behavior: Behavior, arrival: Arrival) -> Behavior:
    def protected(request: Any, context: Any) -> Iterator[Any]:
        rpc = IncomingRpc(arrival, context, on_thread=True)
        if rpc.admits(rpc.request_context.admit()):
            with rpc.running():
                for message in behavior(*rpc.arguments(request)):
                    rpc.request_context.sending_message()
                    yield message
                return
        # Not `abort`: on an async server it would overtake the last message and leave this thread stuck.
        context.set_code(rpc.status.code)
        context.set_details(rpc.status.details)

    return protected


def _async_call(behavior: Behavior, arrival: Arrival) -> Behavior:
    async def serve(rpc: IncomingRpc, request: Any) -> Any:
        if rpc.admits(await rpc.request_context.aadmit()):
            with rpc.running():
                return await behavior(*rpc.arguments(request))
        await rpc.context.abort(*rpc.status)

    async def protected(request: Any, context: Any) -> Any:
        rpc = IncomingRpc(arrival, context, on_thread=False)
        return await shielded(serve(rpc, request), rpc.request_context, streams=arrival.handler.response_streaming)

    return protected


def _async_stream(behavior: Behavior, arrival: Arrival) -> Behavior:
    async def serve(rpc: IncomingRpc, request: Any) -> AsyncGenerator[Any, None]:
        if rpc.admits(await rpc.request_context.aadmit()):
            with rpc.running():
                async with aclosing(behavior(*rpc.arguments(request))) as messages:
                    async for message in messages:
                        rpc.request_context.sending_message()
                        yield message
                return
        await rpc.context.abort(*rpc.status)

    async def protected(request: Any, context: Any) -> AsyncIterator[Any]:
        rpc = IncomingRpc(arrival, context, on_thread=False)
        async with aclosing(shielded_stream(serve(rpc, request), rpc.request_context)) as messages:
            async for message in messages:
                yield message

    return protected
