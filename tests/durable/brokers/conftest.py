import pytest

from tests.durable.brokers.rigs import KafkaRig, NATSRig, RabbitMQRig, RedisRig
from tests.support.brokers import KafkaMock, RabbitMQServer, durable_redis_server, nats_server
from tests.support.kafka_mock import can_create_topics
from tests.support.processes import unavailable

KINDS = {
    "rabbitmq": (lambda folder: RabbitMQServer(folder, "max_message_size = 1048576"), RabbitMQRig),
    "nats": (nats_server, NATSRig),
    "redis": (durable_redis_server, RedisRig),
    "kafka": (KafkaMock, KafkaRig),
}


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Starts each server when it is first asked for, and again only if a test left it dead."""
    running = {}

    def get(kind):
        if kind == "kafka" and not can_create_topics():
            unavailable("this confluent-kafka's mock cluster is too old: set KAFKA_MOCK_LIBRARY to a newer librdkafka")
        if kind not in running:
            running[kind] = KINDS[kind][0](tmp_path_factory.mktemp(kind)).__enter__()
        elif running[kind].process.poll() is not None:
            running[kind].start()
        return running[kind]

    yield get
    for server in running.values():
        server.__exit__()


@pytest.fixture(params=KINDS)
async def rig(request, servers):
    rig = KINDS[request.param][1](servers(request.param))
    rig.kind = request.param
    yield rig
    await rig.close()
