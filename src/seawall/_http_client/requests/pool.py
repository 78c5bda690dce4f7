"""Bounds every wait of a requests adapter, switches off its retries, and puts its connections into our pool.

urllib3 has no public hook for a name look-up or for the choice of a connection, so all the private names of requests
and urllib3 that Seawall uses are in this file. It works through mixins, which act only during a request of one of our
sessions: `_BoundedPool` goes on any urllib3 pool, `_SharedPool` on those of the adapter's own `PoolManager`, and
`_BoundedConnection` on each connection that they hand out.
"""

import copy
import http.client
import io
import socket
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import urllib3
from requests.adapters import HTTPAdapter
from urllib3 import connectionpool
from urllib3.exceptions import ConnectTimeoutError, EmptyPoolError, NameResolutionError

from seawall._headers import names
from seawall._http_client.connecting import WRITE_BYTES, connect_in_time
from seawall._http_client.connections import Connections, Pooled, longest_pool_wait, pool_full
from seawall._http_client.exchange import Exchange, active
from seawall._http_client.mixins import with_mixin
from seawall._util import clock
from seawall._util.version_checks import require

require("urllib3", urllib3.HTTPConnectionPool, "_get_conn", "_put_conn", "_new_conn")
# vcrpy replaces `urllib3.connection.HTTPConnection`, and this module may be imported under a cassette.
require("urllib3", vars(connectionpool)["HTTPConnection"]("localhost"), "_new_conn", "_dns_host")
require("urllib3", urllib3.HTTPResponse(), "_original_response")

_NO_RETRIES = urllib3.Retry(0, read=False)


class Urllib3Exchange(Exchange):
    """A request counts as sent once urllib3 has it. Only a connect that is seen to fail takes that back.

    So if one of the hooks below is never called, a write loses a retry, and is never repeated.
    """

    connections: Connections
    # The caller's own limit for each read.
    read_timeout: float | None = None
    # Whether the attempt is over, and the caller is reading the body.
    streaming = False


def adopt(adapter: Any) -> None:
    """Put our hooks on an adapter. It keeps all its settings, and outside our sessions it works as before."""
    _adopt_attributes(adapter)
    if isinstance(getattr(adapter, "proxy_manager", None), _ProxyManagers):
        return
    proxies = _ProxyManagers(getattr(adapter, "proxy_manager", ()))
    managers = [adapter.poolmanager] if isinstance(getattr(adapter, "poolmanager", None), urllib3.PoolManager) else []
    if not (managers or isinstance(adapter, HTTPAdapter)):
        return
    for manager in (*managers, *proxies.values()):
        _adopt_manager(manager)
    if isinstance(adapter, HTTPAdapter):
        vars(adapter)["cert_verify"] = _PoolAdopter(adapter)
    adapter.proxy_manager = proxies


def _adopt_attributes(adapter: Any) -> None:
    """Hook the pools and retry rules among an adapter's attributes, since a custom `send` may use them directly."""
    for name, value in list(getattr(adapter, "__dict__", {}).items()):
        if isinstance(value, urllib3.Retry) and value.total != 0 and "increment" not in vars(value):
            setattr(adapter, name, _off_in_our_sessions(value))
        elif isinstance(value, urllib3.PoolManager) and any(map(_needs_mixin, value.pool_classes_by_scheme.values())):
            _adopt_manager(value)
        else:
            _adopt_pool(value)


def _adopt_pool(pool: object) -> None:
    pool_class: type = pool.__class__
    if isinstance(pool, urllib3.HTTPConnectionPool) and _needs_mixin(pool_class):
        pool.__class__ = with_mixin(_BoundedPool, pool_class)


def _off_in_our_sessions(retry: urllib3.Retry) -> urllib3.Retry:
    """A copy of `retry` that never retries in our sessions. Other adapters may share the original."""
    own = copy.copy(retry)
    vars(own).update({name: partial(_ask_retry, retry, name) for name in ("is_retry", "increment")})
    return own


def _ask_retry(retry: urllib3.Retry, method: str, /, *args: Any, **options: Any) -> Any:
    return getattr(retry if _exchange() is None else _NO_RETRIES, method)(*args, **options)


def close_retired(connections: Connections) -> None:
    for connection in connections.to_close():
        connection.close()


