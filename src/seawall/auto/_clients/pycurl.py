"""pycurl. Its sockets are inside libcurl, so a subclass of `Curl` sets libcurl's own timeouts for each transfer.

A transfer in a `CurlMulti` gets the same timeouts. It runs whenever the service drives it, so it is not an attempt, and
its host's breaker does not see it. If the `CurlMulti` caps its connections, the transfer gets no timeouts, since
libcurl would count the wait in its queue against them.
"""

import math
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakSet

import pycurl

from seawall._calls import serving
from seawall._calls.classify.responses import judge_response
from seawall._calls.classify.verdicts import BROKEN, CONNECT_TIMED_OUT, IGNORED, TIMED_OUT, UNREACHABLE, Verdict
from seawall._calls.errors import SeawallError
from seawall.auto import _patching
from seawall.auto._calls import hosts
from seawall.auto._calls.call import HttpCall
from seawall.auto._calls.endpoints import new_http_call
from seawall.auto._calls.exemptions import is_exempt
from seawall.auto._patching import Function

_METHODS = {
    pycurl.HTTPGET: "GET",
    pycurl.NOBODY: "HEAD",
    pycurl.UPLOAD: "PUT",
    **dict.fromkeys((pycurl.POST, pycurl.POSTFIELDS, pycurl.COPYPOSTFIELDS, pycurl.HTTPPOST), "POST"),
}
if hasattr(pycurl, "MIMEPOST"):
    _METHODS[pycurl.MIMEPOST] = "POST"
# Options in seconds, and their twins in milliseconds.
_IN_MILLISECONDS = {pycurl.TIMEOUT: pycurl.TIMEOUT_MS, pycurl.CONNECTTIMEOUT: pycurl.CONNECTTIMEOUT_MS}
_LIMITS = (pycurl.TIMEOUT_MS, pycurl.CONNECTTIMEOUT_MS, pycurl.LOW_SPEED_LIMIT, pycurl.LOW_SPEED_TIME)
_WATCHED = frozenset((pycurl.URL, pycurl.CUSTOMREQUEST, *_METHODS, *_IN_MILLISECONDS, *_LIMITS))
_CONNECTION_CAPS = (pycurl.M_MAX_HOST_CONNECTIONS, pycurl.M_MAX_TOTAL_CONNECTIONS)
_VERDICTS = {
    **dict.fromkeys((pycurl.E_COULDNT_CONNECT, pycurl.E_COULDNT_RESOLVE_HOST), UNREACHABLE),
    **dict.fromkeys((pycurl.E_GOT_NOTHING, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR, pycurl.E_PARTIAL_FILE), BROKEN),
}

# What the user has set on a handle, by option. The method is under the key "method", and the options that were
# changed for the last transfer are under "limited".
Options = dict[int | str, Any]


def patch(module: ModuleType) -> None:
    base: Any = module.Curl

    class Curl(base):  # type: ignore[misc]
        # pycurl keeps a handle's attributes in a table of its own, which is slow to read and never fills a slot.
        __slots__ = ("_seawall_options",)

        def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
            handle = base.__new__(cls, *arguments, **keywords)
            set_options(handle, {})
            return handle

        def setopt(self, option: int, value: Any, **keywords: Any) -> None:
            base.setopt(self, option, value, **keywords)
            if option in _WATCHED:
                _remember(self._seawall_options, option, value)

        def setopt_string(self, option: int, value: Any) -> None:
            base.setopt_string(self, option, value)
            _remember(self._seawall_options, option, value)

        def unsetopt(self, option: int) -> None:
            base.unsetopt(self, option)
            _remember(self._seawall_options, option, None)

        def reset(self) -> None:
            base.reset(self)
            self._seawall_options.clear()

        def duphandle(self) -> Any:
            twin = base.duphandle(self)
            set_options(twin, dict(self._seawall_options))
            return twin

        def perform(self) -> Any:
            return _perform(self, base.perform, base.setopt)

        def perform_rb(self) -> Any:
            return _perform(self, base.perform_rb, base.setopt)

        def perform_rs(self) -> Any:
            return _perform(self, base.perform_rs, base.setopt)

    set_options = vars(Curl)["_seawall_options"].__set__

    class CurlMulti(module.CurlMulti):  # type: ignore[misc,name-defined]
        def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
            multi = super().__new__(cls, *arguments, **keywords)
            vars(multi).update(_seawall_caps={}, _seawall_limited=WeakSet())
            return multi

        def setopt(self, option: int, value: Any) -> None:
            super().setopt(option, value)
            if option in _CONNECTION_CAPS:
                self._seawall_caps[option] = value
                while value and self._seawall_limited:
                    handle = self._seawall_limited.pop()
                    with suppress(pycurl.error):  # it has been closed
                        _remove_limits(handle, handle._seawall_options, base.setopt)

        def remove_handle(self, handle: Any) -> None:
            super().remove_handle(handle)
            self._seawall_limited.discard(handle)

        def add_handle(self, handle: Any) -> None:
            super().add_handle(handle)
            # A transfer begins only when the service next drives the stack, so it is not too late for its options.
            options = handle._seawall_options if isinstance(handle, Curl) else {}
            if (call := _call_for(handle, options, base.setopt)) is not None:
                if call.has_effect:
                    serving.note_effect()
                if not any(self._seawall_caps.values()):
                    call.limit(handle, options, base.setopt)
                    self._seawall_limited.add(handle)

    _patching.stand_in(module, "Curl", Curl)
    _patching.stand_in(module, "CurlMulti", CurlMulti)


