"""Both clients against a plain server. Each test is written once: `Client` makes a blocking channel look async."""

import asyncio
import queue
import threading
import time

import grpc
import pytest
from grpc import StatusCode

import seawall
import seawall.grpc
from tests.grpc.clients import fails, only_aio, only_blocking
from tests.grpc.servers import path
from tests.support.processes import free_port, wait_until


@pytest.mark.parametrize(
    ("method", "script", "attempts", "failures"),
    [
        ("Get", "UNAVAILABLE", 3, 3),
        ("Get", "RESOURCE_EXHAUSTED", 3, 0),
        ("Get", "INTERNAL", 1, 1),
        ("Get", "NOT_FOUND", 1, 0),
        ("Get", "UNAVAILABLE:-1", 1, 1),
        ("Get", "UNAVAILABLE:3600000", 1, 1),
        ("Pay", "UNAVAILABLE", 1, 1),
    ],
)
async def test_what_is_retried_and_counted(connect, backend, method, script, attempts, failures):
    client = connect()
    with fails(StatusCode[script.partition(":")[0]]) as caught:
        await client.call(script, method)
    assert (backend.seen, client.dependency.stats().failures) == (attempts, failures)
    assert caught.value.details() == "scripted" and seawall.outcome_unknown(caught.value)


@pytest.mark.parametrize("limit", ["grpc.max_receive_message_length", "grpc.max_send_message_length"])
def test_a_message_over_the_channels_limit_is_not_retried_or_counted(backend, limit):
    stock = seawall.Dependency("stock", timeout=20)
    interceptor = seawall.grpc.ClientInterceptor(stock, idempotent=True)
    plain = grpc.insecure_channel(backend.address, options=[(limit, 1)])
    with grpc.intercept_channel(plain, interceptor) as channel, fails(StatusCode.RESOURCE_EXHAUSTED):
        channel.unary_unary(path("Get"))(b"ok")
    assert (stock.stats().attempts, stock.stats().failures) == (1, 0)


async def test_a_pushback_is_waited_for(connect):
    began = time.monotonic()
    assert await connect().call("UNAVAILABLE:150 ok") == b"done"
    assert time.monotonic() - began >= 0.15


