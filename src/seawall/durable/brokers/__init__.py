"""Where messages go out (`Store.route`) and come in (`Store.listen`). Naming a broker imports its library alone."""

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
