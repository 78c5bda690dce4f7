"""Importing and making an adapter."""

import subprocess
import sys
import traceback

import pytest

from seawall.durable import Store, brokers

LIBRARIES = {
    "RabbitMQ": ("aio_pika", "rabbitmq"),
    "NATS": ("nats", "nats"),
    "RedisStreams": ("redis", "redis"),
    "Kafka": ("confluent_kafka", "kafka"),
    "Webhook": ("httpx2", "webhooks"),
}
SECRET = "hunter2"

EACH_WITH_ITS_LIBRARY_ALONE = f"""
import sys
libraries = {LIBRARIES!r}
sys.modules.update({{library: None for library, _ in libraries.values()}})
from seawall.durable.brokers import *
from seawall.durable import brokers

for name, (library, extra) in libraries.items():
    try:
        getattr(brokers, name)
    except ImportError as error:
        print(error)
    del sys.modules[library]
    assert getattr(brokers, name).__name__ == name
    for module in [module for module in sys.modules if module.partition(".")[0] == library]:
        sys.modules[module] = None
"""


def test_an_adapter_needs_only_its_own_library_and_says_how_to_get_it():
    done = subprocess.run([sys.executable, "-c", EACH_WITH_ITS_LIBRARY_ALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, extra) in zip(done.stdout.splitlines(), LIBRARIES.values(), strict=True):
        assert f'pip install "path/to/seawall[{extra}]"' in line


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("RabbitMQ", f"amqp://me:{SECRET}/x@127.0.0.1/"),
        ("RabbitMQ", f"amqp://me:12/{SECRET}@127.0.0.1/"),
        ("RabbitMQ", f"http://me:{SECRET}@127.0.0.1/"),
        ("RedisStreams", f"redis://:{SECRET}#x@127.0.0.1"),
        ("RedisStreams", f"redis://:[{SECRET}]@127.0.0.1"),
        ("RedisStreams", None),
        ("NATS", f"nats://{SECRET}/x@127.0.0.1"),
        ("NATS", []),
        ("Kafka", f"kafka://me:{SECRET}@127.0.0.1:1"),
        ("Kafka", "kafka://127.0.0.1:1/orders"),
        ("Kafka", ""),
        ("Webhook", f"127.0.0.1/{SECRET}"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(name, url):
    with pytest.raises(ValueError, match="URL") as caught:
        getattr(brokers, name)(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "url", "shown"),
    [
        ("RabbitMQ", f"amqps://me:{SECRET}%2F@127.0.0.1/shop", "amqps://127.0.0.1"),
        ("RedisStreams", f"unix:///nowhere/redis.sock?password={SECRET}", "unix:///nowhere/redis.sock"),
        ("NATS", [f"nats://{SECRET}@127.0.0.1:1", "tls://[::1]:2"], "nats://127.0.0.1:1,tls://[::1]:2"),
        ("Kafka", "kafka://127.0.0.1:1, 127.0.0.1:2", "kafka://127.0.0.1:1,kafka://127.0.0.1:2"),
        ("Webhook", f"https://127.0.0.1/@team/{SECRET}?token={SECRET}", "https://127.0.0.1"),
    ],
)
def test_the_repr_shows_only_where_the_broker_is(name, url, shown):
    assert repr(getattr(brokers, name)(url)) == f"<{name} at {shown}>"


def test_a_pattern_that_no_broker_takes_is_refused_where_it_is_written():
    with pytest.raises(ValueError, match="last word"):
        Store().listen(brokers.RabbitMQ("amqp://127.0.0.1:1"), "order.*.paid", group="billing")
