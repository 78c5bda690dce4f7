"""Every private name of Django and of Django REST framework that Seawall uses. None has a public equivalent.

They are checked when this module is imported, so that a release which renames one fails at start-up. Otherwise it would
silently switch a protection off.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpRequest
from django.http.response import HttpResponseBase

from seawall._util.version_checks import require

T = TypeVar("T")

# The methods of a connection that talk to the driver, below Django's own bookkeeping.
COMMIT, ROLLBACK, SET_AUTOCOMMIT = "_commit", "_rollback", "_set_autocommit"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _require_used_in(library: str, module: str, *names: str) -> None:
    """Check that the module's code still uses these attributes.

    They exist only on instances. No request can be made here to look at, since `settings.py` may be importing Seawall.
    """
    spec: Any = find_spec(module)
    used = dict.fromkeys(_names_in(spec.loader.get_code(module))) if spec else {}
    require(library, SimpleNamespace(**used | {"__name__": module}), *names)


require("django", BaseDatabaseWrapper, COMMIT, ROLLBACK, SET_AUTOCOMMIT)
_require_used_in("django", "django.core.handlers.base", "_non_atomic_requests")
_require_used_in("django", "django.core.handlers.wsgi", "_stream", "_pos")
_require_used_in("django", "django.db.transaction", "_from_testcase")
_require_used_in("django", "django.db.backends.base.base", "run_on_commit", "savepoint_ids")
_require_used_in("django", "django.http.request", "_stream", "_body")
_require_used_in("django", "django.http.response", "_resource_closers")
_require_used_in("django", "django.middleware.cache", "_cache_update_cache")
_require_used_in("django", "django.utils.log", "_has_been_logged")
if find_spec("rest_framework"):
    _require_used_in("djangorestframework", "rest_framework.request", "_request")


def wrap_method(connection: Any, name: str, hook: Callable[..., Any]) -> None:
    """On this one connection, have a call of the method run `hook(method, *arguments)`.

    A test class puts a `_DatabaseFailure` in place of `connect` on each alias that it does not use, and afterwards
    puts that object's `wrapped` back. The hook goes beneath it, so that both keep working.
    """
    owner = connection
    while type(method := getattr(owner, name)).__name__ == "_DatabaseFailure":
        owner, name = method, "wrapped"
    setattr(owner, name, partial(hook, method))


def put_commit_callbacks_first(connection: Any, kind: type[T]) -> list[T]:
    """Have the `on_commit` callbacks of this class run before the others, and return them."""
    connection.run_on_commit.sort(key=lambda entry: not isinstance(entry[1], kind))
    return [entry[1] for entry in connection.run_on_commit if isinstance(entry[1], kind)]


def is_from_test_case(atomic_block: Any) -> bool:
    return bool(atomic_block._from_testcase)


def non_atomic_aliases(view: object) -> set[str]:
    """The databases for which the view has opted out of `ATOMIC_REQUESTS`."""
    return set(getattr(view, "_non_atomic_requests", ()))


def set_non_atomic_aliases(view: Any, aliases: set[str]) -> None:
    """Django's own decorator adds to the view's set, which `functools.wraps` shares with the undecorated view."""
    view._non_atomic_requests = aliases


def wrap_body_stream(request: HttpRequest, wrap: Callable[[Any], Any]) -> None:
    vars(request)["_stream"] = wrap(vars(request)["_stream"])


def body_bytes_read(request: HttpRequest) -> int | None:
    """None if Django has not counted them. Only the stream of a WSGI request does."""
    own = vars(getattr(request, "_request", request))  # REST framework wraps Django's request.
    return len(own["_body"]) if "_body" in own else getattr(own.get("_stream"), "_pos", None)


def keep_out_of_cache(request: HttpRequest) -> None:
    vars(request)["_cache_update_cache"] = False


def mark_as_logged(response: HttpResponseBase) -> None:
    vars(response)["_has_been_logged"] = True


def call_on_close(response: Any, callback: Callable[[], None]) -> None:
    response._resource_closers.append(callback)