def reader_of(raw: object) -> "BoundedReader | None":
    """What reads a urllib3 response from its socket, if that is ours."""
    buffered = getattr(getattr(raw, "_original_response", None), "fp", None)
    reader = getattr(buffered, "raw", None)
    return reader if isinstance(reader, BoundedReader) else None


def _needs_mixin(pool_class: object) -> bool:
    return isinstance(pool_class, type) and not issubclass(pool_class, _BoundedPool)


def _adopt_manager(manager: Any) -> None:
    manager.pool_classes_by_scheme = {
        scheme: with_mixin(_SharedPool, kind) if _needs_mixin(kind) else kind
        for scheme, kind in manager.pool_classes_by_scheme.items()
    }
    manager.clear()


class _ProxyManagers(dict[str, Any]):
    """An adapter makes a manager for each proxy when it is first used."""

    def __setitem__(self, proxy: str, manager: Any) -> None:
        _adopt_manager(manager)
        super().__setitem__(proxy, manager)


class _PoolAdopter:
    """Stands in for an adapter's `cert_verify`, the public method that is shown each request's pool.

    It finds the pools that an adapter makes by itself, as those for Unix sockets do.
    """

    def __init__(self, adapter: HTTPAdapter) -> None:
        self._adapter = weakref.ref(adapter)
        self._replaced = vars(adapter).get("cert_verify")

    def __call__(self, conn: Any, *args: Any, **options: Any) -> Any:
        _adopt_pool(conn)
        if self._replaced is not None:
            return self._replaced(conn, *args, **options)
        adapter: Any = self._adapter()
        return type(adapter).cert_verify(adapter, conn, *args, **options)


def _is_real(connection_class: object) -> bool:
    """False for a stand-in such as vcrpy's. It replaces `http.client.HTTPConnection` too, so `issubclass` is no use."""
    return hasattr(connection_class, "response_class") and not hasattr(connection_class, "cassette")


def _adopt_connection(connection: Any) -> Any:
    if _is_real(connection.__class__) and not isinstance(connection, _BoundedConnection):
        connection.__class__ = with_mixin(_BoundedConnection, connection.__class__)
    return connection


def _exchange() -> Urllib3Exchange | None:
    exchange = active.get()
    return exchange if isinstance(exchange, Urllib3Exchange) else None


class _Checkout:
    """One use of a pooled connection. Only the first `end` counts."""

    def __init__(self, connections: Connections, pooled: Pooled) -> None:
        self.connections = connections
        self._held = [pooled]

    def end(self, reusable: bool = False) -> None:
        if self._held:
            self.connections.give_back(self._held.pop(), reusable=reusable)


class _Handover(threading.local):
    """Carries the chosen connection from our `urlopen` to the `_get_conn` that urllib3 calls next."""

    connection: Any = None


_handover = _Handover()


class _BoundedPool:
    """A pool that keeps its own connections. It makes no retries, and the wait for a connection is bounded."""

    def urlopen(self, *args: Any, **options: Any) -> Any:
        if (exchange := _exchange()) is not None:
            exchange.progress.watch_hop()
            exchange.progress.presume_sent()
            options["retries"] = _NO_RETRIES
        return super().urlopen(*args, **options)  # type: ignore[misc]

    def _get_conn(self, timeout: float | None = None) -> Any:
        exchange, get_conn = _exchange(), super()._get_conn  # type: ignore[misc]
        if exchange is None:
            return get_conn(timeout)
        began = clock.now()
        try:
            return _adopt_connection(get_conn(longest_pool_wait(exchange)))
        except EmptyPoolError as error:
            exchange.progress.take_back()
            # urllib3 takes any other error to mean that a connection was lost, and would make room for another.
            raise error from exchange.own_error(pool_full(exchange.dependency, clock.now() - began))
        finally:
            exchange.progress.waited_for_pool(clock.now() - began)


