"""pycurl. Its sockets are inside libcurl, so a subclass of `Curl` sets libcurl's own timeouts for each transfer.

A transfer in a `CurlMulti` gets the same timeouts. It runs whenever the service drives it, so it is not an attempt, and
its host's breaker does not see it. If the `CurlMulti` caps its connections, libcurl counts the wait in its queue
against those timeouts. A transfer that has time of its own, as after a write, is therefore allowed for that wait too.
"""

import heapq
import math
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import pycurl

from seawall._calls.classify.responses import judge_response
from seawall._calls.classify.verdicts import BROKEN, CONNECT_TIMED_OUT, IGNORED, TIMED_OUT, UNREACHABLE, Verdict
from seawall._calls.deadlines import time_to_deadline
from seawall._calls.errors import SeawallError
from seawall._util import clock
from seawall.auto import _patching, _work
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
            vars(multi).update(_seawall_transfers=_Transfers(base.setopt))
            return multi

        def setopt(self, option: int, value: Any) -> None:
            super().setopt(option, value)
            if option in _CONNECTION_CAPS:
                self._seawall_transfers.set_cap(option, value)

        def remove_handle(self, handle: Any) -> None:
            super().remove_handle(handle)
            self._seawall_transfers.remove(handle)

        def add_handle(self, handle: Any) -> None:
            super().add_handle(handle)
            # A transfer begins only when the service next drives the stack, so it is not too late for its options.
            options = handle._seawall_options if isinstance(handle, Curl) else {}
            if (call := _call_for(handle, options, base.setopt)) is not None:
                if call.has_effect:
                    _work.note_write()
                self._seawall_transfers.add(handle, call)

    _patching.stand_in(module, "Curl", Curl)
    _patching.stand_in(module, "CurlMulti", CurlMulti)


class _Transfers:
    """Limits the transfers in one `CurlMulti`."""

    def __init__(self, setopt: Function) -> None:
        self._setopt = setopt
        self._caps: dict[int, int] = {}
        self._calls: WeakKeyDictionary[Any, _CurlCall] = WeakKeyDictionary()
        # A heap of the times by which each connection under the cap is sure to be free.
        self._free_at: list[float] = []
        self._shares_deadline = False

    def set_cap(self, option: int, connections: int) -> None:
        self._caps[option] = connections
        self._limit_all()

    def add(self, handle: Any, call: "_CurlCall") -> None:
        self._calls[handle] = call
        if self._shares_deadline and time_to_deadline() is None:
            self._limit_all()  # A write has lifted the deadline, for the transfers that were added before it too.
        else:
            self._limit(handle, call)

    def remove(self, handle: Any) -> None:
        self._calls.pop(handle, None)
        if not self._calls:
            self._free_at.clear()

    def _limit_all(self) -> None:
        self._free_at.clear()
        for handle, call in list(self._calls.items()):
            with suppress(pycurl.error):  # it has been closed
                _remove_limits(handle, handle._seawall_options, self._setopt)
                self._limit(handle, call)

    def _limit(self, handle: Any, call: "_CurlCall") -> None:
        cap = min(filter(None, self._caps.values()), default=0)
        self._shares_deadline = time_to_deadline() is not None
        if not cap or self._shares_deadline:
            call.limit(handle, handle._seawall_options, self._setopt)
        elif (seconds := call.seconds_left()) is not None:
            now = clock.now()
            starts_by = max(now, heapq.heappop(self._free_at)) if len(self._free_at) >= cap else now
            heapq.heappush(self._free_at, starts_by + seconds)
            call.limit_in_queue(handle, handle._seawall_options, self._setopt, seconds, starts_by - now)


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
    return perform(handle) if call is None else call.run(call.transfer, (handle, options, perform, setopt), {})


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
            elif error.args[0] == pycurl.E_OPERATION_TIMEDOUT and pycurl.LOW_SPEED_TIME in limits:
                self.note_cut(was_sent=self._has_connected)
            raise
        finally:
            self._status = handle.getinfo(pycurl.RESPONSE_CODE)

    def limit(self, handle: Any, options: Options, setopt: Function) -> dict[int, int]:
        """Set this transfer's limits where the user's own are looser, and return those that were set."""
        limits, left = {}, self.seconds_left()
        if self.has_deadline and left is not None:
            limits = _limit_on_whole(options, left)
        else:
            if not options.get(pycurl.CONNECTTIMEOUT_MS) and (seconds := self.seconds_to_connect()) is not None:
                limits[pycurl.CONNECTTIMEOUT_MS] = math.ceil(1000 * seconds)
            if left is not None:
                limits |= _limit_on_silence(left)
        return _set_limits(handle, options, setopt, limits)

    def limit_in_queue(self, handle: Any, options: Options, setopt: Function, seconds: float, wait: float) -> None:
        """It has `seconds` after a `wait` that is the worst case. Silence is timed only once it has a connection."""
        limits = _limit_on_whole(options, wait + seconds) if self.has_deadline else {}
        if not options.get(pycurl.LOW_SPEED_TIME):
            limits |= _limit_on_silence(seconds)
        _set_limits(handle, options, setopt, limits)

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


def _limit_on_whole(options: Options, seconds: float) -> dict[int, int]:
    milliseconds = math.ceil(1000 * seconds) if seconds > 0 else 1
    return {} if 0 < (options.get(pycurl.TIMEOUT_MS) or 0) <= milliseconds else {pycurl.TIMEOUT_MS: milliseconds}


def _limit_on_silence(seconds: float) -> dict[int, int]:
    return {pycurl.LOW_SPEED_LIMIT: 1, pycurl.LOW_SPEED_TIME: math.ceil(seconds)}


def _set_limits(handle: Any, options: Options, setopt: Function, limits: dict[int, int]) -> dict[int, int]:
    for option, value in limits.items():
        setopt(handle, option, value)
    options["limited"] = limits
    return limits


def _error(ours: SeawallError) -> Exception:
    code = pycurl.E_OPERATION_TIMEDOUT if isinstance(ours, TimeoutError) else pycurl.E_COULDNT_CONNECT
    error = pycurl.error(code, str(ours))
    error.__cause__ = ours
    return error
