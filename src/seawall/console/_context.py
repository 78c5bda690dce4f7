"""What a page or an action knows of its request, and how it reads parameters, makes links and answers."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, unquote, urlencode

from werkzeug.exceptions import BadRequest, HTTPException
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from seawall._util.text import printable
from seawall.console import _templates
from seawall.console._access import CSRF_COOKIE, set_cookie
from seawall.console._dependencies import Dependencies
from seawall.durable import Store

T = TypeVar("T")

PAGE_SIZE = 50
# A database reads every row that it skips, so paging ends here.
LAST_PAGE = 200

_log = logging.getLogger("seawall.console")
_NOTICE_COOKIE = "seawall_notice"
_LONGEST_NOTICE = 300


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    number: int
    has_more: bool

    @property
    def is_last_allowed(self) -> bool:
        return self.number >= LAST_PAGE


@dataclass
class ConsoleContext:
    request: Request
    store: Store
    dependencies: Dependencies | None
    user: str | None = None
    can_act: bool = False

    def optional(self, name: str) -> str | None:
        """A field of the form in a POST, and of the query otherwise. An empty one counts as missing."""
        value = (self.request.form if self.request.method == "POST" else self.request.args).get(name)
        if value and "\0" in value:
            raise BadRequest(f"The {name} holds a null character.")
        return value or None

    def text(self, name: str, choices: Sequence[str] = (), default: str | None = None) -> str:
        if (value := self.optional(name) or default) is None:
            raise BadRequest(f"The {name} is missing.")
        if choices and value not in choices:
            raise BadRequest(f"The {name} must be one of {', '.join(choices)}.")
        return value

    def number(self, name: str, default: str | None = None, most: int = 2**63 - 1) -> int:
        value = self.text(name, default=default)
        if not (value.isdecimal() and len(value) < 20 and int(value) <= most):
            raise BadRequest(f"The {name} must be a whole number, of at most {most:,}.")
        return int(value)

    @property
    def paging(self) -> dict[str, Any]:
        """The `limit` and `offset` of the page asked for, with one row more to show whether another page follows."""
        return {"limit": PAGE_SIZE + 1, "offset": (self._page_number - 1) * PAGE_SIZE}

    def page(self, fetched: Sequence[T]) -> Page[T]:
        """From rows that were fetched with `paging`."""
        return Page(fetched[:PAGE_SIZE], self._page_number, len(fetched) > PAGE_SIZE)

    def page_of(self, everything: Sequence[T]) -> Page[T]:
        return self.page(everything[self.paging["offset"] :])

    @property
    def _page_number(self) -> int:
        return max(1, self.number("page", "1", LAST_PAGE))

    def url(self, path: str, /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        return quote(self.request.script_root) + path + (f"?{given}" if given else "")

    def this_url(self, **changes: object) -> str:
        return self.url(self.request.path, **{**self.request.args.to_dict(), **changes})

    def log(self, what: str) -> None:
        """As a warning, since Python's default settings would drop anything less."""
        _log.warning("console: %s", printable(f"{self.user} ({self.request.remote_addr}): {what}"))

    def render(self, template: str, /, **values: object) -> Response:
        request = self.request
        csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
        kind, _, notice = unquote(request.cookies.get(_NOTICE_COOKIE, "")).partition(":")
        values |= {"context": self, "url": self.url, "csrf": csrf, "notice": notice, "notice_is_bad": kind != "done"}
        response = Response(_templates.render(template, values), mimetype="text/html")
        if self.user and CSRF_COOKIE not in request.cookies:
            set_cookie(request, response, CSRF_COOKIE, csrf)
        if notice:
            set_cookie(request, response, _NOTICE_COOKIE, "", max_age=0)
        return response

    def render_error(self, error: HTTPException) -> Response:
        response = self.render("error.html", error=error)
        response.status_code = error.code or 500
        response.headers.update([header for header in error.get_headers() if header[0] == "Allow"])
        return response

    def redirect(self, url: str, notice: str, *, done: bool) -> Response:
        """The next page shows the notice, once."""
        response = redirect(url, 303)
        value = quote(f"{'done' if done else 'failed'}:{notice[:_LONGEST_NOTICE]}")
        set_cookie(self.request, response, _NOTICE_COOKIE, value, max_age=60)
        return response
