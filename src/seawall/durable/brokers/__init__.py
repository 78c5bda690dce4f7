"""The broker adapters, through which messages go out (`Store.route`) and come in (`Store.listen`).

An adapter only moves bytes. It is a `Sender`, a `Source` or both, and `_contract.py` states what each must promise.
Retries, order and deduplication are the store's work. Each broker has one file, built on `_sending.py` (one shared
connection, replaced when it breaks) and `_receiving.py` (one connection for each group). A broker's library is imported
only when its class is first named.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from seawall._util.exports import export_errors
from seawall.durable.brokers._contract import (
    BrokerUnavailable,
    Incoming,
    MessageRefused,
    Outgoing,
    Receiver,
    Sender,
    Source,
)

if TYPE_CHECKING:
    from seawall.durable.brokers._kafka import Kafka as Kafka
    from seawall.durable.brokers._nats import NATS as NATS
    from seawall.durable.brokers._rabbitmq import RabbitMQ as RabbitMQ
    from seawall.durable.brokers._redis import RedisStreams as RedisStreams
    from seawall.durable.brokers._webhook import Webhook as Webhook

# Without the adapters, or `import *` would need every library.
__all__ = ["BrokerUnavailable", "Incoming", "MessageRefused", "Outgoing", "Receiver", "Sender", "Source"]

_MODULES = {"Kafka": "kafka", "NATS": "nats", "RabbitMQ": "rabbitmq", "RedisStreams": "redis", "Webhook": "webhook"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}._{_MODULES[name]}"), name)


export_errors(__name__, BrokerUnavailable, MessageRefused)
