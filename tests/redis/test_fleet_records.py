"""What `FleetOverrides` makes of what it finds in Redis."""

import contextlib
import json
import time

import pytest

import seawall
from seawall.redis import FleetOverrides
from tests.support.docs import example
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("seawall_reset")


@pytest.mark.parametrize("oddity", [{"format": 2}, {"ends_at": 10**400}])
def test_a_record_that_is_not_understood_is_not_applied_and_the_rest_are(server, admin, oddity):
    record = {"format": 1, "dependency": "odd", "action": "open", "reason": "a", "ends_at": time.time() + 600}
    with contextlib.closing(FleetOverrides(server.url)) as fleet:
        fleet.set("billing", "open", lasting=600, reason="a test")
        admin.hset("seawall:overrides", "breaker:odd", json.dumps(record | oddity))
        assert [override.dependency for override in fleet.in_force()] == ["billing"]


def test_a_url_that_asks_for_decoded_replies_works(server, admin):
    billing = seawall.Dependency("billing", timeout=5)
    with contextlib.closing(FleetOverrides(f"{server.url}?decode_responses=True", every=0.02).follow()) as fleet:
        wait_until(lambda: billing.name in fleet.known_dependencies())


def test_the_example_in_the_docs_runs(server, admin, monkeypatch, capsys):
    monkeypatch.setenv("REDIS_URL", server.url)
    exec(example("redis.md", "incident.py"), {})
    assert capsys.readouterr().out == "billing open\n"
    assert not admin.exists("seawall:overrides")
