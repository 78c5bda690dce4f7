"""The standard `grpc.health.v1.Health` service, answered from a `Health`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse  # type: ignore[import-untyped]

from seawall._server.health.lifecycle import Lifecycle
from seawall._server.health.probes import Health, ProbeReport

PREFIX = "/grpc.health.v1.Health/"

_PROBES = {"": "ready", "readiness": "ready", "liveness": "live", "startup": "startup"}
_WATCH_SECONDS = 0.25
# On a blocking server each watcher takes a thread.
_MOST_WATCHERS = 256
_THREADS_FOR_CHECKS = 8
_UNKNOWN = grpc.StatusCode.NOT_FOUND, "unknown service"


class HealthService:
    """`services` are further names to which it answers with readiness."""

    def __init__(self, health: Health, services: Iterable[str], mark_started: bool, *, is_async: bool) -> None:
        # gRPC leaves signals to the application, which calls `health.drain()` before it stops the server.
        self._lifecycle = Lifecycle(health, None, mark_started)
        names = [services] if isinstance(services, str) else services
        probes = dict.fromkeys(names, "ready") | _PROBES
        self._paths = {name: f"{health.paths[0]}/{probe}" for name, probe in probes.items()}
        self._health = health
        self._room_to_watch = threading.BoundedSemaphore(_MOST_WATCHERS)
        if is_async:
            check, watch = self._acheck, self._awatch
        else:
            # Not the server's own threads: under overload a liveness probe would wait behind every request.
            threads = ThreadPoolExecutor(_MOST_WATCHERS + _THREADS_FOR_CHECKS, "seawall-grpc-health")
            check, watch = _on(threads, self._check), _on(threads, self._watch)
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        self.handlers: dict[str, Any] = {
            f"{PREFIX}Check": grpc.unary_unary_rpc_method_handler(check, *codecs),
            f"{PREFIX}Watch": grpc.unary_stream_rpc_method_handler(watch, *codecs),
        }

    def _path(self, request: Any) -> str | None:
        path = self._paths.get(request.service)
        return path if path and self._lifecycle.is_probe("GET", path) else None

    def _check(self, request: Any, context: Any) -> Any:
        if (path := self._path(request)) is None:
            return context.abort(*_UNKNOWN)
        return _response(self._health.probe(path))

    async def _acheck(self, request: Any, context: Any) -> Any:
        if (path := self._path(request)) is None:
            return await context.abort(*_UNKNOWN)
        return _response(await self._health.aprobe(path))

    def _watch(self, request: Any, context: Any) -> Iterator[Any]:
        if not self._room_to_watch.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watchers")
        try:
            path, last, ended = self._path(request), None, threading.Event()
            if not context.add_callback(ended.set):
                return
            while not ended.is_set():
                if (response := _response(self._health.probe(path) if path else None)) != last:
                    yield (last := response)
                ended.wait(_WATCH_SECONDS)
        finally:
            self._room_to_watch.release()

    async def _awatch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        path, last = self._path(request), None
        while True:
            if (response := _response(await self._health.aprobe(path) if path else None)) != last:
                yield (last := response)
            await asyncio.sleep(_WATCH_SECONDS)


def _response(report: ProbeReport | None) -> Any:
    status = "SERVICE_UNKNOWN" if report is None else "SERVING" if report.status == 200 else "NOT_SERVING"
    return HealthCheckResponse(status=status)


def _on(threads: ThreadPoolExecutor, method: Callable[[Any, Any], Any]) -> Any:
    def behavior(request: Any, context: Any) -> Any:
        return method(request, context)

    vars(behavior)["experimental_thread_pool"] = threads
    return behavior
