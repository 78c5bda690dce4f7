"""`handle_errors`, which answers a dependency's uncaught error in a Flask app with 502, 503 or 504.

Flask turns every uncaught error into its own 500, so the WSGI middleware would never see one.
"""

from seawall._calls.errors import SeawallError
from seawall._server import problems
from seawall._server.environs import REQUEST_CONTEXT
from seawall._server.failures import failure_of
from seawall._util.extras import needs_extra

with needs_extra("flask"):
    from flask import Flask, Response, got_request_exception, request

__all__ = ["handle_errors"]

_UNCAUGHT = "seawall.uncaught"


def handle_errors(app: Flask) -> None:
    """Answer a dependency's failure with 502, 503 or 504. Handlers for other errors stay as they are."""
    app.register_error_handler(SeawallError, _answer_or_raise)
    # A client's own error has no type to register for, and a handler for Exception or 500 would displace the user's.
    got_request_exception.connect(_note_uncaught, app)
    app.after_request(_replace_if_spent)


def _answer_or_raise(error: SeawallError) -> Response:
    if (response := _answer(error, Response(status=500))).status_code == 500:
        raise error  # the middleware only observes
    return response


def _note_uncaught(app: Flask, exception: Exception, **extra: object) -> None:
    if failure_of(exception) is not None:
        request.environ[_UNCAUGHT] = exception


def _replace_if_spent(response: Response) -> Response:
    error = request.environ.pop(_UNCAUGHT, None)
    return response if error is None or response.status_code != 500 else _answer(error, response)


def _answer(error: Exception, response: Response) -> Response:
    """Changes the response in place, which keeps the headers that other hooks have set, such as those of CORS."""
    request_context = request.environ.get(REQUEST_CONTEXT)
    if (failure := failure_of(error) if request_context is None else request_context.failure(error)) is not None:
        answer = problems.failure_answer(failure)
        response.status_code, response.data = answer.status, answer.body
        response.headers.remove("content-encoding")
        response.headers.update(answer.headers)
    return response
