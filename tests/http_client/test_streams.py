"""A stream's timeout ends at the headers. Then it holds its slot, and the idle timeout applies."""

import gc
import gzip
import threading

import pytest

import seawall
from seawall._http_client.exchange import MOST_FAILED_BODY
from seawall._http_client.pool import Pool
from tests.http_client.helpers import api, promptly, until
from tests.support.http_server import abort, chunks, hang, reply


async def test_a_stream_outlives_the_attempt_and_holds_its_slot_to_its_end(connect, server, time_travel):
    dependency, go_on = api(), threading.Event()
    client = connect(dependency)
    await client.send("GET", server.url)
    server.script(chunks(b"one", go_on, 0.05, b"two"))
    with seawall.deadline(5):
        stream = await client.open(server.url)
        assert await client.next_chunk(stream) == b"one"
        assert dependency.stats().in_flight == 1
        time_travel.skip(6)
        go_on.set()
        assert await client.read_rest(stream) == b"two"
    assert dependency.stats().in_flight == 0
    server.script(reply())
    await client.send("GET", server.url)
    assert server.connections == 1


async def test_headers_that_never_come_end_at_the_timeout(connect, server):
    server.script(hang)
    with promptly(), pytest.raises(seawall.AttemptTimeout):
        await connect(api(0.05, attempts=1), idle_timeout=60).open(server.url)


async def test_a_silent_stream_ends_at_the_idle_timeout_and_is_not_retried(connect, server):
    server.script(chunks(b"one", hang))
    dependency = api(25)
    client = connect(dependency, idle_timeout=0.1)
    stream = await client.open(server.url)
    with promptly(), pytest.raises(seawall.AttemptTimeout, match="idle timeout") as caught:
        await client.read_rest(stream)
    assert isinstance(caught.value, client.timeout_error)
    assert (len(server.requests), dependency.stats().in_flight) == (1, 0)


async def test_an_observed_stream_has_no_idle_timeout(connect, server):
    server.script(chunks(b"one", 0.05, b"two"))
    client = connect(api(0.01, observe_only=True), idle_timeout=0.01)
    assert await client.read_rest(await client.open(server.url)) == b"onetwo"


async def test_a_stream_that_breaks_is_an_error_and_is_not_retried(connect, server):
    go_on, dependency = threading.Event(), api()
    server.script(chunks(b"one", go_on, abort))
    client = connect(dependency)
    stream = await client.open(server.url)
    assert await client.next_chunk(stream) == b"one"
    go_on.set()
    with pytest.raises(client.any_error):
        await client.read_rest(stream)
    await client.close_stream(stream)
    assert (len(server.requests), dependency.stats().in_flight) == (1, 0)


def is_free(dependency):
    if dependency.stats().in_flight:
        gc.collect()
    return dependency.stats().in_flight == 0


@pytest.mark.parametrize("end", ["closed", "dropped", "dropped half read"])
async def test_a_stream_that_is_left_frees_its_slot_and_its_connection(connect, server, end):
    server.script(chunks(b"one", hang), reply())
    dependency = api(bulkhead=seawall.Bulkhead(1))
    client = connect(dependency)
    stream = await client.open(server.url)
    assert dependency.stats().in_flight == 1
    if end == "closed":
        await client.close_stream(stream)
    else:
        if end == "dropped half read":
            await client.next_chunk(stream)
        del stream
    await until(lambda: is_free(dependency))
    with promptly():
        assert (await client.send("GET", server.url)).status == 200


async def test_a_failed_stream_frees_its_connection_for_the_retry_and_can_still_be_read(connect, server):
    body = gzip.compress(b"down")
    server.script(chunks(body[:5], 0.01, body[5:], status=503, headers={"Content-Encoding": "gzip"}))
    dependency = api()
    client = connect(dependency, pool=Pool(max_connections=1))
    stream = await client.open(server.url)
    assert (stream.status, len(server.requests), server.connections) == (503, 3, 1)
    assert dependency.stats().in_flight == 0
    assert await client.read_rest(stream) == b"down"


async def test_an_endless_failed_body_is_cut_and_does_not_pass_for_whole(connect, server):
    server.script(chunks(bytes(2 * MOST_FAILED_BODY), hang, status=503))
    client = connect(api(25, attempts=2), pool=Pool(max_connections=1))
    with promptly():
        stream = await client.open(server.url)
    assert (stream.status, len(server.requests)) == (503, 2)
    with pytest.raises(client.any_error, match="cut off"):
        await client.read_rest(stream)
