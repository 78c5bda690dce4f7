"""`seawall worker`: a worker as a process, with its signals, probes and metrics."""

import asyncio
import contextlib
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, NamedTuple

import click

from seawall._cli._loading import CannotRun
from seawall._cli._store import opened, store_argument
from seawall._server.health.probes import Health
from seawall._server.problems import probe_answer
from seawall._server.request import Request

if TYPE_CHECKING:
    from seawall.durable import Store, Worker

logger = logging.getLogger("seawall")


class _ListenAddress(NamedTuple):
    host: str
    port: int


def _address(context: click.Context, option: click.Parameter, text: str | None) -> _ListenAddress | None:
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise click.BadParameter(f"write an address such as 0.0.0.0:8081, not {text!r}")
    return _ListenAddress(host.strip("[]"), int(port))


@click.command()
@store_argument
@click.option("--drain", is_flag=True, help="Exit when no work is pending, or with 1 if an outage leaves some.")
@click.option("--grace", default=20.0, show_default=True, help="Seconds that work in hand has after SIGTERM.")
@click.option("--poll", default=0.1, show_default=True, help="Seconds between looks for work when idle.")
@click.option("--health", "health_at", callback=_address, metavar="HOST:PORT", help="Answer the health probes there.")
@click.option("--metrics", "metrics_at", callback=_address, metavar="HOST:PORT", help="Serve Prometheus metrics there.")
def command(
    target: str,
    drain: bool,
    grace: float,
    poll: float,
    health_at: _ListenAddress | None,
    metrics_at: _ListenAddress | None,
) -> None:
    """Run a store's handlers, routes and listeners. Any number may run at once.

    STORE is module:attribute, and defaults to $SEAWALL_STORE.
    """
    if "://" in target:
        raise CannotRun("a worker needs the code of its handlers: give module:attribute, not a URL")
    with opened(target, migrated=False) as store:
        if not (store._consumers or store._listeners):
            raise CannotRun(f"{target} has no handler, route or listener: name a module that imports them")
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        if logger.level == logging.NOTSET:
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        if metrics_at is not None:
            _serve_metrics(store, metrics_at)
        health = Health()
        worker = store.worker(health=health, grace=grace, poll=poll)
        logger.info("worker: starting on %r for %s", store, ", ".join(store._consumers) or "listening only")
        with _probes(health, health_at), contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_run(worker, drain))
        logger.info("worker: stopped")
        if worker._left_behind:
            raise click.ClickException(f"an outage left messages waiting for {', '.join(worker._left_behind)}")


async def _run(worker: "Worker", drain: bool) -> None:
    loop, work = asyncio.get_running_loop(), asyncio.create_task(worker.run(drain=drain))
    # The first signal starts the grace period, and the second ends it.
    steps: Iterator[Callable[[], object]] = iter([worker.stop, work.cancel])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(next(steps, worker.stop)))
    await work


def _serve_metrics(store: "Store", address: _ListenAddress) -> None:
    from seawall.prometheus import instrument

    metrics = instrument(store)
    try:
        metrics.serve(address.port, host=address.host)
    except OSError as error:
        raise CannotRun(f"cannot serve metrics at {address.host}:{address.port}: {error}") from error


@contextlib.contextmanager
def _probes(health: Health, address: _ListenAddress | None) -> Iterator[None]:
    """From a thread, so that a handler that blocks the event loop shows as a stale heartbeat."""
    if address is None:
        yield
        return

    class ProbeHandler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if not health.handles(path := self.path.partition("?")[0]):
                self.send_error(404)
                return
            request = Request("GET", path, self.headers.items(), self.client_address[0])
            answer = probe_answer(health.probe(path), request)
            self.send_response(answer.status)
            for name, value in answer.headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    dialect = socket.AF_INET6 if ":" in address.host else socket.AF_INET

    class Server(ThreadingHTTPServer):
        address_family = dialect

    try:
        server = Server(address, ProbeHandler)
    except OSError as error:
        raise CannotRun(f"cannot answer probes at {address.host}:{address.port}: {error}") from error
    health.started()
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        yield
