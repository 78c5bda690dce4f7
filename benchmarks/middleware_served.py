"""What the ASGI middleware adds to a FastAPI request as it is really served: by uvicorn, with uvloop and httptools.

One server process holds both applications, and reports its own CPU time around each round. `middleware.py` measures the
same without a server.
"""

import contextlib
import multiprocessing
import socket
import statistics
import time

import uvicorn

from benchmarks.middleware import HEADERS, build

ROUNDS = 41
CONNECTIONS = 20
REQUESTS_ON_EACH = 50


def serve(listener):
    apps = {b"bare": build(), b"protected": build(timeout=2)}

    async def choose(scope, receive, send):
        if app := apps.get(scope["headers"][0][1]):
            return await app(scope, receive, send)
        body = b'{"cpu": %f}' % time.process_time()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    config = uvicorn.Config(
        choose, loop="uvloop", http="httptools", lifespan="off", access_log=False, log_level="error"
    )
    uvicorn.Server(config).run([listener])


def ask(connections, host):
    """One request on each connection. Returns the last response."""
    lines = [b"GET /items/7 HTTP/1.1", b"host: " + host, *(b"%s: %s" % header for header in HEADERS[1:])]
    for connection in connections:
        connection.sendall(b"\r\n".join([*lines, b"", b""]))
    for connection in connections:
        response = b""
        while not response.endswith(b"}"):
            response += (received := connection.recv(4096))
            assert received, "the server closed the connection"
        assert response.startswith(b"HTTP/1.1 200"), response
    return response


def microseconds_a_request(connections, host):
    def servers_cpu():
        return float(ask(connections[:1], b"cpu").rpartition(b" ")[2][:-1])

    began = servers_cpu()
    for _ in range(REQUESTS_ON_EACH):
        ask(connections, host)
    return (servers_cpu() - began) / (CONNECTIONS * REQUESTS_ON_EACH) * 1e6


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = multiprocessing.Process(target=serve, args=[listener])
        server.start()
        stack.callback(server.kill)
        address = listener.getsockname()
        connections = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(CONNECTIONS)]
        hosts = b"bare", b"protected"
        rounds = [[microseconds_a_request(connections, host) for host in hosts] for _ in range(ROUNDS + 1)][1:]
    bare = statistics.median(without for without, _ in rounds)
    added = statistics.median(within - without for without, within in rounds)
    print(f"an endpoint that never waits, under uvicorn: {bare:.1f} µs bare, {added:+.1f} µs, {added / bare:+.0%}")


if __name__ == "__main__":
    main()
