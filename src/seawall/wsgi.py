"""The inbound side for WSGI: Flask and the like. It only translates: `_server` decides.

A thread cannot be interrupted, so the deadline is published and never enforced on the handler itself.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall._headers.names import SAFE_METHODS
from seawall._policies.shedding.shedder import Shed
from seawall._server import environs, problems
from seawall._server.admission import Admission, AdmissionOptions, ServerStats
from seawall._server.clients import TrustedProxies
from seawall._server.context import RequestContext
from seawall._server.deadline_headers import DEADLINE_HEADERS, REQUEST_START, client_timeout, time_waited
from seawall._server.environs import send_answer
from seawall._server.health.lifecycle import DrainFor, Lifecycle, watch_all_for_sigterm
from seawall._server.health.probes import Health
from seawall._server.request import Request
from seawall._server.routes import EXEMPT, Route
from seawall._server.socket_wait import time_in_socket
from seawall._server.uploads import Upload
from seawall._server.workers.discovery import wsgi_pool

__all__ = ["EXEMPT", "Middleware", "Request", "Route", "Shed", "post_worker_init"]


def _key_of(header: str) -> str:
    return "HTTP_" + header.upper().replace("-", "_")


_DEADLINE_KEYS = {_key_of(name): name for name in DEADLINE_HEADERS}
_REQUEST_START_KEY = _key_of(REQUEST_START)


class Middleware:
    """What `seawall.asgi.Middleware` does, for WSGI. `X-Request-Start` is believed from `trusted_proxies` alone."""

    def __init__(
        self,
        app: WSGIApplication,
        *,
        health: Health | None = None,
        drain_for: DrainFor = "auto",
        mark_started: bool = True,
        trusted_proxies: Iterable[str] | str = (),
        **options: Unpack[AdmissionOptions],
    ) -> None:
        self.app = app
        self._admission = Admission(**options)
        self._wsgi_admission = WSGIAdmission(self._admission, TrustedProxies(trusted_proxies), environs.request_of)
        self._lifecycle = None if health is None else Lifecycle(health, drain_for, mark_started)
        if self._lifecycle is not None:
            self._lifecycle.watch_for_sigterm()

    def stats(self) -> ServerStats:
        return self._admission.stats()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"].upper(), environs.path_of(environ)
        if self._lifecycle is not None and self._lifecycle.is_probe(method, path):
            answer = problems.probe_answer(self._lifecycle.health.probe(path), environs.request_of(environ))
            return send_answer(environ, start_response, answer)
        request_context = self._wsgi_admission.arrive(method, path, environ, environ)
        if (refusal := request_context.admit()) is not None:
            return send_answer(environ, start_response, problems.refusal_answer(refusal, request_context))
        environ[environs.REQUEST_CONTEXT] = request_context
        if environ.get("CONTENT_LENGTH") or "HTTP_TRANSFER_ENCODING" in environ:
            environ["wsgi.input"] = Upload(environ["wsgi.input"], request_context)
        cycle = _RequestCycle(request_context, start_response)
        with request_context:
            try:
                return cycle.run(self.app, environ)
            except BaseException as error:
                failure = None if cycle.started else request_context.failure(error)
                cycle.close()
                if failure is None:
                    raise
                return send_answer(environ, start_response, problems.failure_answer(failure))


class WSGIAdmission:
    """Brings a request to an `Admission`, with how long it will wait and has waited. Django's adapter uses it too."""

    def __init__(self, admission: Admission, proxies: TrustedProxies, view: Callable[[Any], Request]) -> None:
        self._admission, self._proxies, self._view = admission, proxies, view

    def arrive(self, method: str, path: str, environ: WSGIEnvironment, raw: object) -> RequestContext:
        asked = by_proxy = None
        for key, name in _DEADLINE_KEYS.items():
            if key in environ:
                asked = client_timeout(name, environ[key], asked)
        safe, pool = method in SAFE_METHODS, wsgi_pool(environ)
        request_context = self._admission.arrive(
            method, path, self._view, raw, safe=safe, client_timeout=asked, pool=pool
        )
        if _REQUEST_START_KEY in environ and environ.get("REMOTE_ADDR") in self._proxies:
            by_proxy = time_waited(environ[_REQUEST_START_KEY], time.time())
        request_context.waited_before(time_in_socket(environ.get("gunicorn.socket")), by_proxy=by_proxy)
        return request_context


class _RequestCycle:
    """Keeps the status back until the application has returned, since until then an error can still replace it."""

    def __init__(self, request_context: RequestContext, start_response: StartResponse) -> None:
        self._request_context = request_context
        self._start_response = start_response
        self._head: tuple[str, list[problems.Header]] | None = None
        self._write: Callable[[bytes], object] | None = None
        self._body: Iterable[bytes] = ()
        self._chunks: Iterable[bytes] = ()
        self._closed = self.started = False

    def run(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        body = self._body = self._chunks = app(environ, self._take_head)
        if self._head is None:
            # The application is a generator, and does its work when it is first asked for a chunk.
            chunks = iter(body)
            self._chunks = itertools.chain(list(itertools.islice(chunks, 1)), chunks)
        self._start()
        if self._chunks is not body or self._request_context.holds_slot:
            self._request_context.outlive_block()
            return self
        # The body goes back unwrapped, so that the server can still recognise a file and use sendfile.
        return body

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                if hasattr(self._body, "close"):
                    self._body.close()
            finally:
                self._request_context.leave()

    def _take_head(
        self, status: str, headers: list[problems.Header], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.started:
            return self._start_response(status, headers, exc_info)
        self._head = status, headers
        return lambda data: self._start()(data)

    def _start(self) -> Callable[[bytes], object]:
        if self._write is None:
            if self._head is None:
                raise RuntimeError("the WSGI application did not call start_response")
            (status, headers), request_context = self._head, self._request_context
            request_context.responding(code := int(status[:3]))
            self.started = True
            self._write = self._start_response(
                status, problems.with_call_headers(code, headers, request_context.trail, request_context.decision)
            )
        return self._write


def post_worker_init(worker: object) -> None:
    """Import this into `gunicorn.conf.py` if you use `--preload`: each worker resets the signal handlers."""
    watch_all_for_sigterm()
