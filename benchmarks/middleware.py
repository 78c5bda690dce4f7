"""What the ASGI middleware adds to a FastAPI request: in-process, in CPU time, in interleaved rounds.

The first row is the cheapest request there is: an endpoint that never waits, called with no server round it.
"""

import asyncio
import statistics
import time

from fastapi import FastAPI

import seawall
from seawall.asgi import Middleware, Route

ROUNDS = 25
REQUESTS = 300
HEADERS = [
    (b"host", b"shop.example"),
    (b"user-agent", b"benchmark"),
    (b"accept", b"*/*"),
    (b"accept-encoding", b"gzip"),
    (b"x-api-key", b"k-123"),
]
CASES = {
    "an endpoint that never waits": ("/items/7", {}),
    "  with probes and routes": ("/items/7", {"health": seawall.Health(), "routes": {"/r/*": Route(timeout=9)}}),
    "  with a rate limit": ("/items/7", {"rate_limit": "1000000/s", "key": lambda seen: seen.headers["x-api-key"]}),
    "an endpoint that waits once": ("/waits/7", {}),
    "a def endpoint": ("/sync/7", {}),
}


def build(**options):
    app = FastAPI()

    @app.get("/items/{number}")
    async def item(number: int):
        return {"number": number}

    @app.get("/waits/{number}")
    async def waits(number: int):
        await asyncio.sleep(0)
        return {"number": number}

    @app.get("/sync/{number}")
    def on_a_thread(number: int):
        return {"number": number}

    if options:
        app.add_middleware(Middleware, **options)
    return app


async def microseconds_a_request(app, path):
    statuses = set()

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        statuses.add(message.get("status", 200))

    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": HEADERS}
    began = time.process_time()
    for _ in range(REQUESTS):
        await app({**scope, "client": ("127.0.0.1", 1)}, receive, send)
    spent = time.process_time() - began
    assert statuses == {200}, statuses
    return spent / REQUESTS * 1e6


async def measure():
    for name, (path, options) in CASES.items():
        apps = build(), build(timeout=2, **options)
        rounds = [[await microseconds_a_request(app, path) for app in apps] for _ in range(ROUNDS + 1)][1:]
        bare = statistics.median(without for without, _ in rounds)
        added = statistics.median(within - without for without, within in rounds)
        print(f"{name:30}{bare:6.1f} µs bare, {added:+5.1f} µs, {added / bare:+4.0%}")


def main():
    asyncio.run(measure())


if __name__ == "__main__":
    main()
