"""Real servers in processes of their own, on one database."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import seawall.events
import seawall.httpx2
from tests.durable.support import effects_in
from tests.idempotency.sites import is_replay, set_every_key
from tests.support.docs import ROOT
from tests.support.processes import Server, accepts, free_port, wait_until


@pytest.fixture
def origins(store, url, tmp_path):
    """Four that stay, and two to be killed."""
    ports = [free_port() for _ in range(6)]
    command = [sys.executable, "-m", "tests.idempotency.served", url, tmp_path, *ports]
    with Server(command, ports[0], ready=lambda: all(map(accepts, ports)), cwd=ROOT):
        yield [f"http://127.0.0.1:{port}" for port in ports]


def test_fifty_duplicates_have_one_effect_and_so_has_a_request_whose_process_is_killed(origins, store, tmp_path):
    with httpx2.Client(timeout=30, headers={"Authorization": "ada"}) as client, ThreadPoolExecutor(50) as pool:

        def post(origin, key, path):
            return client.post(f"{origin}/{path}", headers={"Idempotency-Key": key})

        def after_409(*request):
            return wait_until(lambda: (each := post(*request)).status_code != 409 and [each])[0]

        for origin, key in [(origins[4], "die-before-commit"), (origins[5], "die-after-commit")]:
            with pytest.raises(httpx2.TransportError):
                post(origin, key, key)
        set_every_key(store, leased_until=0)  # as if the dead processes' leases had run out

        sent = list(pool.map(lambda number: post(origins[number % 4], "fifty", 0.2), range(50)))
        [first] = [each for each in sent if each.status_code != 409 and not is_replay(each)]
        assert {after_409(origin, "fifty", 0.2).content for origin in origins[:4]} == {first.content}

        patient = waited_out(origins[3], release=(tmp_path / "go on").touch)
        assert (patient.status_code, is_replay(patient)) == (201, True)
        assert after_409(origins[3], "die-before-commit", "die-before-commit").content == b"charged"
        assert after_409(origins[2], "die-after-commit", "die-after-commit").json() == {"committed": True}
    keys = [
        "before-the-fork",
        "die-after-commit",
        "die-before-commit",
        "fifty",
        patient.request.headers["Idempotency-Key"],
    ]
    assert sorted(effects_in(store)) == sorted(keys)


def waited_out(origin, release):
    """A client that times out finds its own first attempt running, and asks until that has ended."""
    retry = seawall.Retry(attempts=20, base=0.01, cap=0.02, budget=None)
    billing = seawall.Dependency("billing", timeout=0.4, total_timeout=30, retry=retry, breaker=None)
    stop = seawall.events.subscribe(lambda event: getattr(event, "status", None) == 409 and release())
    try:
        with seawall.httpx2.Client(billing, idempotency_keys=True, headers={"Authorization": "ada"}) as client:
            return client.post(f"{origin}/held")
    finally:
        stop()


def test_a_process_that_serves_no_keys_still_makes_their_table():
    printed = subprocess.check_output([sys.executable, "-m", "seawall", "db", "sql", "sqlite"], text=True)
    assert "CREATE TABLE seawall_idempotency_keys" in printed
