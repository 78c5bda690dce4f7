import contextlib
import json
import re

import pytest

import seawall
from seawall import Breaker, Bulkhead, FailureRate, Retry
from seawall._cli._explain_findings import RequestTimeouts, findings
from seawall._cli._explain_proposal import propose
from seawall._cli._explain_settings import settings_of, worst_case
from tests.metrics.support import call, page, run, scrape
from tests.support.docs import example
from tests.support.http_server import HttpServer, reply


@pytest.fixture
def project(tmp_path):
    for file in ("shop.py", "seawall.toml"):
        (tmp_path / file).write_text(example("explain.md", file))
    return tmp_path


def test_the_manuals_example(project):
    variables = {"SEAWALL_CONFIG": "seawall.toml", "SEAWALL_BILLING__RETRY__ATTEMPTS": "2"}
    done = run("explain", "shop", "--strict", cwd=project, **variables)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    promised = [" ".join(line.split()) for line in example("explain.md", "output").splitlines()]
    assert [line for line in promised if line != "..." and line not in lines] == []
    assert done.returncode == 1


def test_json_with_proposals_from_a_metrics_page(project, metrics, seawall_clock):
    billing = seawall.Dependency("billing", timeout=1)
    for _ in range(100):
        billing.call(seawall_clock.sleep, 0.09, idempotent=True, thread=False)
    with HttpServer() as server:
        server.script(reply(body=page(metrics).encode()))
        done = run("explain", "shop:app", "--json", "--metrics", server.url, cwd=project)
    first, second = json.loads(done.stdout)["dependencies"]
    assert done.returncode == 0 and first["proposal"]["timeout"] == 0.3
    assert second["proposal"]["timeout"] is None and "guess" in second["proposal"]["why"]


@pytest.mark.parametrize(
    ("module", "variables", "message"),
    [
        ("shop", {"SEAWALL_BILLING__TIMOUT": "1"}, "Did you mean 'timeout'"),
        ("json", {}, "makes no seawall.Dependency"),
    ],
)
def test_what_cannot_be_explained_ends_with_one_line(project, module, variables, message):
    done = run("explain", module, cwd=project, **variables)
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_each_setting_names_its_source(monkeypatch):
    for key, value in {"RETRY": "on", "BREAKER": "off", "TIMEOUT": "2", "RATE_LIMIT": "5/s"}.items():
        monkeypatch.setenv(f"SEAWALL_X__{key}", value)
    x = seawall.Dependency("x", timeout=1, total_timeout=9, retry=None, bulkhead=Bulkhead(limit=5), transient=KeyError)
    found = {name: rest for name, *rest in settings_of(x)}
    assert found["timeout"] == ["2 s", "SEAWALL_X__TIMEOUT", "1 s"]
    assert found["total_timeout"] == ["9 s", "code", None]
    assert found["retry.attempts"] == ["3", "SEAWALL_X__RETRY", None]
    assert found["breaker"] == ["off", "SEAWALL_X__BREAKER", "on"]
    assert (found["bulkhead.limit"][:2], found["bulkhead.queue"][:2]) == (["5", "code"], ["auto", "default"])
    assert found["rate_limit"][:2] == ["5/second token_bucket", "SEAWALL_X__RATE_LIMIT"]
    assert found["transient"][:2] == ["KeyError", "code"]


@pytest.mark.parametrize(
    ("settings", "waits"),
    [
        ({}, (4, 300)),
        ({"total_timeout": 5}, (0, 0)),
        ({"breaker": seawall.Breaker(wait=0), "bulkhead": Bulkhead(limit=5)}, (0, 0)),
    ],
)
def test_the_waits_that_the_total_leaves_out_are_shown(settings, waits):
    worst = worst_case(seawall.Dependency("x", timeout=1, **settings).settings)
    assert (worst.wait_for_recovery, worst.wait_for_a_slot) == waits