async def test_the_shortest_limit_is_the_native_deadline(connect, backend):
    client = connect()
    await client.call("ok")
    await client.call("ok", timeout=10)
    with seawall.deadline(5):
        await client.call("ok", timeout=10)
    assert [-(-(left - 0.2) // 5) for left in backend.time_remaining] == [4, 2, 1]


async def test_a_hang_ends_with_the_timeout_or_the_deadline(connect):
    client = connect(timeout=0.1)
    with fails(StatusCode.DEADLINE_EXCEEDED, seawall.AttemptTimeout):
        await client.call("hang")
    assert client.dependency.stats().timeouts == 3
    with fails(StatusCode.DEADLINE_EXCEEDED, seawall.DeadlineExceeded):
        await connect().call("hang", timeout=0.1)


async def test_an_open_breaker_sends_nothing(connect, backend):
    client = connect(breaker=seawall.Breaker(seawall.Consecutive(1), open_for=60))
    with fails(StatusCode.INTERNAL):
        await client.call("INTERNAL")
    with fails(StatusCode.UNAVAILABLE, seawall.CircuitOpen) as caught:
        await client.call("ok")
    assert "breaker is open" in caught.value.details() and not seawall.outcome_unknown(caught.value)
    assert isinstance(caught.value, grpc.aio.AioRpcError if client.is_async else grpc.Call)
    stream = client.stream("ok")
    with fails(StatusCode.UNAVAILABLE, seawall.CircuitOpen):
        await client.next(stream)
    assert (await client.settle(stream.code()), backend.seen) == (StatusCode.UNAVAILABLE, 1)


async def test_nobody_listens(connect):
    client = connect(address=f"127.0.0.1:{free_port()}")
    with fails(StatusCode.UNAVAILABLE):
        await client.call("ok")
    assert client.dependency.stats().failures == 3


async def test_classify_sees_the_response_and_a_degraded_one_is_marked(connect):
    seen = []
    with seawall.Trail() as trail:
        await connect(classify=seen.append).call("degraded")
    assert (seen, trail.degraded) == ([b"done"], {"stock"})


async def test_protect_around_the_client_makes_one_retry_loop(connect, backend):
    client = connect()
    with fails(StatusCode.UNAVAILABLE):
        await client.dependency.acall(client.call, "UNAVAILABLE", idempotent=True)
    assert backend.seen == 3


async def test_a_stream_is_retried_before_its_first_message_and_never_after(connect, backend):
    client = connect()
    stream = client.stream("UNAVAILABLE ok|UNAVAILABLE")
    assert [await client.next(stream), await client.next(stream)] == [b"done", b"more"]
    with fails(StatusCode.UNAVAILABLE):
        await client.next(stream)
    assert backend.seen == 2
    whole = client.stream("ok")
    assert await client.all(whole) == [b"done", b"more"]
    assert (await client.settle(whole.code()), whole.done(), whole.cancelled()) == (StatusCode.OK, True, False)
    await client.slots_are_free()


async def test_the_first_message_of_a_stream_has_the_timeout(connect):
    client = connect(timeout=0.1, idempotent=False)
    with fails(StatusCode.DEADLINE_EXCEEDED, seawall.AttemptTimeout):
        await client.next(client.stream("hang"))
    await client.slots_are_free()


@pytest.mark.parametrize("kind", [seawall.AttemptTimeout, seawall.DeadlineExceeded])
async def test_a_silent_stream_ends_and_holds_its_slot_until_then(connect, backend, kind):
    client = connect(idle_timeout=0.1 if kind is seawall.AttemptTimeout else None)
    stream = client.stream("ok|silence")
    assert await client.next(stream) == b"done"
    assert client.dependency.stats().in_flight == 1
    with fails(StatusCode.DEADLINE_EXCEEDED, kind), seawall.deadline(20 if kind is seawall.AttemptTimeout else 0.1):
        await client.next(stream)
    assert await client.settle(stream.code()) is StatusCode.DEADLINE_EXCEEDED
    await client.slots_are_free()
    wait_until(lambda: backend.ended)


@pytest.mark.parametrize("how", ["cancelled", "dropped", "cancelled before its first message"])
async def test_a_stream_that_is_left_frees_its_slot_and_its_server(connect, backend, how):
    client = connect()
    stream = client.stream("hang" if "before" in how else "ok|hang")
    if "before" in how:
        await asyncio.to_thread(wait_until, lambda: backend.seen)
    else:
        await client.next(stream)
        await client.next(stream)
    if how == "dropped":
        del stream
    else:
        assert stream.cancel()
        assert await client.settle(stream.code()) is StatusCode.CANCELLED
    await client.slots_are_free()
    wait_until(lambda: backend.ended, timeout=10)
    assert client.dependency.stats().failures == 0


async def test_a_stream_of_requests_is_sent_once(connect, backend):
    client = connect()
    upload = client.channel.stream_unary(path("Upload"))
    assert await client.settle(upload(iter([b"o", b"k"]))) == b"done"
    with fails(StatusCode.UNAVAILABLE):
        await client.settle(upload(iter([b"UNAVAILABLE"])))
    assert backend.seen == 2


@only_blocking
async def test_a_conversation_can_begin_after_the_stub_has_returned(connect):
    requests = queue.SimpleQueue()
    replies = connect().channel.stream_stream(path("Chat"))(iter(requests.get, None))
    for word in b"a", b"b":
        requests.put(word)
        assert next(replies) == word.upper()
    requests.put(None)
    assert list(replies) == []


@only_aio
async def test_reading_and_writing_on_the_call(connect):
    channel = connect().channel
    chat, upload = channel.stream_stream(path("Chat"))(), channel.stream_unary(path("Upload"))()
    await upload.wait_for_connection()
    for word in b"o", b"k":
        await upload.write(word)
        await chat.write(word)
        assert await chat.read() == word.upper()
    await chat.done_writing()
    await upload.done_writing()
    assert (await chat.read(), await upload, await upload.code()) == (grpc.aio.EOF, b"done", StatusCode.OK)


@only_blocking
async def test_a_future_returns_at_once_and_is_retried(connect, backend):
    client = connect()
    get, finished = client.channel.unary_unary(path("Get")), queue.SimpleQueue()
    retried = get.future(b"UNAVAILABLE ok")
    retried.add_done_callback(finished.put)
    assert (retried.result(), retried.code(), finished.get(timeout=20)) == (b"done", StatusCode.OK, retried)
    assert get.future(b"NOT_FOUND").exception().code() is get.future(b"NOT_FOUND").code() is StatusCode.NOT_FOUND
    response, call = get.with_call(b"ok")
    assert (response, call.code()) == (b"done", StatusCode.OK)
    hanging = get.future(b"hang")
    with pytest.raises(grpc.FutureTimeoutError):
        hanging.result(0.05)
    assert hanging.cancel() and hanging.cancelled()
    await client.slots_are_free()


@only_blocking
async def test_a_request_may_be_changed_once_its_stub_has_returned(connect, monkeypatch):
    channel, request, held = connect().channel, bytearray(b"ok"), []
    with monkeypatch.context() as patch:  # as on a busy machine, where the calls' threads start late
        patch.setattr(threading.Thread, "start", lambda thread: held.append(thread))
        future = channel.unary_unary(path("Get"), request_serializer=bytes).future(request)
        stream = channel.unary_stream(path("List"), request_serializer=bytes)(request)
    request[:] = b"NOT_FOUND"
    for thread in held:
        thread.start()
    assert (future.result(), next(stream)) == (b"done", b"done")


async def test_a_conversation_has_the_servers_greeting_before_its_first_message(connect):
    client, requests = connect(), queue.SimpleQueue()
    chat = client.channel.stream_stream(path("Greet"))(None if client.is_async else iter(requests.get, None))
    assert dict(tuple(await client.settle(chat.initial_metadata()))) == {"hello": "there"}
    assert chat.cancel()
    requests.put(None)


@only_aio
async def test_cancelling_the_caller_cancels_the_rpc(connect, backend):
    client = connect()
    task = asyncio.create_task(client.call("hang"))
    await asyncio.to_thread(wait_until, lambda: backend.seen)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(wait_until, lambda: backend.ended, timeout=10)
    assert client.dependency.stats().failures == client.dependency.stats().in_flight == 0


def test_wrong_settings_are_named():
    stock = seawall.Dependency("stock", timeout=1)
    for options, message in ({"idempotent": 1}, "idempotent"), ({"idle_timeout": -1}, "idle_timeout"):
        with pytest.raises((TypeError, ValueError), match=message):
            seawall.grpc.ClientInterceptor(stock, **options)
    with pytest.raises(TypeError, match="Dependency"):
        seawall.grpc.aio_client_interceptors("stock")
