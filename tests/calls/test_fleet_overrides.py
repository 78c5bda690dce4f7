import contextlib
import json
import signal
import subprocess
import sys
import time

import pytest
import redis

import seawall
from seawall._cli.override import command
from seawall.redis import FleetOverrides
from tests.support.cli import CliRunner
from tests.support.docs import example
from tests.support.processes import free_port, wait_until
from tests.support.redis_server import redis_server

pytestmark = pytest.mark.usefixtures("seawall_reset")


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


@pytest.fixture
def billing(server):
    dependency = seawall.Dependency("fleet-billing", timeout=5)
    with contextlib.closing(FleetOverrides(server.url, every=0.02).follow()) as fleet:
        wait_until(lambda: dependency.name in fleet.known_dependencies())
        yield dependency


def run(server, *words):
    return CliRunner().invoke(command, words, env={"SEAWALL_REDIS": server.url})


def test_set_list_replace_and_lift(server, billing, caplog):
    result = run(server, billing.name, "open", "--for", "10m", "--reason", "[red]a migration")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "[red]a migration" in result.stdout
    wait_until(lambda: billing.stats().state == "open")
    with pytest.raises(seawall.CircuitOpen, match="forced open"):
        billing.call(int, idempotent=True, thread=False)
    run(server, billing.name, "no-retry", "--for", "60", "--reason", "load")
    run(server, billing.name, "CLOSED", "--for", "1h", "--reason", "mended")
    listed = json.loads(run(server, "list", "--json").stdout)
    assert [(each["action"], round(each["seconds_left"] / 60)) for each in listed] == [("closed", 60), ("no-retry", 1)]
    wait_until(lambda: sorted(override.action for override in seawall.overrides()) == ["closed", "no-retry"])
    assert "No override" in run(server, billing.name, "lift").stdout
    wait_until(lambda: not seawall.overrides())
    assert caplog.text.count("the fleet override 'open' is set") == 1


def test_it_expires_on_time_while_redis_hangs_and_no_call_waits(server, billing, caplog):
    run(server, billing.name, "open", "--for", "4s", "--reason", "a test")
    wait_until(lambda: billing.stats().state == "open")
    server.signal(signal.SIGSTOP)
    wait_until(lambda: billing.stats().state == "closed")
    began = time.monotonic()
    assert [billing.call(int, idempotent=True, thread=False) for _ in range(20)] == [0] * 20
    assert time.monotonic() - began < 2
    wait_until(lambda: "fleet overrides cannot be read" in caplog.text)
    server.kill(), server.start()
    run(server, billing.name, "open", "--for", "1m", "--reason", "after the restart")
    wait_until(lambda: billing.stats().state == "open")


def test_an_unreadable_record_leaves_the_rest_working(server, billing):
    redis.from_url(server.url).hset("seawall:overrides", mapping={"a": "{", "b": "[]", "c": '{"ends_at": 1e99}'})
    assert run(server, billing.name, "open", "--for", "1m", "--reason", "a test").exit_code == 0
    wait_until(lambda: billing.stats().state == "open")


def test_the_stored_form(server, billing):
    record = {"format": 1, "dependency": billing.name, "action": "open", "reason": "a", "ends_at": time.time() + 600}
    redis.from_url(server.url).hset("seawall:overrides", f"breaker:{billing.name}", json.dumps(record))
    wait_until(lambda: billing.stats().state == "open")


def test_a_misspelt_name_is_pointed_out(server, billing):
    assert "Did you mean 'fleet-billing'" in run(server, "fleet-biling", "open", "--for", "1m", "--reason", "x").stderr
    lift = run(server, "fleet-billing", "lift")
    assert (lift.exit_code, "Did you mean 'fleet-biling'" in lift.stderr) == (1, True)
    assert "SECRET" not in CliRunner().invoke(command, ["--redis", "redis://ops:SECRET/x@127.0.0.1"]).output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["billing"], "say what to do"),
        (["billing", "open", "--for", "1m"], "a reason"),
        (["billing", "open", "--for", "soon", "--reason", "x"], "not a duration"),
        (["billing", "open", "--for", "8d", "--reason", "x"], "7 days"),
        (["list"], "Redis failed"),
    ],
)
def test_mistakes_are_named_without_the_password(words, cause):
    result = CliRunner().invoke(command, [*words, "--redis", f"redis://:SECRET@127.0.0.1:{free_port()}"])
    assert (result.exit_code, cause in result.output, "SECRET" in result.output) == (2, True, False)


def test_the_documented_service_follows_after_a_fork(server):
    script = example("overrides.md", "service.py") + (
        "import time\n"
        "billing = seawall.Dependency('billing', timeout=1)\n"
        "if os.fork() == 0:\n"
        "    print('forked', flush=True)\n"
        "    give_up = time.monotonic() + 30\n"
        "    while billing.stats().state != 'open' and time.monotonic() < give_up: time.sleep(0.02)\n"
        "    print(billing.stats().state, flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
    )
    environment = {"SEAWALL_REDIS": server.url}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True
    ) as service:
        assert service.stdout.readline() == "forked\n"
        run(server, "billing", "open", "--for", "1m", "--reason", "a test")
        assert service.stdout.readline() == "open\n"
