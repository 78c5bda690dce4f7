"""What every broker promises, checked on each adapter alone."""

import asyncio
import logging
import traceback

import pytest

from seawall.durable.brokers import BrokerUnavailable, MessageRefused, Sender, Source
from tests.durable.brokers.rigs import data_of, eventually, outgoing, peek, take
from tests.support.brokers import PASSWORD, frozen
from tests.support.processes import free_port


async def test_a_group_gets_its_topics_in_order_even_if_it_was_away(rig):
    assert isinstance(rig.broker, Sender) and isinstance(rig.broker, Source)
    await (await rig.subscribe("order.*", "refund")).close()
    everything = await rig.subscribe("*", group=f"audit-{rig.name}")
    topics = ["order.created", "order", "orders.x", "refund", "refund.x", "order.line.added", "other", "order.päid"]
    sent = [outgoing({"number": number, "text": "é\n"}, topic) for number, topic in enumerate(topics)]
    for each in sent:
        await rig.broker.send(each)

    received = await take(await rig.subscribe("order.*", "refund"), 4)
    assert [incoming.decode() for incoming in received] == [sent[number].message for number in (0, 3, 5, 7)]
    assert {incoming.content_type for incoming in received} == {"application/cloudevents+json"}
    assert [(each.topic, each.body) for each in await take(everything, 8)] == [(e.message.topic, e.body) for e in sent]


async def test_what_was_not_acknowledged_comes_again_before_anything_newer(rig):
    first = await rig.subscribe()
    await rig.send(range(30))
    assert data_of(await take(first, 10)) == list(range(10))
    assert data_of(await peek(first, 10))[0] == 10
    await first.close()
    await rig.send(range(30, 40))

    second = await rig.subscribe()
    assert data_of(await take(second, 30)) == list(range(10, 40))
    await second.close()
    await rig.send([40])
    assert data_of(await peek(await rig.subscribe())) == [40]


async def test_a_listener_that_lost_its_turn_cannot_make_the_next_one_skip(rig):
    stale = await rig.subscribe()
    if rig.kind == "rabbitmq":
        with pytest.raises(BrokerUnavailable, match="another consumer"):
            await rig.broker.subscribe(["*"], rig.group)
        return
    current = await rig.subscribe()
    await rig.send(range(5))
    assert data_of(await peek(stale))[0] == 0
    await rig.send(range(5, 10))
    assert data_of(await take(current, 10)) == list(range(10))


async def test_nothing_is_confirmed_while_the_broker_hangs_and_cancelling_harms_no_other_send(rig):
    receiver = await rig.subscribe()
    await rig.send([-1])
    with frozen(rig.server):
        sends = [asyncio.create_task(rig.broker.send(outgoing(number, key=str(number)))) for number in range(200)]
        done, _ = await asyncio.wait(sends, timeout=0.3)
        assert not done
        for send in sends[::2]:
            send.cancel()
    await asyncio.gather(*sends[1::2])
    missing = set(range(1, 200, 2))
    while missing:
        batch = await peek(receiver)
        await receiver.acknowledge(batch)
        missing -= set(data_of(batch))


async def test_confirms_overlap(rig):
    """While all the broker's answers are held back, many messages still reach it."""
    if rig.kind == "kafka":
        pytest.skip("the client goes round a proxy, to the address that the broker gives")
    receiver, answering, writers = await rig.subscribe(), asyncio.Event(), []

    async def copy(reader, writer, gate=None):
        writers.append(writer)
        while chunk := await reader.read(65536):
            if gate:
                await gate.wait()
            writer.write(chunk)
        writer.close()

    async def forward(reader, writer):
        from_broker, to_broker = await asyncio.open_connection("127.0.0.1", rig.server.port)
        await asyncio.gather(copy(reader, to_broker), copy(from_broker, writer, answering), return_exceptions=True)

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        # Trimming and Redis's check of its settings wait for answers of their own.
        settings = {"rabbitmq": {}, "nats": {"keep": None}, "redis": {"keep": None, "check_durability": False}}
        broker = rig.make(rig.server.url.replace(f":{rig.server.port}", f":{port}"), **settings[rig.kind])
        answering.set()
        await asyncio.gather(*(broker.send(outgoing(number)) for number in range(50)))
        assert len(writers) == 2  # even the first sends shared one connection
        answering.clear()
        sends = [asyncio.create_task(broker.send(outgoing(number))) for number in range(100)]
        await take(receiver, 150)
        assert not any(send.done() for send in sends)
        answering.set()
        await asyncio.gather(*sends)
        await broker.close()