class _SharedPool(_BoundedPool):
    """A pool whose connections are kept in the session's `Connections`."""

    def urlopen(self: Any, *args: Any, **options: Any) -> Any:
        exchange, urlopen = _exchange(), super().urlopen
        # Under vcrpy the pool must choose the connection. A real one of ours would send the request past the cassette.
        if exchange is None or not _is_real(self.ConnectionCls):
            return urlopen(*args, **options)
        exchange.progress.watch_hop()
        connections = exchange.connections
        if not connections.reserve():
            with connections.queue() as pause:
                pause.block()
        pooled = connections.take((self, self.ConnectionCls), self._new_conn)
        connection = pooled.connection
        connection.lease = lease = _Checkout(connections, pooled)
        try:
            close_retired(connections)
            if not connection.is_connected:
                connection.close()
            _handover.connection = _adopt_connection(connection)
            response = urlopen(*args, **options)
        except BaseException:
            lease.end()
            close_retired(connections)
            raise
        finally:
            _handover.connection = None
        weakref.finalize(response, lease.end)
        return response

    def _get_conn(self, timeout: float | None = None) -> Any:
        connection, _handover.connection = _handover.connection, None
        return connection or super()._get_conn(timeout)

    def _put_conn(self: Any, connection: Any) -> None:
        if (lease := getattr(connection, "__dict__", {}).get("lease")) is not None:
            lease.end(reusable=not connection.is_closed)
            close_retired(lease.connections)
        elif connection is not None or _exchange() is None or not _is_real(self.ConnectionCls):
            super()._put_conn(connection)  # type: ignore[misc]


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        if (exchange := _exchange()) is not None:
            self.fp = io.BufferedReader(BoundedReader(self.fp.detach(), sock, exchange))


class _BoundedConnection:
    response_class = _Response

    def connect(self) -> None:
        """This covers the look-up, a proxy's tunnel and the TLS handshake."""
        try:
            super().connect()  # type: ignore[misc]
        except Exception:
            if (exchange := _exchange()) is not None:
                exchange.progress.take_back()
            raise

    def _new_conn(self: Any) -> socket.socket:
        exchange, name, timeout = _exchange(), self._dns_host, self.timeout
        their_new_conn: Callable[[], socket.socket] = super()._new_conn  # type: ignore[misc]
        if exchange is None or hasattr(self, "_socks_options"):  # a SOCKS proxy may look the name up itself
            return their_new_conn()

        def connect(address: str, seconds: float | None) -> socket.socket:
            self._dns_host, self.timeout = address, seconds
            try:
                sock = their_new_conn()
            finally:
                self._dns_host, self.timeout = name, timeout
            try:
                sock.settimeout(exchange.progress.bounded(timeout))  # for the TLS handshake
            except TimeoutError:
                sock.close()
                raise
            return sock

        try:
            return connect_in_time(name, self.port, exchange.progress.bounded(timeout), connect, (ConnectTimeoutError,))
        except socket.gaierror as error:
            raise NameResolutionError(self.host, self, error) from error
        except TimeoutError as error:
            raise ConnectTimeoutError(self, f"Connection to {self.host} timed out.") from error

    def request(self: Any, method: str, url: str, body: Any = None, headers: Any = None, **options: Any) -> None:
        if (exchange := _exchange()) is not None:
            if self.sock is None:
                self.connect()
            exchange.progress.confirm_sent()
            if headers is not None and names.TIMEOUT in headers:
                headers[names.TIMEOUT] = exchange.timeout_header()
        super().request(method, url, body, headers, **options)  # type: ignore[misc]

    def send(self: Any, data: Any) -> None:
        exchange, send = _exchange(), super().send  # type: ignore[misc]
        if exchange is None or self.sock is None or not isinstance(data, bytes | bytearray | memoryview):
            send(data)
            return
        view = memoryview(data).cast("B")
        for start in range(0, len(view), WRITE_BYTES):
            self.sock.settimeout(exchange.progress.bounded(exchange.read_timeout))
            send(view[start : start + WRITE_BYTES])


class BoundedReader(io.RawIOBase):
    """What one response reads from its socket. It closes at the body's end, or with a closed or dropped response."""

    def __init__(self, raw: Any, sock: socket.socket, exchange: Urllib3Exchange) -> None:
        self.on_close: Callable[[], None] = lambda: None
        self._raw = raw
        self._sock = sock
        self._exchange = exchange

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._sock.fileno()

    def readinto(self, buffer: Any) -> Any:
        exchange = self._exchange
        if exchange.streaming:
            exchange.restart_idle_timeout()

        def read(seconds: float | None) -> Any:
            self._sock.settimeout(seconds)
            # A socket's own file refuses to be read again after a timeout.
            return self._sock.recv_into(buffer) if type(self._raw) is socket.SocketIO else self._raw.readinto(buffer)

        return exchange.progress.read(read, exchange.read_timeout, TimeoutError)

    def close(self) -> None:
        super().close()
        self._raw.close()
        self.on_close()
