"""The default breaker and hedging, through every HTTP client."""

import asyncio
import contextlib

import pytest

import seawall
from seawall import Breaker, Dependency, Retry
from seawall._util.paths import path_shape
from tests.http_client.kinds import KINDS
from tests.support.http_server import hang, reply

ASYNC_KINDS = [kind for kind in KINDS if "async" in kind.lower() or "aiohttp" in kind]


def fails_at_once():
    return Dependency("api", timeout=10, retry=None, breaker=Breaker(wait=0))


async def outcomes(client, method, urls):
    """Each status, or else "open" or "unreachable"."""
    found = []
    for url in urls:
        try:
            found.append((await client.send(method, url)).status)
        except client.connection_error as error:
            found.append("open" if isinstance(error, seawall.CircuitOpen) else "unreachable")
    return found


async def test_a_broken_endpoint_is_refused_and_the_others_are_not(connect, server, time_travel):
    time_travel.freeze()  # or a probe could be due
    server.script(lambda request: reply(503 if request.path.startswith("/users/") else 200)(request))
    client = connect(dependency := fails_at_once())
    users = [f"{server.url}/users/{n}?token=secret" for n in range(4)]
    assert await outcomes(client, "GET", users) == [503, 503, 503, "open"]
    assert await outcomes(client, "GET", [f"{server.url}/orders/1"]) == [200]
    assert await outcomes(client, "DELETE", users[:1]) == [503]
    assert (dependency.stats().state, dependency.stats().open_endpoints) == ("closed", (f"GET {server.url}",))


async def test_a_dead_host_is_refused_on_every_path_and_another_host_is_not(connect, server, refusing_url, time_travel):
    time_travel.freeze()  # or a probe could be due
    server.script(reply(200))
    client = connect(fails_at_once())
    dead = [f"{refusing_url}/{path}" for path in "abcd"]
    assert await outcomes(client, "POST", dead) == ["unreachable"] * 3 + ["open"]
    assert await outcomes(client, "POST", [f"{server.url}/a"]) == [200]


@pytest.mark.waits
async def test_writes_wait_unsent_while_the_breaker_is_open_and_then_go_once(connect, server):
    server.script(*[reply(503)] * 3, reply(201))
    client = connect(dependency := Dependency("api", timeout=10, retry=Retry(base=0.001)))
    assert await outcomes(client, "POST", [server.url] * 3) == [503] * 3
    answers = await asyncio.gather(*(client.send("POST", server.url, b"%d" % n) for n in range(4)))
    assert [answer.status for answer in answers] == [201] * 4
    assert sorted(request.body for request in server.requests[3:]) == [b"0", b"1", b"2", b"3"]
    assert (dependency.stats().state, dependency.stats().rejections) == ("closed", 0)


@pytest.mark.parametrize("kind", ASYNC_KINDS)
async def test_a_slow_get_is_hedged_and_a_slow_put_is_not(connect, server):
    client = connect(dependency := Dependency("api", timeout=20, hedge=True))
    for method in ("GET", "PUT"):
        server.script(reply(200))
        await outcomes(client, method, [server.url] * 20)
    server.script(hang, reply(200, b"second"))
    assert (await client.send("GET", server.url)).body == b"second"
    assert (dependency.stats().hedges, dependency.stats().in_flight) == (1, 0)
    server.script(hang, reply(200))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.send("PUT", server.url), 0.1)
    assert dependency.stats().hedges == 1


@pytest.mark.parametrize(
    ("path", "shape"),
    [("/", "/"), ("/users/7/orders/ab12", "/users/*/orders/*"), ("/users/ada", "/users/ada"), ("/" + "a" * 999, None)],
)
def test_path_shapes(path, shape):
    assert path_shape(path) == (shape or path[:200])
