"""An HTTP/1.1 server on loopback that records what it is sent and misbehaves as it is told.

`server.script(reply(503), hang, reply(200))` answers requests in that order, and repeats the last step from then on.
A step is a function of the `Request`.
"""

import contextlib
import socket
import socketserver
import struct
import threading
from dataclasses import dataclass
from http.client import HTTPMessage, parse_headers

# Longer than any test waits. Stopping the server ends it early.
FOREVER = 30


@dataclass
class Request:
    method: str
    path: str
    headers: HTTPMessage
    body: bytes
    sock: socket.socket
    server: "HttpServer"

    def send_head(self, status, headers):
        lines = [f"HTTP/1.1 {status} Scripted", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.sock.sendall("\r\n".join(lines).encode())

    def pause(self, seconds):
        if self.server.stopping.wait(seconds):
            raise ConnectionAbortedError


def reply(status=200, body=b"ok", headers=None, *, after=0):
    def step(request):
        request.pause(after)
        request.send_head(status, {"Content-Length": len(body), **(headers or {})})
        request.sock.sendall(body)

    return step


def chunks(*parts, status=200, headers=None):
    """A chunked body. A number among the parts is a pause, an event is waited for, and a function is a step."""

    def step(request):
        request.send_head(status, {"Transfer-Encoding": "chunked", **(headers or {})})
        for part in parts:
            if isinstance(part, bytes):
                request.sock.sendall(b"%x\r\n%b\r\n" % (len(part), part))
            elif isinstance(part, threading.Event):
                part.wait(FOREVER)
            elif callable(part):
                part(request)
            else:
                request.pause(part)
        request.sock.sendall(b"0\r\n\r\n")

    return step


def drip(prefix):
    """Send `prefix`, and then a byte every 20 ms."""

    def step(request):
        request.sock.sendall(prefix)
        for _ in range(FOREVER * 50):
            request.pause(0.02)
            request.sock.sendall(b"x")

    return step


def hang(request):
    request.pause(FOREVER)


def time_out(time_travel, seconds):
    """Hang while so many seconds are skipped. The header that never ends makes a blocking client look at the clock."""

    def step(request):
        time_travel.skip(seconds)
        drip(b"HTTP/1.1 200 OK\r\nX-Slow: ")(request)

    return step


def abort(request):
    raise ConnectionAbortedError


def reset(request):
    request.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raise ConnectionAbortedError


class HttpServer(socketserver.TCPServer):
    """`tls` is a server's SSLContext. `before_body` is a step that runs when only the request's head has been read."""

    request_queue_size = 512
    before_body = None

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        self.requests = []
        self.connections = 0
        self.open = set()
        self.stopping = threading.Event()
        self._tls = tls
        self._steps = [reply()]
        self._lock = threading.Lock()

    def script(self, *steps):
        self._steps = list(steps)

    def header(self, name):
        """That header's value in each request so far."""
        return [request.headers[name] for request in self.requests]

    def close_connections(self):
        for sock in list(self.open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()
        self.close_connections()

    def process_request(self, sock, address):
        self.connections += 1
        threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            stack.enter_context(sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                sock = stack.enter_context(self._tls.wrap_socket(sock, server_side=True))
            self.open.add(sock)
            stack.callback(self.open.discard, sock)
            reader = stack.enter_context(sock.makefile("rb"))
            while line := reader.readline():
                method, path, _ = line.decode().split()
                request = Request(method, path, parse_headers(reader), b"", sock, self)
                if self.before_body:
                    self.before_body(request)
                request.body = _read_body(reader, request.headers)
                with self._lock:
                    self.requests.append(request)
                    step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
                step(request)


def _read_body(reader, headers):
    if headers["Transfer-Encoding"] != "chunked":
        return reader.read(int(headers["Content-Length"] or 0))
    parts = []
    while size := int(reader.readline(), 16):
        parts.append(reader.read(size + 2)[:-2])
    reader.readline()
    return b"".join(parts)
