"""smtplib, and so Django's mail. Connecting, starting TLS and sending are calls, whose socket bounds the rest."""

import smtplib
from functools import partial
from types import ModuleType
from typing import Any

from seawall._calls.classify.client_errors import ClientErrors
from seawall._calls.classify.verdicts import BROKEN, IGNORED, Verdict
from seawall.auto import _patching
from seawall.auto._calls import hosts
from seawall.auto._calls.call import HostCall
from seawall.auto._calls.endpoints import new_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

# It is both an `SMTPException` and an `OSError`, so either kind of `except` catches it.
_ERRORS = ClientErrors(timeout=smtplib.SMTPServerDisconnected, connection=smtplib.SMTPServerDisconnected)
_HOST = "_seawall_host"


def patch(module: ModuleType) -> None:
    _patching.wrap(module.SMTP, "connect", _protected_connect)
    for name in ("starttls", "sendmail"):
        _patching.wrap(module.SMTP, name, partial(_protected, name))


class _SmtpCall(HostCall):
    has_tail = True

    def verdict_on_error(self, error: Exception) -> Verdict:
        if isinstance(error, smtplib.SMTPServerDisconnected | smtplib.SMTPConnectError):
            return BROKEN
        return IGNORED if isinstance(error, smtplib.SMTPException) else super().verdict_on_error(error)


def _protected_connect(original: Function) -> Function:
    protected = _protected("connect", original)

    def connect(client: Any, host: str = "localhost", port: int = 0, *arguments: Any, **keywords: Any) -> Any:
        has_port_inside = not port and host.count(":") == 1
        setattr(client, _HOST, host.lower() if has_port_inside else hosts.name_of(host, port or client.default_port))
        return protected(client, host, port, *arguments, **keywords)

    return connect


def _protected(operation: str, original: Function) -> Function:
    def step(client: Any, *arguments: Any, **keywords: Any) -> Any:
        host = getattr(client, _HOST, None)
        if host is None or is_exempt():
            return original(client, *arguments, **keywords)
        call = new_call(_SmtpCall, host, operation, _ERRORS.blend, is_read=operation != "sendmail")
        if call.idle_timeout is not None and isinstance(client.timeout, int | float):
            call.leave_waiting_to_client()
        return call.run(original, (client, *arguments), keywords)

    return step
