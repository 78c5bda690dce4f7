"""Who may reach the console, and the checks that keep other sites from acting through an operator's browser."""

import inspect
import ipaddress
import secrets
import zlib
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from werkzeug.exceptions import BadRequest, Forbidden
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

Authorize = Callable[[Request], str | bool | None]

CSRF_COOKIE = "seawall_csrf"


def check_host(request: Request, allowed: Collection[str]) -> None:
    """Stop DNS rebinding, in which an attacker points a name of their own at this address.

    That needs a name in the public DNS, so addresses and names without a dot are always allowed.
    """
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        host = ""
    if not host or not ("*" in allowed or host in allowed or "." not in host or _is_address(host)):
        raise BadRequest(
            "The console does not answer under this host name. Use localhost or an IP address. "
            "If it is mounted in an application, add the name to Console(hosts=[...])."
        )


def identify(request: Request, authorize: Authorize) -> str:
    """The name under which the user's actions are logged."""
    user = authorize(request)
    if not user:
        raise Forbidden(getattr(authorize, "refusal", "You are not allowed to use this console."))
    if inspect.iscoroutine(user):
        user.close()
    if not isinstance(user, str | bool):  # Any other object is true, whatever it was meant to say.
        raise TypeError(f"authorize must return the user's name or None, not a {type(user).__name__}")
    return "an unnamed user" if user is True else user


def check_same_origin(request: Request) -> None:
    """The form must repeat the cookie's token, and the browser must not say that another site sent it.

    The token alone would not do, because a page on another port or subdomain can set our cookies.
    """
    site, origin = request.headers.get("Sec-Fetch-Site"), request.origin
    is_ours = site == "same-origin" if site else origin is None or origin.partition("://")[2] == request.host
    if not is_ours:
        raise Forbidden("This request came from another site, so nothing was changed.")
    if not _same(request.form.get("csrf"), request.cookies.get(CSRF_COOKIE)):
        raise Forbidden("This form has expired, so nothing was changed. Reload the page, and try again.")


def set_cookie(request: Request, response: Response, name: str, value: str, max_age: int | None = None) -> None:
    path = request.script_root or "/"
    response.set_cookie(name, value, max_age, path=path, secure=request.is_secure, httponly=True, samesite="Lax")


class TokenLogin:
    """The `authorize` of `seawall console`: it admits whoever has opened the URL that the command printed."""

    refusal = "Open the address that `seawall console` printed when it started. It holds the token for this run."

    def __init__(self, user: str) -> None:
        self.token, self._user = secrets.token_urlsafe(24), user

    def __call__(self, request: Request) -> str | None:
        return self._user if _same(request.cookies.get(_login_cookie(request)), self.token) else None

    def log_in(self, request: Request) -> Response | None:
        """Move a right token from the URL into a cookie, so that it is in no link that the user copies."""
        if not _same(request.args.get("token"), self.token):
            return None
        response = redirect(request.base_url, 303)
        set_cookie(request, response, _login_cookie(request), self.token)
        return response


def _login_cookie(request: Request) -> str:
    """All ports of a host share their cookies, so each console needs a name of its own."""
    return f"seawall_login_{zlib.crc32(request.host.encode()):x}"


def _same(given: str | None, expected: str | None) -> bool:
    return bool(given and expected and secrets.compare_digest(given.encode(), expected.encode()))


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
