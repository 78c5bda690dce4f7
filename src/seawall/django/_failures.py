"""Carries a dependency's failure from where Django catches it to the middleware, which answers 502, 503 or 504.

An error in a view reaches `process_exception`. One in another middleware, as in loading a session, does not: Django
makes a 500 of it, and logs it. Seawall logs these failures itself, within a quota, so Django's record is dropped.
Otherwise an outage would mail the administrators once for each request.
"""

import logging
import sys
from typing import Any

from django.core.signals import got_request_exception
from django.http import HttpRequest

from seawall._server.failures import failure_of

# A request has this attribute while the middleware will answer for its failures. It holds the last one, or None.
_FAILURE = "_seawall_failure"


def install() -> None:
    """Calling this again changes nothing."""
    got_request_exception.connect(_note_uncaught)
    logging.getLogger("django.request").addFilter(_is_djangos_to_log)


def watch(request: HttpRequest) -> None:
    vars(request)[_FAILURE] = None


def note(request: HttpRequest, error: BaseException) -> None:
    if hasattr(request, _FAILURE):
        vars(request)[_FAILURE] = error


def take(request: HttpRequest) -> BaseException | None:
    """The failure that was noted, if any. Later errors, in middleware further out, are Django's again."""
    error: BaseException | None = vars(request).pop(_FAILURE, None)
    return error


def _note_uncaught(request: HttpRequest | None = None, **signal: Any) -> None:
    if request is not None and (error := sys.exception()) is not None and failure_of(error) is not None:
        note(request, error)


def _is_djangos_to_log(record: logging.LogRecord) -> bool:
    noted = getattr(getattr(record, "request", None), _FAILURE, None)
    return noted is None or not record.exc_info or record.exc_info[1] is not noted
