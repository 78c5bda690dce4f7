"""One idempotency key for each write, and our headers for the original origin alone."""

import asyncio
import io
import itertools
import threading

import pytest

import seawall
from tests.http_client.helpers import api
from tests.support.http_server import reply

KEY = "Idempotency-Key"


async def test_each_write_has_one_key_for_all_its_attempts(connect, server):
    server.script(reply(503), reply(200))
    client, headers = connect(api(), idempotency_keys=True), {"X-Mine": "1"}
    await client.send("POST", server.url, b"pay", headers=headers)
    await client.send("POST", server.url, b"pay", headers=headers)
    await client.send("POST", server.url, b"pay", headers={KEY: "mine"})
    await client.send("GET", server.url)
    first, retry, second, mine, read = server.header(KEY)
    assert first == retry != second
    assert first and second
    assert (mine, read) == ("mine", None)
    assert headers == {"X-Mine": "1"}


def retried(dependency, function):
    return dependency.protect(idempotent=True)(function)


async def post(client, server, body=None, **options):
    (await client.send("POST", server.url, body, **options)).raw.raise_for_status()


async def test_under_protect_each_write_keeps_its_own_key(connect, server):
    server.script(reply(), reply(), reply(503), reply())
    dependency = api()
    client = connect(dependency, idempotency_keys=True)

    async def pay():
        for body in (b"same", b"same", b"other"):
            await post(client, server, body)

    await retried(dependency, pay)()
    await retried(dependency, pay)()
    keys = server.header(KEY)
    assert keys[:3] == keys[3:6]
    assert len(set(keys)) == 6


async def test_under_protect_a_write_that_is_skipped_does_not_pass_its_key_on(connect, server):
    server.script(reply(), reply(503), reply())
    dependency = api()
    client, unpaid = connect(dependency, idempotency_keys=True), [1, 2, 3]

    async def pay():
        while unpaid:
            await post(client, server, json={"order": unpaid[0]})
            unpaid.pop(0)

    await retried(dependency, pay)()
    one, two, two_again, three = server.header(KEY)
    assert two == two_again
    assert len({one, two, three}) == 3


@pytest.mark.parametrize("first", [200, 503])
@pytest.mark.parametrize("changing", ["json", "params"])
async def test_under_protect_a_write_that_comes_again_changed_is_not_sent(connect, server, first, changing):
    """With a new key it could happen twice. With the old one, another write could be given its answer."""
    server.script(reply(first), reply(503 if first == 200 else 200), reply())
    dependency = api()
    client, clock = connect(dependency, idempotency_keys=True), itertools.count()

    async def pay():
        await post(client, server, **{changing: {"at": next(clock)}})
        (await client.send("GET", server.url)).raw.raise_for_status()

    with pytest.raises(client.connection_error, match="outside the function") as caught:
        await retried(dependency, pay)()
    assert seawall.outcome_unknown(caught.value)
    assert [request.method for request in server.requests].count("POST") == 1
    assert dependency.stats().in_flight == 0


async def test_under_protect_a_write_that_never_left_may_come_again_changed(connect, server, refusing_url):
    dependency = api()
    client, urls = connect(dependency, idempotency_keys=True), [server.url, refusing_url]

    async def pay():
        return await client.send("POST", urls.pop())

    assert (await retried(dependency, pay)()).status == 200


async def test_under_protect_writes_side_by_side_are_not_taken_for_skipped(connect, server):
    both = threading.Barrier(2)
    server.script(*[lambda request: (both.wait(20), reply()(request))] * 2, reply())
    dependency = api()
    client, runs = connect(dependency, idempotency_keys=True), []

    async def pay():
        runs.append(1)
        if len(runs) == 1:
            await asyncio.gather(post(client, server, b"at 1"), post(client, server, b"steady"))
            raise ConnectionResetError
        await post(client, server, b"steady")
        await post(client, server, b"at 2")

    with pytest.raises(seawall.Rejected):
        await retried(dependency, pay)()
    assert sorted(request.body for request in server.requests) == [b"at 1", b"steady", b"steady"]


async def test_under_protect_an_upload_is_known_by_its_bytes(connect, server):
    server.script(reply(), reply(503), reply())
    dependency = api()
    client, scans = connect(dependency, idempotency_keys=True), [b"one", b"two"]

    async def upload():
        while scans:
            await post(client, server, file=io.BytesIO(scans[0]))
            scans.pop(0)

    await retried(dependency, upload)()
    one, two, two_again = server.header(KEY)
    assert one != two == two_again
    assert b"two" in server.requests[2].body


async def test_a_write_keeps_its_key_when_another_dependency_retries_the_function(connect, server):
    server.script(reply(503), reply())
    client, errors = connect(api(), idempotency_keys=True), [ConnectionResetError]

    async def pay():
        await post(client, server, b"pay")
        if errors:
            raise errors.pop()

    await retried(api(), pay)()
    assert (len(server.requests), len(set(server.header(KEY)))) == (3, 1)


async def test_under_protect_a_new_multipart_boundary_is_not_a_new_write(connect, server):
    server.script(reply(), reply(503), reply())
    dependency = api()
    client = connect(dependency, idempotency_keys=True)

    async def upload():
        await post(client, server, file=io.BytesIO(b"scan"))
        (await client.send("GET", server.url)).raw.raise_for_status()

    await retried(dependency, upload)()
    assert server.header(KEY)[0] == server.header(KEY)[2]


async def test_another_origin_gets_neither_our_timeout_nor_a_generated_key(connect, server, elsewhere):
    server.script(*[reply(307, headers={"Location": "/here"}), reply(307, headers={"Location": elsewhere.url})] * 2)
    client = connect(api(), idempotency_keys=True)
    await client.send("POST", server.url, b"pay")
    await client.send("POST", server.url, b"pay", headers={KEY: "mine", "X-Request-Timeout-Ms": "5"})
    generated, same, *mine = server.header(KEY)
    assert (generated, mine) == (same, ["mine", "mine"])
    assert all(server.header("X-Request-Timeout-Ms"))
    assert [request.body for request in elsewhere.requests] == [b"pay", b"pay"]
    assert elsewhere.header(KEY) == [None, "mine"]
    assert elsewhere.header("X-Request-Timeout-Ms") == [None, None]


async def test_a_write_that_went_to_another_origin_without_its_key_is_not_repeated(connect, server, elsewhere):
    server.script(reply(307, headers={"Location": elsewhere.url}))
    elsewhere.script(reply(503))
    assert (await connect(api(), idempotency_keys=True).send("POST", server.url, b"pay")).status == 503
    assert len(elsewhere.requests) == 1
