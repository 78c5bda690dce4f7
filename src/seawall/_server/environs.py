"""What a WSGI environ says of its request. Every middleware must read it alike, or one would be a way round another."""

from collections.abc import Iterator
from http.client import responses
from wsgiref.types import StartResponse, WSGIEnvironment

from seawall._server.problems import Answer
from seawall._server.request import Request

# Where a framework's error hook finds the request's `RequestContext`.
REQUEST_CONTEXT = "seawall.request_context"


def path_of(environ: WSGIEnvironment) -> str:
    # Flask serves "//login" as "/login", which must not be a way round that route's settings.
    return "/" + _decoded(environ.get("PATH_INFO") or "").lstrip("/")


def mount_of(environ: WSGIEnvironment) -> str:
    """The part of the path in front of the application's own."""
    return _decoded(environ.get("SCRIPT_NAME") or "").rstrip("/")


def request_of(environ: WSGIEnvironment) -> Request:
    method, peer = environ["REQUEST_METHOD"].upper(), environ.get("REMOTE_ADDR") or None
    return Request(method, path_of(environ), _headers(environ), peer, environ)


def send_answer(environ: WSGIEnvironment, start_response: StartResponse, answer: Answer) -> list[bytes]:
    start_response(f"{answer.status} {responses.get(answer.status, 'Unknown')}", answer.headers)
    return [] if environ["REQUEST_METHOD"].upper() == "HEAD" else [answer.body]


def _decoded(path: str) -> str:
    """WSGI hands over a path's bytes as if they were Latin-1."""
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")


def _headers(environ: WSGIEnvironment) -> Iterator[tuple[str, str]]:
    for name, value in environ.items():
        if name.removeprefix("HTTP_") in ("CONTENT_TYPE", "CONTENT_LENGTH"):
            if value and not name.startswith("HTTP_"):  # some servers give these two under both names
                yield name.replace("_", "-"), value
        elif name.startswith("HTTP_"):
            yield name.removeprefix("HTTP_").replace("_", "-"), value