async def test_a_plain_message_keeps_its_id_when_it_comes_again(rig):
    receiver = await rig.subscribe()
    for number in range(2):
        # AMQP has no position, so there the producer must give an id.
        await rig.publish_plain("legacy", b'{"a": 1}', **{"message_id": f"m{number}"} if rig.kind == "rabbitmq" else {})
    first = (await peek(receiver))[0].decode()
    await receiver.close()
    again, twin = (each.decode() for each in await take(await rig.subscribe(), 2))
    assert (first.topic, first.data) == ("legacy", {"a": 1})
    assert again == first
    assert twin.id != first.id


@pytest.mark.parametrize("rig", ["rabbitmq", "nats", "kafka"], indirect=True)
async def test_a_message_that_is_too_large_is_refused_alone(rig):
    receiver = await rig.subscribe()
    envelope = len(outgoing("").body)
    # NATS's limit counts the headers, which its client forgets.
    large = outgoing("x" * (2**20 - envelope + (-10 if rig.kind == "nats" else 10)))
    before, refusal, after = await asyncio.gather(
        *(rig.broker.send(each) for each in (outgoing(0), large, outgoing(1))), return_exceptions=True
    )
    assert isinstance(refusal, MessageRefused)
    assert all(each is None or isinstance(each, BrokerUnavailable) for each in (before, after))
    await eventually(lambda: rig.broker.send(outgoing("x" * 900_000)))
    while len(data := str(data_of(await take(receiver, 1))[0])) == 1:
        pass
    assert len(data) == 900_000


async def test_it_can_be_closed_at_any_time_and_used_again_from_another_loop(rig):
    await rig.broker.close()
    receiver = await rig.subscribe()

    async def send_and_close(number):
        await rig.send([number])
        await rig.broker.close()
        await rig.broker.close()

    await send_and_close(0)
    await asyncio.to_thread(asyncio.run, send_and_close(1))
    assert data_of(await take(receiver, 2)) == [0, 1]


async def test_a_wildcard_inside_a_topic_is_a_wrong_setting(rig):
    with pytest.raises(ValueError, match="last word"):
        await rig.broker.subscribe(["order.*.paid"], rig.group)


@pytest.mark.parametrize("rig", ["rabbitmq", "nats", "redis"], indirect=True)
@pytest.mark.parametrize("fault", ["wrong password", "nobody there"])
async def test_the_password_is_in_no_error_log_or_repr(rig, fault, caplog):
    caplog.set_level(logging.DEBUG)
    await rig.subscribe()
    await rig.send([0])
    change = (PASSWORD, PASSWORD + "x") if fault == "wrong password" else (f":{rig.server.port}", f":{free_port()}")
    broker = rig.make(rig.server.url.replace(*change))
    errors = await asyncio.gather(broker.send(outgoing(1)), broker.subscribe(["*"], "g"), return_exceptions=True)
    assert [type(error) for error in errors] == [BrokerUnavailable, BrokerUnavailable]
    assert all("127.0.0.1" in str(each) for each in (*errors, broker))
    texts = [repr(broker), caplog.text, *("".join(traceback.format_exception(error)) for error in errors)]
    assert PASSWORD not in "".join(texts)
