"""Django's middleware, for both WSGI and ASGI. It hands each request to `seawall._server`, which decides."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase

from seawall._headers.names import SAFE_METHODS
from seawall._server import problems
from seawall._server.admission import Admission
from seawall._server.clients import TrustedProxies
from seawall._server.context import RequestContext
from seawall._server.failures import failure_of
from seawall._server.health.lifecycle import Lifecycle
from seawall._server.uploads import Upload
from seawall.django import _conf, _failures, _private_names
from seawall.django._cancellation import has_left_a_thread_running, shielded, shielded_from_thread
from seawall.django._probes import configured_health
from seawall.django._translation import request_of, response_of
from seawall.wsgi import WSGIAdmission

_Handler = Callable[[], HttpResponseBase]
_Serving = Coroutine[Any, Any, HttpResponseBase]


def configured_admission() -> Admission:
    if "TIMEOUT" not in _conf.given():
        raise ImproperlyConfigured('the middleware needs SEAWALL = {"TIMEOUT": seconds}: how long your callers wait')
    with _conf.translating_errors():
        return Admission(**_conf.arguments(_conf.ADMISSION))


class Middleware:
    """Gives each request `SEAWALL["TIMEOUT"]` seconds, sheds load, limits clients, answers probes, and turns a
    dependency's failure into 502, 503 or 504.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._admission = configured_admission()
        self._hooks = _ObservedHooks() if self._admission.observe_only else _Hooks()
        self._lifecycle: Lifecycle | None = None
        with _conf.translating_errors():
            self._wsgi_admission = WSGIAdmission(
                self._admission, TrustedProxies(_conf.get("TRUSTED_PROXIES", ())), request_of
            )
            if (health := configured_health()) is not None:
                self._lifecycle = Lifecycle(health, _conf.get("DRAIN_FOR", "auto"), _conf.get("MARK_STARTED", True))
                self._lifecycle.watch_for_sigterm()
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        _failures.install()

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._acall(request)
        if (lifecycle := self._lifecycle) is not None and lifecycle.is_probe(request.method or "", request.path_info):
            return _response(problems.probe_answer(lifecycle.health.probe(request.path_info), request_of(request)))
        request_context = self._arrive(request)
        if (refusal := request_context.admit()) is not None:
            return _response(problems.refusal_answer(refusal, request_context))
        if request.META.get("CONTENT_LENGTH") and "wsgi.input" in request.META:
            _private_names.wrap_body_stream(request, lambda stream: Upload(stream, request_context))
        with request_context:
            try:
                if isinstance(request, ASGIRequest):
                    response = self._hooks.shielded_from_thread(partial(self.get_response, request), request_context)
                else:
                    response = self.get_response(request)
                return _finished(response, request, request_context)
            except BaseException as error:
                if (answer := _instead_of(error, request_context)) is None:
                    raise
                return answer

    async def _acall(self, request: HttpRequest) -> HttpResponseBase:
        if (lifecycle := self._lifecycle) is not None and lifecycle.is_probe(request.method or "", request.path_info):
            return _response(
                problems.probe_answer(await lifecycle.health.aprobe(request.path_info), request_of(request))
            )
        request_context = self._arrive(request)
        if (refusal := await request_context.aadmit()) is not None:
            return _response(problems.refusal_answer(refusal, request_context))
        response = await self._hooks.shielded(self._aserve(request, request_context), request_context)
        if lifecycle is not None and lifecycle.health.is_draining and _keeps_its_connection(request):
            response.headers["Connection"] = "close"
        return response

    async def _aserve(self, request: HttpRequest, request_context: RequestContext) -> HttpResponseBase:
        with request_context:
            try:
                if request.method in SAFE_METHODS:
                    request_context.cancel_when_late()
                return _finished(await self.get_response(request), request, request_context)
            except BaseException as error:
                is_sync = request.resolver_match is not None and not iscoroutinefunction(request.resolver_match.func)
                if is_sync or has_left_a_thread_running(error):
                    request_context.keep_deadline()
                if (answer := _instead_of(error, request_context)) is None:
                    raise
                return answer

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        """Answer for a dependency's failure. Under ASGI this runs in a thread, so `_finished` records it later."""
        return self._hooks.answer_for(request, exception)

    def _arrive(self, request: HttpRequest) -> RequestContext:
        request_context = self._wsgi_admission.arrive(request.method or "", request.path_info, request.META, request)
        self._hooks.watch_for_failures(request)
        if request.method in ("GET", "HEAD"):
            request_context.trail.degraded = _KeepsPageOutOfCache(request)
        return request_context


