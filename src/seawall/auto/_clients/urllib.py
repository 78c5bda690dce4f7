"""`urllib.request`. The patch is above `http.client`, since urllib3 is built on that too."""

from types import ModuleType
from typing import Any
from urllib.error import URLError

from seawall._calls.errors import SeawallError
from seawall.auto import _patching
from seawall.auto._calls import hosts
from seawall.auto._calls.call import HttpCall
from seawall.auto._calls.endpoints import new_http_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function


def patch(module: ModuleType) -> None:
    _patching.wrap(module.AbstractHTTPHandler, "do_open", _protected)


def _protected(original: Function) -> Function:
    def do_open(handler: Any, http_class: Any, req: Any, **keywords: Any) -> Any:
        # Behind a proxy, the request's `host` is the proxy.
        url = hosts.split_url(req.full_url)
        if url is None or is_exempt():
            return original(handler, http_class, req, **keywords)
        call = new_http_call(HttpCall, req.get_method(), *url, _error)
        if call.idle_timeout is not None and isinstance(req.timeout, int | float):
            call.leave_waiting_to_client()
        return call.run(original, (handler, http_class, req), keywords)

    return do_open


def _error(ours: SeawallError) -> Exception:
    error = URLError(ours)
    error.__cause__ = ours
    return error