def _remember(options: Options, option: int, value: Any) -> None:
    if option in _METHODS:
        if value not in (None, 0):
            options["method"] = _METHODS[option]
        elif options.get("method") == _METHODS[option]:
            del options["method"]
    elif option in _IN_MILLISECONDS:
        options[_IN_MILLISECONDS[option]] = 1000 * (value or 0)
    else:
        options[option] = value.decode("latin-1") if isinstance(value, bytes) else value


def _perform(handle: Any, perform: Function, setopt: Function) -> Any:
    options = handle._seawall_options
    call = _call_for(handle, options, setopt)
    return perform(handle) if call is None else call.run(call.transfer, handle, options, perform, setopt)


def _remove_limits(handle: Any, options: Options, setopt: Function) -> None:
    for option in options.pop("limited", ()):
        setopt(handle, option, options.get(option) or 0)


def _call_for(handle: Any, options: Options, setopt: Function) -> "_CurlCall | None":
    """Begin a transfer by giving the handle its own options back. None if the transfer is left alone."""
    _remove_limits(handle, options, setopt)
    text = options.get(pycurl.URL) or ""
    url = hosts.split_url(text if "://" in text else f"http://{text}")
    if url is None or is_exempt():
        return None
    call = new_http_call(_CurlCall, options.get(pycurl.CUSTOMREQUEST) or options.get("method", "GET"), *url, _error)
    if call.idle_timeout is not None and (options.get(pycurl.TIMEOUT_MS) or options.get(pycurl.LOW_SPEED_TIME)):
        call.leave_waiting_to_client()
    return call


class _CurlCall(HttpCall):
    _status = 0
    _has_connected = True

    def transfer(self, handle: Any, options: Options, perform: Function, setopt: Function) -> Any:
        limits = self.limit(handle, options, setopt)
        try:
            return perform(handle)
        except pycurl.error as error:
            self._has_connected = handle.getinfo(pycurl.PRETRANSFER_TIME) > 0 or handle.getinfo(pycurl.REDIRECT_COUNT)
            if error.args[0] == pycurl.E_OPERATION_TIMEDOUT and pycurl.TIMEOUT_MS in limits:
                took = 1000 * handle.getinfo(pycurl.TOTAL_TIME)
                self.is_late = took >= 0.9 * limits[pycurl.TIMEOUT_MS]
            raise
        finally:
            self._status = handle.getinfo(pycurl.RESPONSE_CODE)

    def limit(self, handle: Any, options: Options, setopt: Function) -> dict[int, int]:
        """Set this transfer's limits where the user's own are looser, and return those that were set."""
        limits, left = {}, self.seconds_left()
        if self.has_deadline and left is not None:
            milliseconds = math.ceil(1000 * left) if left > 0 else 1
            if not 0 < (options.get(pycurl.TIMEOUT_MS) or 0) <= milliseconds:
                limits[pycurl.TIMEOUT_MS] = milliseconds
        else:
            if not options.get(pycurl.CONNECTTIMEOUT_MS) and (seconds := self.seconds_to_connect()) is not None:
                limits[pycurl.CONNECTTIMEOUT_MS] = math.ceil(1000 * seconds)
            if left is not None:
                limits |= {pycurl.LOW_SPEED_LIMIT: 1, pycurl.LOW_SPEED_TIME: math.ceil(left)}
        for option, value in limits.items():
            setopt(handle, option, value)
        options["limited"] = limits
        return limits

    def verdict_on_result(self, result: Any) -> Verdict:
        return judge_response(self._status, {})

    def verdict_on_error(self, error: Exception) -> Verdict:
        code: Any = error.args[0] if isinstance(error, pycurl.error) else None
        if code == pycurl.E_OPERATION_TIMEDOUT:
            return TIMED_OUT if self._has_connected else CONNECT_TIMED_OUT
        if code == pycurl.E_HTTP_RETURNED_ERROR:
            return judge_response(self._status, {})
        verdict = _VERDICTS.get(code, IGNORED)
        return verdict._replace(unsent=not self._has_connected)


def _error(ours: SeawallError) -> Exception:
    code = pycurl.E_OPERATION_TIMEDOUT if isinstance(ours, TimeoutError) else pycurl.E_COULDNT_CONNECT
    error = pycurl.error(code, str(ours))
    error.__cause__ = ours
    return error
