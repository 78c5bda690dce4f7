"""A blocking network backend for httpcore whose every wait ends when the request's time does."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from seawall._http_client.connecting import WRITE_BYTES, connect_in_time
from seawall._http_client.exchange import active, bounded


class BoundedBackend:
    def __init__(self, backend: Any, core: ModuleType) -> None:
        self._backend = backend
        self._core = core

    def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: Any) -> "BoundedStream":
        def connect(address: str, seconds: float | None) -> Any:
            return self._backend.connect_tcp(address, port, timeout=seconds, **options)

        failures = self._core.ConnectError, self._core.ConnectTimeout
        with _connecting(self._core):
            return BoundedStream(connect_in_time(host, port, bounded(timeout), connect, failures), self._core)

    def connect_unix_socket(self, path: str, timeout: float | None = None, **options: Any) -> "BoundedStream":
        with _connecting(self._core):
            stream = self._backend.connect_unix_socket(path, timeout=bounded(timeout), **options)
        return BoundedStream(stream, self._core)


class BoundedStream:
    def __init__(self, stream: Any, core: ModuleType) -> None:
        self._stream = stream
        self._core = core
        self.close = stream.close
        self.get_extra_info = stream.get_extra_info

    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        if (exchange := active.get()) is None:
            return self._stream.read(max_bytes, timeout)
        try:
            return exchange.progress.read(partial(self._stream.read, max_bytes), timeout, self._core.ReadTimeout)
        except TimeoutError as error:
            raise self._core.ReadTimeout(error) from error

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            for start in range(0, len(buffer), WRITE_BYTES):
                self._stream.write(buffer[start : start + WRITE_BYTES], bounded(timeout))
        except TimeoutError as error:
            raise self._core.WriteTimeout(error) from error

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "BoundedStream":
        with _connecting(self._core):
            return BoundedStream(self._stream.start_tls(ssl_context, server_hostname, bounded(timeout)), self._core)


@contextmanager
def _connecting(core: ModuleType) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise core.ConnectTimeout(error) from error
    except OSError as error:
        raise core.ConnectError(error) from error
