"""The web console as a Django view, for the users who have a permission."""

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

from django.contrib.auth.decorators import login_required
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import include, re_path
from django.views.decorators.csrf import csrf_exempt

from seawall.console import Console  # isort: skip - first, so that a missing extra is named
from werkzeug.wrappers import Request, Response

from seawall.django._stores import get_store
from seawall.django._test_database import must_borrow

__all__ = ["urls"]

_DJANGO_REQUEST = "seawall.django_request"


def urls(permission: str, *, view_permission: str | None = None, metrics: str | Sequence[str] = ()) -> Any:
    """For `path("seawall/", urls("shop.steer_work"))`. Users who have only `view_permission` can change nothing."""

    def authorize(request: Request) -> str | None:
        user = request.environ[_DJANGO_REQUEST].user
        is_allowed = any(user.has_perm(each) for each in (permission, view_permission) if each)
        return str(user.get_username()) if is_allowed else None

    def is_read_only(request: Request) -> bool:
        return not request.environ[_DJANGO_REQUEST].user.has_perm(permission)

    @cache
    def console() -> Console:
        # Django has checked the host against ALLOWED_HOSTS.
        return Console(get_store(), authorize=authorize, read_only=is_read_only, hosts="*", metrics=metrics)

    @csrf_exempt  # The console checks its forms itself.
    @login_required
    def view(request: HttpRequest, page: str) -> HttpResponse:
        # In a project's tests, only this thread can see the data.
        return _django_response(console()._respond(_werkzeug_request(request, page), in_this_thread=must_borrow()))

    # The store writes on connections of its own, which on SQLite would wait for the request's transaction.
    for alias in connections:
        transaction.non_atomic_requests(alias)(view)
    return include([re_path(r"^(?P<page>.*)$", view)])


def _django_response(answer: Response) -> HttpResponse:
    response = HttpResponseRedirect(answer.location) if answer.location else HttpResponse()
    response.status_code, response.content = answer.status_code, answer.get_data()
    for name, value in answer.headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response.headers[name] = value
    return response


def _werkzeug_request(request: HttpRequest, page: str) -> Request:
    """Under ASGI, `META` lacks what WSGI servers add, so that is given here for both."""
    paths = {"SCRIPT_NAME": request.path.removesuffix(page).rstrip("/"), "PATH_INFO": f"/{page}"}
    return Request(
        {
            **request.META,
            **{name: path.encode().decode("latin-1") for name, path in paths.items()},
            "HTTP_HOST": request.get_host(),
            "wsgi.url_scheme": request.scheme,
            "wsgi.input": io.BytesIO(request.body),
            "wsgi.input_terminated": True,
            _DJANGO_REQUEST: request,
        }
    )
