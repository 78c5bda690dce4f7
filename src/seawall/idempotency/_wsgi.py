"""Idempotency keys for WSGI. It only translates; `durable/_idempotency` decides."""

import contextvars
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall._server.environs import mount_of, path_of, request_of, send_answer
from seawall._server.problems import Answer, Header
from seawall.durable._idempotency.keys import KeyOptions, Keys
from seawall.durable._idempotency.lease import STORE_WAIT, Lease, Recorder, Storing, declared_length

_BLOCK = 64 * 1024


class WSGIMiddleware:
    """`app.wsgi_app = WSGIMiddleware(app.wsgi_app, store=store, scope=...)`. The options are those of `Keys`."""

    def __init__(self, app: WSGIApplication, **options: Unpack[KeyOptions]) -> None:
        self.app = app
        self._keys = Keys(**options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        keys, method = self._keys, environ["REQUEST_METHOD"].upper()
        if not keys.applies_to(method, path_of(environ), has_key="HTTP_IDEMPOTENCY_KEY" in environ):
            return self.app(environ, start_response)
        request = request_of(environ)
        if isinstance(lease := keys.screen(request, keys.scope(request)), Answer):
            return send_answer(environ, start_response, lease)
        if isinstance(body := self._read(environ), Answer):
            return send_answer(environ, start_response, body)
        if answer := keys.begin(lease, request, environ.get("QUERY_STRING", ""), body, mount_of(environ)):
            return send_answer(environ, start_response, answer)
        environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        return _HandlerRun(lease, Recorder(lease), start_response).begin(self.app, environ)

    def _read(self, environ: WSGIEnvironment) -> bytes | Answer:
        declared, most = declared_length(environ.get("CONTENT_LENGTH")), self._keys.max_request_bytes
        if declared is None and not environ.get("wsgi.input_terminated"):
            # This server would block on a read past the end, and does not say where that is.
            return self._keys.refuse("request_incomplete") if "HTTP_TRANSFER_ENCODING" in environ else b""
        wanted, body = most + 1 if declared is None else declared, bytearray()
        try:
            while len(body) < wanted and (block := environ["wsgi.input"].read(min(_BLOCK, wanted - len(body)))):
                body += block
        except OSError:
            return self._keys.refuse("request_incomplete")
        if len(body) > most:
            return self._keys.refuse("request_too_large")
        return self._keys.refuse("request_incomplete") if len(body) < (declared or 0) else bytes(body)


class _HandlerRun:
    """One run of the application. It goes on while the server reads the response, so it has a context of its own."""

    def __init__(self, lease: Lease, recorder: Recorder, start_response: StartResponse) -> None:
        self._lease, self._recorder, self._start_response = lease, recorder, start_response
        self._context = contextvars.copy_context()
        self._head: tuple[str, list[Header]] | None = None
        self._body: Iterable[bytes] = ()
        self._chunks: Iterator[bytes] = iter(())
        self._ready: deque[bytes] = deque()
        self._write: Callable[[bytes], object] | None = None
        self._over = False

    def begin(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        self._context.run(self._lease.__enter__)
        try:
            self._body = self._context.run(app, environ, self._take_head)
            self._chunks = self._context.run(lambda: iter(self._body))
            self._advance()
            if self._lease.refusal is None or self._write is not None:
                self._start()
                return self
        except BaseException as error:
            _stored(self._recorder.end(error))
            if self._write is not None or not self._lease.is_refusal(error):
                self.close()
                raise
        _stored(self._recorder.end())
        self.close()
        assert self._lease.refusal is not None
        return send_answer(environ, self._start_response, self._lease.refusal)

    def __iter__(self) -> Iterator[bytes]:
        while self._ready or not self._over:
            if self._ready:
                yield self._ready.popleft()
            else:
                self._advance()

    def close(self) -> None:
        """If the client has left, the rest of the response is still made, for its retry."""
        try:
            while not self._over and self._recorder.client_left():
                self._advance()
                self._ready.clear()
        finally:
            _stored(self._recorder.end())
            body, self._body = self._body, ()
            if hasattr(body, "close"):
                self._context.run(body.close)

    def _advance(self) -> None:
        try:
            chunk = self._context.run(next, self._chunks, None)
        except BaseException as error:
            self._over = True
            _stored(self._recorder.end(error))
            raise
        self._over = chunk is None
        _stored(self._recorder.add(chunk or b"", last=self._over))
        if chunk is not None:
            self._ready.append(chunk)

    def _take_head(self, status: str, headers: list[Header], exc_info: Any = None) -> Callable[[bytes], object]:
        if self._write is not None:
            raise exc_info[1] if exc_info else RuntimeError("start_response was called after the response had begun")
        self._head = status, self._recorder.start(int(status[:3]), headers)
        return self._write_now

    def _write_now(self, chunk: bytes) -> None:
        if self._lease.refusal is None or self._write is not None:
            _stored(self._recorder.add(chunk))
            try:
                self._start()(chunk)
            except OSError:
                if not (self._recorder.ended or self._recorder.client_left()):
                    raise

    def _start(self) -> Callable[[bytes], object]:
        if self._head is None:
            raise RuntimeError("the WSGI application gave a body before it called start_response")
        self._write = self._write or self._start_response(*self._head)
        return self._write


def _stored(storing: Storing | None) -> None:
    if storing is not None:
        storing.block(STORE_WAIT)
