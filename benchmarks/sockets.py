"""Three of the gauntlet's scenarios over real sockets and in real time, beside the same ones in virtual time.

    python -m benchmarks.sockets [blip] [brownout] [quota]

The same requests arrive at the same moments, and go through an async and a blocking HTTP client to a server on
loopback. In the blip, that server really closes its port. It takes about three minutes.
"""

import argparse
import asyncio
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import seawall
import seawall.httpx2
import seawall.requests
from benchmarks.gauntlet.faults import StatusError, now, refuse
from benchmarks.gauntlet.scenarios import SCENARIOS
from benchmarks.gauntlet.simulation import play, run, with_seawall
from tests.support.processes import free_port

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
CHOSEN = {
    "blip": BY_NAME["restart of 2 s, 80/s"],
    "brownout": replace(BY_NAME["brownout to 40/s of 80/s"], during=20, after=2),
    "quota": replace(BY_NAME["quota, twice over, refusals count"], during=40),
}
SEED, MOST_POINTS_APART, THREADS = 1, 5, 500


class LoopFromZero(asyncio.SelectorEventLoop):
    """Scenarios count their time from zero."""

    def __init__(self):
        self._origin = time.monotonic()
        super().__init__()

    def time(self):
        return time.monotonic() - self._origin


async def serve(port, backend):
    """Answer HTTP requests as the backend says. For as long as it refuses connections, listen to none."""
    scenario, connections = backend.scenario, set()

    async def answer(reader, writer):
        connections.add(writer)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n"):
                status, headers = 200, {}
                try:
                    await backend.handle(is_bad_user=False)
                except StatusError as error:
                    status, headers = error.status_code, error.headers
                lines = [f"HTTP/1.1 {status} -", "content-length: 0", *map(": ".join, headers.items()), "", ""]
                writer.write("\r\n".join(lines).encode())
        connections.discard(writer)
        writer.close()

    def is_away():
        return scenario.fault is refuse and scenario.is_faulty(now())

    while True:
        server = await asyncio.start_server(answer, "127.0.0.1", port, backlog=1024)
        try:
            while not is_away():
                await asyncio.sleep(0.005)
        finally:
            server.close()
            for writer in connections:
                writer.transport.abort()
        while is_away():
            await asyncio.sleep(0.005)


def async_client(dependency, url, exits):
    client = seawall.httpx2.AsyncClient(dependency, trust_env=False)
    exits.push_async_callback(client.aclose)
    return lambda: client.get(url)


def blocking_client(dependency, url, exits):
    session = exits.enter_context(seawall.requests.Session(dependency))
    session.trust_env = False
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    return lambda: asyncio.to_thread(session.get, url)


async def over_sockets(scenario, make_client):
    port = free_port()
    async with AsyncExitStack() as exits:

        def way(scenario, backend):
            exits.callback(asyncio.create_task(serve(port, backend)).cancel)
            get = make_client(
                seawall.Dependency("backend", timeout=scenario.timeout), f"http://127.0.0.1:{port}", exits
            )

            async def call(request):
                try:
                    with seawall.deadline(scenario.deadline):
                        response = await get()
                except Exception as error:
                    raise ConnectionError from error
                if response.status_code != 200:
                    raise StatusError(response.status_code)

            return call

        return await play(scenario, way, SEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or CHOSEN
    if unknown := set(names) - set(CHOSEN):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    logging.disable()
    missed = False
    for name in names:
        virtual = run(CHOSEN[name], with_seawall, [SEED]).served
        print(f"{name}: {virtual:.1f}% served in virtual time")
        for label, make_client in ("httpx2, async", async_client), ("requests, blocking", blocking_client):
            with asyncio.Runner(loop_factory=LoopFromZero) as runner:
                served = runner.run(over_sockets(CHOSEN[name], make_client)).served
            is_met = abs(served - virtual) <= MOST_POINTS_APART
            missed |= not is_met
            print(f"  {label:20}{served:6.1f}%  {'met' if is_met else 'MISSED'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
