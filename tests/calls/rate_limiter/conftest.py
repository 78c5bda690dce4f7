import uuid

import pytest
import redis

from seawall.redis import RedisLimits
from tests.support.processes import free_port, wait_until
from tests.support.redis_server import redis_server


def cluster_node(folder):
    """Not yet started, and with no slots."""
    bus = free_port()
    server = redis_server(folder, "--cluster-enabled", "yes", "--cluster-port", bus)
    server.bus = bus
    return server


def wait_for_cluster(server):
    with redis.Redis.from_url(server.url) as admin:
        wait_until(lambda: admin.execute_command("CLUSTER INFO")["cluster_state"] == "ok", what="the cluster")


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with cluster_node(tmp_path_factory.mktemp("cluster")) as server:
        with redis.Redis.from_url(server.url) as admin:
            admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_for_cluster(server)
        yield server


def patient_store(url, **settings):
    """With keys of its own, and a timeout that a busy machine does not reach."""
    return RedisLimits(url, **{"timeout": 20, "prefix": uuid.uuid4().hex, **settings})
