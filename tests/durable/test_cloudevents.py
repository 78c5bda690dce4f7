import contextlib
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall.durable import InvalidMessage, Message
from seawall.durable._cloudevents import decode, encode

names = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=30)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)
attributes = st.sampled_from(["id", "source", "type", "time", "data", "data_base64", "partitionkey", "seawallheaders"])
EVENT = {"specversion": "1.0", "id": "1", "source": "shop", "type": "order.paid"}


@given(
    st.builds(
        Message,
        id=names,
        topic=names,
        data=values,
        key=st.none() | names,
        headers=st.dictionaries(names | attributes, st.text(), max_size=4),
        source=names,
        time=st.none() | st.datetimes(timezones=st.just(UTC)),
    )
)
def test_a_message_comes_back_whole(message):
    assert decode(encode(message), topic="elsewhere") == message


@given(st.binary() | st.dictionaries(attributes, values).map(lambda odd: json.dumps(EVENT | odd).encode()))
def test_any_body_is_read_or_refused_with_a_reason(body):
    with contextlib.suppress(InvalidMessage):
        assert isinstance(decode(body, topic="order.paid").id, str)


def test_the_form_on_the_wire():
    time = datetime(2026, 1, 31, 9, 30, tzinfo=UTC)
    message = Message("1", "order.paid", {"id": 7}, "k", {"traceparent": "00-a", "X-Tenant": "t"}, "shop", time)
    assert json.loads(encode(message)) == EVENT | {
        "time": "2026-01-31T09:30:00Z",
        "partitionkey": "k",
        "traceparent": "00-a",
        "seawallheaders": '{"X-Tenant":"t"}',
        "datacontenttype": "application/json",
        "data": {"id": 7},
    }


@pytest.mark.parametrize("prefix", ["ce-", "Ce-", "ce_", "cloudEvents:", "cloudEvents_"])
def test_binary_mode(prefix):
    headers = {prefix + name: value for name, value in (EVENT | {"traceparent": "00-a"}).items()}
    assert decode(b'{"id": 7}', topic="orders", key="k", headers=headers) == Message(
        "1", "order.paid", {"id": 7}, "k", {"traceparent": "00-a"}, "shop"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_json_as_other_producers_write_it(encoding):
    message = decode('\r\n{"name": "é"}\r\n'.encode(encoding), topic="orders", id="7", content_type="Application/JSON")
    assert message == Message("7", "orders", {"name": "é"}, source="orders")


def test_a_brokers_binary_key_or_long_id_does_not_make_a_message_unreadable():
    first, copy, other = (decode(b"1", topic="orders", key=key, id=key * 200) for key in ("\x00a", "\x00a", "\x00b"))
    assert first == copy and first.key != other.key and first.id != other.id


def test_text_and_base64_data():
    assert decode(b"hello", topic="orders", content_type="text/plain; charset=utf-8").data == "hello"
    assert decode(json.dumps(EVENT | {"data_base64": "WzFd"}).encode(), topic="orders").data == [1]


def test_an_event_without_its_source_is_refused():
    with pytest.raises(InvalidMessage, match="no source"):
        decode(json.dumps(EVENT | {"source": None}).encode(), topic="orders")
