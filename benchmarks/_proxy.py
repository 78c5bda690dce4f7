"""A proxy on loopback that puts a database some milliseconds away, and counts the round trips to it."""

import asyncio
import contextlib
import multiprocessing

import sqlalchemy as sa

from tests.support.processes import accepts, free_port, wait_until


@contextlib.contextmanager
def at_a_distance(url, round_trip_seconds):
    """Gives the URL of the database through the proxy, and a counter with a `value`."""
    context, port, url = multiprocessing.get_context("fork"), free_port(), sa.make_url(url)
    round_trips = context.Value("q", 0, lock=False)
    proxy = context.Process(target=lambda: asyncio.run(_serve(port, url.port, round_trip_seconds, round_trips)))
    proxy.start()
    try:
        wait_until(lambda: accepts(port))
        yield url.set(port=port).render_as_string(), round_trips
    finally:
        proxy.kill()
        proxy.join()


async def _serve(port, target, delay, round_trips):
    loop = asyncio.get_running_loop()

    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target)
        answered = True

        async def requests():
            nonlocal answered
            while data := await from_client.read(2**20):
                round_trips.value += answered  # what is sent before an answer has come belongs to the same trip
                answered = False
                to_server.write(data)
            to_server.close()

        def answer(data):
            nonlocal answered
            answered = True
            to_client.write(data)

        async def answers():
            while data := await from_server.read(2**20):
                loop.call_later(delay, answer, data)

        await asyncio.gather(requests(), answers(), return_exceptions=True)

    async with await asyncio.start_server(connect, "127.0.0.1", port) as server:
        await server.serve_forever()
