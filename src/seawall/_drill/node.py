"""One server of a drill, as a process of its own: `python -m seawall._drill.node`.

It takes orders on standard input and writes notes on standard output, one JSON object a line. It ends when its input
does, so it cannot outlive the drill, however that ends.

    order                                      note
                                               {"port": ...}
    {"stack": ..., settings of the app}        {"ready": true}
    {"origin": ..., "fault": [...] or null}    {"at", "arrivals", "openings", "stall", "busy"}, again and again
"""

import asyncio
import contextlib
import gc
import json
import os
import queue
import socket
import sys
import threading
import time
from collections import deque
from typing import Any

import uvicorn

import seawall.events
from seawall._drill import with_seawall, with_tenacity
from seawall._drill.backend import App, SimulatedBackend
from seawall._drill.load import LOOPBACK
from seawall._drill.scenarios import SEAWALL

_NOTE_EVERY = 0.1
_BACKLOG = 4096

Orders = queue.SimpleQueue[dict[str, Any]]


def main() -> None:
    orders = Orders()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    listener = socket.create_server((LOOPBACK, 0), backlog=_BACKLOG)
    # Set here for the connections to inherit. Without it, each answer on a kept connection can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _note(port=listener.getsockname()[1])
    asyncio.run(_serve(listener, orders))


def _read_orders(orders: Orders) -> None:
    try:
        for line in sys.stdin:
            orders.put(json.loads(line))
    finally:
        os._exit(0)


def _note(**note: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(note), flush=True)


def _build(stack: str, url: str | None = None, **settings: float) -> tuple[App, SimulatedBackend | None]:
    if url is not None:
        return (with_seawall if stack == SEAWALL else with_tenacity).caller(url, **settings), None
    backend = SimulatedBackend(settings["capacity"], settings["call_time"])
    return with_seawall.shedding(backend, timeout=settings["timeout"]) if stack == SEAWALL else backend, backend


async def _serve(listener: socket.socket, orders: Orders) -> None:
    app, backend = _build(**orders.get())
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_level="error",
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=600,  # a connection that closes just as it is used would be a fault of our own making
    )
    config.load()
    gc.freeze()
    _note(ready=True)
    start = orders.get()
    if backend is not None and start["fault"]:
        backend.plan_fault(*start["fault"])
    await asyncio.gather(uvicorn.Server(config).serve([listener]), _keep_notes(start["origin"], backend))


async def _keep_notes(origin: float, backend: SimulatedBackend | None) -> None:
    openings = 0

    def count_openings(event: seawall.events.Event) -> None:
        nonlocal openings
        openings += isinstance(event, seawall.events.BreakerChanged) and event.before == "closed"

    seawall.events.subscribe(count_openings)
    arrivals = [] if backend is None else backend.arrivals
    last_second = deque([(time.monotonic(), time.process_time())], maxlen=round(1 / _NOTE_EVERY))
    while True:
        due = time.monotonic() + _NOTE_EVERY
        await asyncio.sleep(_NOTE_EVERY)
        now, used = time.monotonic(), time.process_time()
        then, used_then = last_second[0]
        last_second.append((now, used))
        _note(
            at=now - origin,
            arrivals=[moment - origin for moment in arrivals],
            openings=openings,
            stall=now - max(due, origin),
            busy=(used - used_then) / (now - then) if then >= origin else 0.0,
        )
        arrivals.clear()


if __name__ == "__main__":
    main()
