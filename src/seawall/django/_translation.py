"""Between Django's requests and responses and Seawall's, for the middleware and for idempotency keys."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from seawall._server.problems import Answer
from seawall._server.request import Request


def request_of(request: HttpRequest) -> Request:
    peer = request.META.get("REMOTE_ADDR") or None
    return Request(request.method or "", request.path_info, request.headers, peer, request)


def response_of(answer: Answer) -> HttpResponse:
    headers = {name: value for name, value in answer.headers if name != "set-cookie"}
    response = HttpResponse(answer.body, status=answer.status, headers=headers)
    for name, value in answer.headers:
        if name == "set-cookie":
            response.cookies.load(value)
    return response


def api_view_of(request: HttpRequest) -> Any:
    """The view, if this is a request of Django REST framework."""
    return getattr(request, "parser_context", {}).get("view")