class _Hooks:
    """What the middleware changes in Django's own handling of errors and of cancelled requests."""

    def watch_for_failures(self, request: HttpRequest) -> None:
        _failures.watch(request)

    def answer_for(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if (failure := failure_of(exception)) is None:
            return None
        _failures.note(request, exception)
        return _response(problems.failure_answer(failure))

    def shielded(self, handler: _Serving, request_context: RequestContext) -> _Serving:
        return shielded(handler, request_context)

    def shielded_from_thread(self, handler: _Handler, request_context: RequestContext) -> HttpResponseBase:
        return shielded_from_thread(handler, request_context)


class _ObservedHooks(_Hooks):
    """For observe-only mode, in which Django handles both as it does without Seawall."""

    def watch_for_failures(self, request: HttpRequest) -> None:
        pass

    def answer_for(self, request: HttpRequest, exception: Exception) -> None:
        return None

    def shielded(self, handler: _Serving, request_context: RequestContext) -> _Serving:
        return handler

    def shielded_from_thread(self, handler: _Handler, request_context: RequestContext) -> HttpResponseBase:
        return handler()


class _KeepsPageOutOfCache(set[str]):
    """The names of the dependencies that fell back. Adding one also tells Django not to cache the page.

    Django's cache middleware sees the response before we do, and so before it has been marked as degraded.
    """

    def __init__(self, request: HttpRequest) -> None:
        self._request = request

    def add(self, dependency: str) -> None:
        super().add(dependency)
        _private_names.keep_out_of_cache(self._request)


def _response(answer: problems.Answer) -> HttpResponse:
    response = response_of(answer)
    # Seawall has logged it, within a quota. If Django did too, it would mail the admins for each shed request.
    _private_names.mark_as_logged(response)
    return response


def _finished(response: HttpResponseBase, request: HttpRequest, request_context: RequestContext) -> HttpResponseBase:
    """The view's response, with the status of a dependency's failure and the headers that its calls require."""
    error = _failures.take(request)
    failure = request_context.failure(error) if error is not None and response.status_code >= 500 else None
    if failure is not None:
        _private_names.mark_as_logged(response)
    if failure is not None and response.status_code == 500 and isinstance(response, HttpResponse):
        # In place, which keeps the headers that other middleware has set, such as those of CORS.
        answer = problems.failure_answer(failure)
        response.status_code, response.content = answer.status, answer.body
        del response["Content-Encoding"]
        for name, value in answer.headers:
            response[name] = value
    request_context.responding(response.status_code)
    if (
        request_context.trail.retries_exhausted
        or request_context.trail.degraded
        or request_context.decision is not None
    ):
        headers = problems.with_call_headers(
            response.status_code, response.items(), request_context.trail, request_context.decision
        )
        response.headers = type(response.headers)(dict(headers))
    if response.streaming and request_context.holds_slot:
        request_context.outlive_block()
        _after_stream(response, request, request_context.leave)
    return response


def _after_stream(response: Any, request: HttpRequest, leave: Callable[[], None]) -> None:
    _private_names.call_on_close(response, leave)
    if not isinstance(request, ASGIRequest):
        return
    # Under ASGI, Django does not close a response whose stream has raised.
    content = response.streaming_content

    def chunks() -> Iterator[bytes]:
        try:
            yield from content
        except Exception:
            leave()
            raise

    async def async_chunks() -> AsyncIterator[bytes]:
        try:
            async for chunk in content:
                yield chunk
        except Exception:
            leave()
            raise

    response.streaming_content = async_chunks() if response.is_async else chunks()


def _instead_of(error: BaseException, request_context: RequestContext) -> HttpResponse | None:
    failure = request_context.failure(error)
    return None if failure is None else _response(problems.failure_answer(failure))


def _keeps_its_connection(request: HttpRequest) -> bool:
    return bool(getattr(request, "scope", {}).get("http_version") == "1.1")