def test_a_burst_is_shown():
    x = seawall.Dependency("x", timeout=1, rate_limit=seawall.RateLimit("100/minute", burst=5))
    assert {each.name: each.value for each in settings_of(x)}["rate_limit"] == "100/minute token_bucket (burst 5)"


@pytest.mark.parametrize("total", ["auto", 0.4, 1, 1.15, 1.5, 2.25, 3])
@pytest.mark.parametrize("attempts", [1, 3, 5])
def test_the_worst_case_is_what_a_real_call_does(total, attempts, seawall_clock, seawall_faults):
    retry = Retry(attempts=attempts, base=0.13, jitter=None)
    hung, failing = (seawall.Dependency("x", timeout=1, total_timeout=total, retry=retry) for _ in range(2))
    worst = worst_case(hung.settings)
    seawall_faults(hung, then="hang")
    call(hung)
    assert (hung.stats().attempts, seawall_clock.now()) == (
        worst.attempts_if_hung,
        pytest.approx(worst.seconds_if_hung),
    )
    call(failing, ConnectionError)
    assert failing.stats().attempts == worst.attempts


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"timeout": 3}, "a request to 'api' has 2 s"),
        ({"total_timeout": 0.5}, "shorter than timeout"),
        ({"total_timeout": 2, "retry": Retry(base=3, jitter=None)}, "let only 1 start"),
        ({"retry": Retry(base=2, cap=1)}, "above retry.cap"),
        ({"total_timeout": 3, "bulkhead": Bulkhead(max_wait=5)}, "all its time in the queue"),
        ({"breaker": Breaker(probes=3), "bulkhead": Bulkhead(limit=2)}, "lets only 2 run"),
        ({"breaker": Breaker(trip=FailureRate(min_calls=20)), "rate_limit": "5/minute"}, "can never open"),
    ],
)
def test_contradictions(settings, text):
    dependency = seawall.Dependency("x", **{"timeout": 1, **settings})
    [found] = findings(dependency, [dependency], [RequestTimeouts("api", 2, {"/metrics": float("inf")})])
    assert found.contradiction and text in found.text


def test_defaults_contradict_nothing_and_a_route_with_room_is_only_noted():
    quick, slow = seawall.Dependency("x", timeout=0.5), seawall.Dependency("y", timeout=20)
    servers = [RequestTimeouts("api", 2, {"/reports/*": 60})]
    assert findings(quick, [quick, slow], servers) == []
    [found] = findings(slow, [quick, slow], servers)
    assert not found.contradiction and "only /reports/* has room" in found.text
    assert "has this name" in findings(quick, [seawall.Dependency("x", timeout=1)], [])[0].text


@pytest.mark.parametrize(
    ("times", "timeout", "why"),
    [
        ({0.04: 99}, None, "100 are needed"),
        ({0.04: 990, 0.2: 10}, 0.5, "2 times p99.9"),
        ({0.04: 995, 5: 5}, 0.15, "3 times p99;.*5 timed out"),
        ({0.04: 90, 5: 10}, None, "hides how slow"),
        ({0.0005: 100}, 0.05, "the least"),
    ],
)
def test_proposals(metrics, name, seawall_clock, times, timeout, why):
    billing = seawall.Dependency(name, timeout=1, retry=None, breaker=None)
    for seconds, count in times.items():
        for _ in range(count):
            with contextlib.suppress(TimeoutError):
                billing.call(seawall_clock.sleep, seconds, idempotent=True, thread=False)
    proposal = propose(scrape(metrics), name)
    assert proposal.timeout == timeout and re.search(why, proposal.why)


def test_what_the_service_prints_as_it_starts_stays_out_of_the_json(project):
    (project / "noisy.py").write_text("import shop\nprint('starting')\n")
    done = run("explain", "noisy", "--json", cwd=project)
    assert len(json.loads(done.stdout)["dependencies"]) == 2 and "starting" in done.stderr
